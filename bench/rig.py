"""The upstream, Redis and the contenders. A contender has one core; all else shares another."""

import json
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from bench.features.bodies import order
from tests.harness import client
from tests.harness.gateway import ONCEGATE, checkout, environment
from tests.harness.postgres import Postgres
from tests.harness.processes import ROOT, Process, accepts, children_of, free_port, program, wait_for
from tests.harness.redis import Redis

PEERS = Path(__file__).parent / "peers"
PROXY_CORE, OTHER_CORE = sorted(os.sched_getaffinity(0))[:2]
RESPONSE = json.dumps({"id": "ch_3NqXyz2eZvKYlo2C", "status": "succeeded", "receipt": "x" * 931})
RESULT = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "x" * 915}]}})


class Server(Process):
    client = "sdk"  # or "browser": what its load looks like
    request = None  # or a file that holds it
    scheme = "http"
    redis = None  # the one that it uses

    def __init__(self, name, port, command, folder, env=None, core=PROXY_CORE):
        super().__init__(["taskset", "-c", core, *command], folder / f"{port}.log", environment(env), folder)
        self.name, self.port = name, port

    def start(self):
        super().start()

        def ready():
            if self.popen.poll() is not None:
                raise SystemExit(f"{self.name} did not start:\n{self.output()}")
            return accepts(self.port)

        wait_for(ready)
        return self

    def _read(self, name):
        return [Path(f"/proc/{pid}/{name}").read_text() for pid in (self.pid, *children_of(self.pid))]

    def cpu_seconds(self):
        ticks = sum(int(n) for stat in self._read("stat") for n in stat.rpartition(")")[2].split()[11:13])
        return ticks / os.sysconf("SC_CLK_TCK")

    def memory_mib(self):
        return sum(int(statm.split()[1]) for statm in self._read("statm")) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Rig:
    def __init__(self, folder, stack):
        os.sched_setaffinity(0, {OTHER_CORE})  # which Redis and wrk inherit
        self.folder, self._stack = folder, stack
        self._authority, tls_port = trustme.CA(), free_port()
        self._authority.cert_pem.write_to_path(folder / "ca.pem")
        self.upstream_with_tls = {"url": f"https://127.0.0.1:{tls_port}", "ca_file": str(folder / "ca.pem")}
        certificate = self.certificate()["cert_file"]
        (folder / "file").mkdir()
        for size in (80_000, 1_000_000):
            (folder / f"file/{size}").write_bytes(order(size))
        answer = f"""
            listen 127.0.0.1:{tls_port} ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate};
            client_max_body_size 0;
            location /mcp {{ return 200 '{RESULT}'; }}
            location /file {{ root {folder}; error_page 405 =200 $uri; }}
            default_type application/json;
            add_header Oncegate-Attempt $http_oncegate_attempt;  # as behind a fence, if the request has one
            location / {{ return 201 '{RESPONSE}'; }}
            location /slow {{ echo_sleep 0.1; echo_exec /; }}
            location /count {{ stub_status; }}"""
        self.upstream = self._nginx("upstream", answer, core=OTHER_CORE)
        self._upstream_url = f"http://127.0.0.1:{self.upstream.port}"
        self._asked = 0
        self._redises = {}
        self.redis = self.new_redis()

    def _start(self, server):
        self._stack.callback(server.kill)
        return server.start()

    def new_redis(self, appendfsync="everysec"):
        # A rewrite of the AOF would land on whichever contender happened to be running.
        redis = self._start(Redis(self.folder, f"appendfsync {appendfsync}", "auto-aof-rewrite-percentage 0"))
        self._redises[redis.url] = redis
        return redis

    def new_postgres(self):
        return self._start(Postgres(self.folder))

    def new_replicated_redis(self):
        primary = self.new_redis()
        self._start(Redis(self.folder, f"replicaof 127.0.0.1 {primary.port}", "appendfsync everysec"))
        wait_for(primary.replicas_in_sync)
        return primary

    def far_off(self, url, milliseconds=1):
        """The URL of a link to that store, whose round trip takes this much longer."""
        port, target = free_port(), urlsplit(url).port
        command = [sys.executable, Path(__file__).with_name("distance.py"), port, target, milliseconds]
        self._start(Server("link", port, command, self.folder, core=OTHER_CORE))
        return url.replace(f":{target}", f":{port}")

    def side_server(self):
        """For `caller.auth` and a fence's audit. It is not the upstream, whose count must be that of the requests."""
        server = self._nginx("side", """location / { return 200 '{"id": "ann"}'; }""", core=OTHER_CORE)
        return f"http://127.0.0.1:{server.port}"

    def streaming_upstream(self):
        port = free_port()
        command = [sys.executable, "-m", "bench.features.streams", port]
        self._start(Server("streams", port, command, self.folder, core=OTHER_CORE))
        return f"http://127.0.0.1:{port}"

    def certificate(self):
        file = self.folder / f"{free_port()}.pem"
        self._authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
        return {"cert_file": str(file)}

    def upstream_count(self):
        self._asked += 1
        return int(client.request(self.upstream.port, "GET", "/count").body.split()[9]) - self._asked

    def _nginx(self, name, server, http="", core=PROXY_CORE):
        port = free_port()
        paths = "".join(
            f"{kind}_temp_path {self.folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (self.folder / f"{port}.conf").write_text(f"""
            load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
            daemon off; master_process off; pid {self.folder}/{port}.pid; error_log stderr;
            events {{ worker_connections 16000; }}
            http {{
                access_log off; keepalive_requests 100000000; {paths} {http}
                server {{ listen 127.0.0.1:{port} backlog=4096; {server} }}
            }}""")
        command = [program("nginx"), "-e", "stderr", "-c", self.folder / f"{port}.conf"]
        return self._start(Server(name, port, command, self.folder, core=core))

    def nginx(self):
        pool = f"upstream api {{ server 127.0.0.1:{self.upstream.port}; keepalive 1024; }}"
        forward = 'location / { proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection ""; }'
        return self._nginx("nginx", forward, pool)

    def _uvicorn(self, name, module):
        port = free_port()
        command = [
            sys.executable,
            "-m",
            "uvicorn",
            f"{module}:app",
            "--port",
            port,
            "--backlog",
            4096,
            "--lifespan",
            "off",
        ]
        command += ["--no-access-log", "--no-date-header", "--no-server-header", "--no-proxy-headers"]
        env = {"UPSTREAM": self._upstream_url, "REDIS": self.redis.url, "PYTHONPATH": f"{PEERS}:{PEERS}/.python"}
        return self._start(Server(name, port, command, self.folder, env))

    def bare(self):
        return self._uvicorn("bare uvicorn", "bare")

    def python_peer(self):
        server = self._uvicorn("Python peer", "python_peer")
        server.redis = self.redis
        return server

    def node_peer(self, name="Node peer", client="sdk"):
        port = free_port()
        env = {"UPSTREAM": self._upstream_url, "REDIS": self.redis.url, "PORT": str(port)}
        server = self._start(Server(name, port, [program("node"), PEERS / "node_peer.js"], self.folder, env))
        server.client, server.redis = client, self.redis
        return server

    def oncegate(
        self, name="Oncegate", store=None, routes=0, commit=None, defaults=None, client="sdk",
        *, route=None, settings=None, env=None, build=None, embedded=False,
    ):  # fmt: skip
        """With default settings, so with metrics and the access log on. With `commit`, as it was then."""
        port, settings = free_port(), settings or {}
        store = f"sqlite:///{self.folder}/{port}.db" if store == "sqlite" else store or self.redis.url
        others = [{"path": f"/v1/things{n}/{{id}}"} for n in range(routes - 1)]
        rules = {"defaults": defaults or {}, "routes": [*others, route or {"path": "/v1/charges"}]}
        # The peers' Redis, too, syncs only each second.
        in_store = {"store": {"url": store, "allow_volatile": True, **settings.get("store", {})}}
        config = self.folder / f"{port}.yaml"
        config.write_text(json.dumps({"upstream": self._upstream_url, **rules, **settings, **in_store}))
        command = [*ONCEGATE, "run", "--config", config, "--listen", port, "--admin-listen", 0]
        env = (env or {}) | (
            checkout(commit, self.folder) if commit else {"PYTHONPATH": str(Path(build or ROOT).absolute())}
        )
        if embedded:
            command = [sys.executable, "-m", "uvicorn", "--factory", "gateway.asgi:create_app", "--port", port]
            command += ["--no-access-log", "--no-date-header", "--no-server-header"]
            env["ONCEGATE_CONFIG"] = str(config)
        server = self._start(Server(name, port, command, self.folder, env))
        wait_for(lambda: embedded or '"started"' in server.output())
        server.scheme = "https" if "tls" in settings else "http"
        server.store, server.client, server.redis = store, client, self._redises.get(store)
        return server
