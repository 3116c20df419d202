"""Real Redis servers, alone and in groups."""

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.harness.processes import Process, free_port, program, wait_for

# As docs/stores.md gives it.
ACL = "~oncegate* +@read +@write +@scripting +@connection -@dangerous +info +time +wait"


class Redis(Process):
    def __init__(self, folder, *options, password=None, sentinel=False, tls=None):
        """`tls` is a file with a key, its certificate and their authority's."""
        self.port = free_port()
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir(parents=True)
        lines = [f"port {self.port}", "bind 127.0.0.1", f"dir {self.folder}"]
        if tls:
            lines[:1] = "port 0", f"tls-port {self.port}", "tls-replication yes", "tls-cluster yes"
            lines += [f"tls-{name}-file {tls}" for name in ("cert", "key", "ca-cert")]
        if not sentinel:
            lines += ["appendonly yes", 'save ""', "repl-diskless-sync-delay 0"]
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
            options |= {"ssl": True, "ssl_ca_certs": self._tls, "ssl_certfile": self._tls}
        with redis.Redis("127.0.0.1", self.port, decode_responses=True, **options) as client:
            return client.execute_command(*command)

    def start(self):
        super().start()
        wait_for(lambda: self("PING"), ignoring=redis.RedisError)
        return self

    def role(self):
        return self("ROLE")[0]

    def replicas_in_sync(self):
        info = self("INFO", "replication")
        replicas = (value for value in info.values() if isinstance(value, dict))
        return sum(replica["state"] == "online" and replica["offset"] > 0 for replica in replicas)


class Group:
    def kill(self):
        for server in self.everyone:
            server.kill()


class SentinelGroup(Group):
    def __init__(self, folder, replicas=2, password=None, sentinel_password=None, tls=None):
        primary = Redis(folder, "repl-ping-replica-period 1", password=password, tls=tls)
        follow = f"replicaof 127.0.0.1 {primary.port}", "repl-ping-replica-period 1"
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
            sentinel.start()
        self.settle()
        return self

    def _views(self):
        replies = (sentinel("SENTINEL", "MASTER", "main") for sentinel in self.sentinels)
        return [dict(zip(reply[::2], reply[1::2], strict=True)) for reply in replies]

    def primary(self):
        newest = max(self._views(), key=lambda view: int(view["config-epoch"]))
        return next(server for server in self.servers if server.port == int(newest["port"]))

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

    def fail_over(self):
        before = self.primary()
        wait_for(lambda: self.sentinels[0]("SENTINEL", "FAILOVER", "main"), ignoring=redis.RedisError)
        wait_for(lambda: self.primary() is not before, 60)


class ClusterGroup(Group):
    """Three primaries, each with a replica."""

    def __init__(self, folder, password=None, tls=None):
        options = "cluster-enabled yes", "cluster-node-timeout 1500", "cluster-replica-validity-factor 0"
        self._bus = [free_port() for _ in range(6)]
        self.servers = self.everyone = [
            Redis(folder, *options, f"cluster-port {bus}", "repl-ping-replica-period 1", password=password, tls=tls)
            for bus in self._bus
        ]
        hosts = ",".join(f"127.0.0.1:{server.port}" for server in self.servers[:3])
        self.url = f"redis+cluster://{hosts}"

    def start(self):
        for index, server in enumerate(self.servers):
            server.start()
            server("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            if index < 3:
                server("CLUSTER", "ADDSLOTSRANGE", index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            for other, bus in zip(self.servers[:index], self._bus, strict=False):
                server("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
        for primary, replica in zip(self.servers[:3], self.servers[3:], strict=True):
            name = primary("CLUSTER", "MYID")
            wait_for(lambda: replica("CLUSTER", "REPLICATE", name), ignoring=redis.RedisError)  # noqa: B023
        self.settle()
        return self

    def primaries(self):
        return [server for server in self.servers if server.role() == "master"]

    def settle(self):
        def settled():
            primaries = self.primaries()
            nodes = [server("CLUSTER", "NODES") for server in self.servers]
            return (
                len(primaries) == 3
                and all(primary.replicas_in_sync() == 1 for primary in primaries)
                and all(text.count("slave") == 3 and "fail" not in text for text in nodes)
                and all("cluster_state:ok" in server("CLUSTER", "INFO") for server in self.servers)
            )

        wait_for(settled, 90, ignoring=redis.RedisError)

    def fail_over(self, which=0):
        replica = [server for server in self.servers if server.role() == "slave"][which]
        replica("CLUSTER", "FAILOVER")
        wait_for(lambda: replica.role() == "master")
