"""What INFO says about whether a Redis can keep the promise. INFO works where CONFIG is disabled."""

from gateway.store.contract import StoreRefused

Info = dict[str, str]


def parse_info(text: bytes) -> Info:
    lines = text.decode(errors="replace").splitlines()
    return dict(line.split(":", 1) for line in lines if ":" in line)


def live_replicas(info: Info) -> int:
    """Replicas that are in sync and have been heard from just now."""
    replicas = (value for name, value in info.items() if name.startswith("slave") and name[5:].isdigit())
    return sum("state=online" in replica and replica.endswith(("lag=0", "lag=1")) for replica in replicas)


def check(info: Info, where: str, allow_volatile: bool) -> None:
    if int(info["redis_version"].split(".")[0]) < 7:
        raise StoreRefused(f"Redis at {where} is version {info['redis_version']}; Oncegate needs 7.0 or later")
    faults = {}
    policy = info.get("maxmemory_policy", "noeviction")
    if int(info.get("maxmemory", 0)) and policy != "noeviction":
        faults[f"it evicts keys when it is full ({policy})"] = ["maxmemory-policy noeviction"]
    if info.get("aof_enabled") != "1":
        faults["its append-only file is off, so a restart loses keys"] = ["appendonly yes", "appendfsync always"]
    if faults and not allow_volatile:
        host, _, port = where.rpartition(":")
        commands = [f"CONFIG SET {setting}" for settings in faults.values() for setting in settings]
        lines = "".join(f"  redis-cli -h {host} -p {port} {command}\n" for command in [*commands, "CONFIG REWRITE"])
        raise StoreRefused(
            f"Redis at {where} can forget a key, and its request would then run twice: {', and '.join(faults)}.\n"
            f"To mend it, here and on each replica:\n{lines}"
            "To accept the risk, set store.allow_volatile or pass --allow-volatile-store."
        )
