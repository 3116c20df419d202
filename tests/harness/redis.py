"""Real Redis servers, alone and in groups."""

import contextlib
import re

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.processes import Process, free_port, program, wait_for

# As docs/stores.md gives it.
ACL = "~oncegate* +@read +@write +@scripting +@connection -@dangerous +info +time +wait +config|get"


class Redis(Process):
    def __init__(self, folder, *options, password=None, sentinel=False, tls=None):
        """`tls` is a file with a key, its certificate and their authority's."""
        self.port = free_port()
        self.ports = [self.port]
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir(parents=True)
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}"]
        if tls:
            lines[:1] = "port 0", f"tls-port {self.port}", "tls-replication yes", "tls-cluster yes"
            lines += [f"tls-{name}-file {tls}" for name in ("cert", "key", "ca-cert")]
        if not sentinel:
            lines += ["appendonly yes", "appendfsync always", 'save ""', "repl-diskless-sync-delay 0"]
        if password:
            lines += [f'requirepass "{password}"'] + ([] if sentinel else [f'masterauth "{password}"'])
        (self.folder / "redis.conf").write_text("\n".join([*lines, *options, ""]))
        command = [program("redis-sentinel" if sentinel else "redis-server"), self.folder / "redis.conf"]
        super().__init__(command, self.folder / "log")
        self.url = f"redis://127.0.0.1:{self.port}"
        self._password, self._tls = password, tls

    def __call__(self, *command):
        options = {"password": self._password, "socket_timeout": 5, "retry": Retry(NoBackoff(), 0), "protocol": 2}
        if self._tls:
            options |= {"ssl": True, "ssl_ca_certs": self._tls, "ssl_certfile": self._tls, "ssl_check_hostname": False}
        with redis.Redis("127.0.0.1", self.port, decode_responses=True, **options) as client:
            return client.execute_command(*command)

    def start(self):
        super().start()
        wait_for(lambda: self("PING"), ignoring=redis.RedisError)
        return self

    def role(self):
        return self("ROLE")[0]

    def _online(self):
        replicas = (value for value in self("INFO", "replication").values() if isinstance(value, dict))
        return [replica for replica in replicas if replica["state"] == "online"]

    def replicas_in_sync(self):
        return sum(replica["offset"] > 0 for replica in self._online())

    def live_replicas(self):
        """Their ports."""
        return [replica["port"] for replica in self._online() if replica["lag"] <= 1]

    def records(self):
        return [name for name in self("KEYS", "*") if re.search(r"}[0-9a-f]{30}$", name)]


# Where replicas stand in for the disk.
_REPLICATED = "appendfsync everysec", "repl-ping-replica-period 1"


class Group:
    def kill(self):
        for server in self.everyone:
            server.kill()


