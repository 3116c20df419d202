"""What INFO says about a Redis, and whether it can keep the promise. INFO works where CONFIG is disabled."""

from typing import NamedTuple

from gateway.config.store_url import RedisAddress
from gateway.store.contract import StoreRefused

Info = dict[str, str]


class Accepted(NamedTuple):
    """The risks that the operator takes."""

    volatile: bool
    eviction: bool


def parse_info(text: bytes) -> Info:
    lines = text.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def _listed(info: Info) -> list[Info]:
    lines = (value for name, value in info.items() if name.startswith("slave") and name[5:].isdigit())
    return [dict(field.partition("=")[::2] for field in line.split(",")) for line in lines]


def _replicas(info: Info) -> list[Info]:
    """Those that are connected. A backup client is listed with them, but has no port."""
    return [replica for replica in _listed(info) if replica.get("port", "0") != "0"]


def has_replicas(info: Info) -> bool:
    return bool(_replicas(info))


def live_replicas(info: Info) -> set[RedisAddress]:
    """Replicas that are in sync and have been heard from just now."""
    live = (one for one in _replicas(info) if one.get("state") == "online" and int(one.get("lag", 0)) <= 1)
    return {(replica.get("ip", ""), int(replica["port"])) for replica in live}


def fullness(info: Info) -> float | None:
    room = int(info.get("maxmemory", 0)) or int(info.get("total_system_memory", 0))
    used = int(info.get("used_memory", 0)) - int(info.get("mem_not_counted_for_evict", 0))
    return used / room if room else None


def check(info: Info, where: str, accepted: Accepted, appendfsync: str | None = None) -> None:
    """`appendfsync` is given only where no replica stands in for it."""
    if int(info["redis_version"].split(".")[0]) < 7:
        raise StoreRefused(f"Redis at {where} is version {info['redis_version']}; Oncegate needs 7.0 or later")
    faults, ways = {}, []
    if (policy := info.get("maxmemory_policy")) != "noeviction" and not accepted.eviction:
        why = f"it evicts keys when it is full ({policy})" if policy else "its INFO doesn't say whether it evicts keys"
        faults[why] = ["maxmemory-policy noeviction"]
        ways.append("To accept eviction, set store.allow_eviction.")
    if not accepted.volatile and (info.get("aof_enabled") != "1" or appendfsync not in (None, "always")):
        if info.get("aof_enabled") != "1":
            faults["its append-only file is off, so a restart loses keys"] = ["appendonly yes", "appendfsync always"]
        else:
            why = f"it has no replica and appendfsync is {appendfsync}, so a power cut loses keys"
            faults[why] = ["appendfsync always"]
        ways.append(
            "To accept loss by a restart or a power cut, set store.allow_volatile or pass --allow-volatile-store."
        )
    if faults:
        settings = [setting for some in faults.values() for setting in some]
        raise StoreRefused(
            f"Redis at {where} can forget a key, and its request would then run twice: {', and '.join(faults)}.\n"
            f"{_how_to_set(settings, where)}\n{' '.join(ways)}"
        )


def _how_to_set(settings: list[str], where: str) -> str:
    """Turning the append-only file on goes wrong in both ways: CONFIG SET overwrites one, and a restart needs one."""
    host, _, port = where.rpartition(":")
    lines = "".join(f"\n  {setting}" for setting in settings)
    commands = "".join(f"\n  redis-cli -h {host} -p {port} CONFIG SET {setting}" for setting in settings)
    first = (
        "To fix it, here and on each replica, put this in its config file, its command line or its provider's settings:"
    )
    if "appendonly yes" not in settings:
        return f"{first}{lines}\nThese commands apply it at once, but only until the next restart:{commands}"
    return (
        f"{first}{lines}\nIf its data directory has an appendonlydir, it has had that file before: restart it, so that "
        "it loads those keys. CONFIG SET would overwrite them.\nIf it has none, a restart would begin empty. Run these "
        f"instead, and restart it only once INFO says aof_rewrite_in_progress:0:{commands}"
    )


def unchecked(info: Info, where: str, *, hides_appendfsync: bool, waits_for_replicas: bool) -> list[str]:
    """What a managed service keeps to itself."""
    doubts = []
    if hides_appendfsync:
        doubts.append(
            f"Redis at {where} refuses CONFIG, so its appendfsync could not be checked. At its provider, have the "
            "append-only file synced on every write. Otherwise a power cut loses the last keys, whose retries run again"
        )
    if len(_listed(info)) > len(_replicas(info)) and not waits_for_replicas:
        doubts.append(
            f"Redis at {where} lists a replica with no port, so whether that one has each key could not be checked. "
            "If it can be promoted, a failover loses the last keys, whose retries run again. At its provider, turn on "
            "synchronous replication, or turn off failover. If it can do neither, use PostgreSQL"
        )
    return doubts