class SentinelGroup(Group):
    def __init__(self, folder, replicas=2, password=None, sentinel_password=None, tls=None):
        primary = Redis(folder, *_REPLICATED, password=password, tls=tls)
        follow = f"replicaof 127.0.0.1 {primary.port}", *_REPLICATED
        self.servers = [primary, *(Redis(folder, *follow, password=password, tls=tls) for _ in range(replicas))]
        options = [
            f"sentinel monitor main 127.0.0.1 {primary.port} 2",
            "sentinel down-after-milliseconds main 1000",
            "sentinel failover-timeout main 3000",
            *([f'sentinel auth-pass main "{password}"'] if password else []),
        ]
        self.sentinels = [Redis(folder, *options, password=sentinel_password, sentinel=True, tls=tls) for _ in range(3)]
        self.everyone = self.servers + self.sentinels
        hosts = ",".join(f"127.0.0.1:{sentinel.port}" for sentinel in self.sentinels)
        self.url = f"redis+sentinel://{hosts}/main"

    def start(self):
        for server in self.servers:
            server.start()
        wait_for(lambda: self.servers[0].replicas_in_sync() == len(self.servers) - 1)
        for sentinel in self.sentinels:
            # Five times as often as by default, so that an old primary is demoted in 2 seconds and not 10.
            sentinel.start()("SENTINEL", "DEBUG", "publish-period", 400, "info-period", 2000)
        self.settle()
        return self

    def _views(self):
        replies = (sentinel("SENTINEL", "MASTER", "main") for sentinel in self.sentinels)
        return [dict(zip(reply[::2], reply[1::2], strict=True)) for reply in replies]

    def primary(self):
        newest = max(self._views(), key=lambda view: int(view["config-epoch"]))
        return next(server for server in self.servers if server.port == int(newest["port"]))

    def primaries(self):
        return [self.primary()]

    def replicas_of(self, primary):
        return [server for server in self.servers if server is not primary]

    def settle(self):
        def settled():
            primary, replicas = self.primary(), len(self.servers) - 1
            wanted = {
                "port": str(primary.port),
                "flags": "master",
                "num-other-sentinels": "2",
                "num-slaves": str(replicas),
            }
            return (
                all(wanted.items() <= view.items() for view in self._views()) and primary.replicas_in_sync() == replicas
            )

        wait_for(settled, 90, ignoring=redis.RedisError)

    def fail_over(self, before, to=None):
        """Returns the new primary, which the Sentinels choose."""

        def ask():
            if self.primary() is before:
                with contextlib.suppress(redis.ResponseError):  # one is under way, or no replica is ready
                    self.sentinels[0]("SENTINEL", "FAILOVER", "main")
                wait_for(lambda: "failover_in_progress" not in self._views()[0]["flags"])
            return self.primary() is not before

        wait_for(ask, 60)
        return self.primary()


class ClusterGroup(Group):
    """Three primaries, each with its replicas."""

    def __init__(self, folder, password=None, tls=None, replicas=1):
        options = "cluster-enabled yes", "cluster-node-timeout 1500", "cluster-replica-validity-factor 0", *_REPLICATED
        self._replicas = replicas
        self.servers = self.everyone = []
        for _ in range(3 + 3 * replicas):
            bus = free_port()
            server = Redis(
                folder,
                *options,
                "cluster-allow-replica-migration no",
                f"cluster-port {bus}",
                password=password,
                tls=tls,
            )
            server.ports.append(bus)
            self.servers.append(server)
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in self.servers[:3])
        self.url = f"redis+cluster://{hosts}"

    def start(self):
        for index, server in enumerate(self.servers):
            server.start()
            server("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            if index < 3:
                server("CLUSTER", "ADDSLOTSRANGE", index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            for other in self.servers[:index]:
                server("CLUSTER", "MEET", "127.0.0.1", *other.ports)
        for index, replica in enumerate(self.servers[3:]):
            name = self.servers[index % 3]("CLUSTER", "MYID")
            wait_for(lambda: replica("CLUSTER", "REPLICATE", name), ignoring=redis.RedisError)  # noqa: B023
        self.settle()
        return self

    def primaries(self):
        return [server for server in self.servers if server.role() == "master"]

    def replicas_of(self, primary):
        return [server for server in self.servers[self.servers.index(primary) % 3 :: 3] if server is not primary]

    def settle(self):
        def settled():
            primaries = self.primaries()
            nodes = [server("CLUSTER", "NODES") for server in self.servers]
            return (
                len(primaries) == 3
                and all(primary.replicas_in_sync() == self._replicas for primary in primaries)
                and all(text.count("slave") == 3 * self._replicas and "fail" not in text for text in nodes)
                and all("cluster_state:ok" in server("CLUSTER", "INFO") for server in self.servers)
            )

        wait_for(settled, 90, ignoring=redis.RedisError)

    def fail_over(self, before, to=None):
        """Returns the new primary: the replica on the port `to`, unless the Cluster has been quicker."""
        replicas = self.replicas_of(before)
        chosen = next((one for one in replicas if one.port == to), replicas[0])

        def promoted():
            return next((one for one in replicas if one.role() == "master"), None)

        def ask():
            if not promoted():
                chosen("CLUSTER", "FAILOVER")
            return wait_for(promoted, 6)

        return wait_for(ask, 60, ignoring=(redis.RedisError, AssertionError))
