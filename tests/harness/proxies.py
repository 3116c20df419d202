"""Real proxies in front of an API, each with its stock settings, plus `line` and a `timeout` in seconds if given."""

import os

from tests.harness.processes import Process, accepts, free_port, program, wait_for


class Proxy(Process):
    def __init__(self, folder, api, line="", timeout=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.folder = folder / f"proxy-{self.port}"
        self.folder.mkdir()
        self.file = self.folder / "config"
        self.file.write_text(self.config(f"127.0.0.1:{api.port}", line, timeout))
        home = dict.fromkeys(("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"), str(self.folder))
        super().__init__(self.arguments(), self.folder / "log", {"PATH": os.environ["PATH"], **home}, self.folder)

    def start(self):
        super().start()

        def ready():
            assert self.popen.poll() is None, f"the proxy did not start:\n{self.output()}"
            return accepts(self.port)

        wait_for(ready)
        return self


class Nginx(Proxy):
    def config(self, api, line, timeout):
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        pool, forward = self.forwarding(api)
        return f"""
            daemon off; master_process off; pid {self.folder}/pid; error_log stderr; events {{}}
            http {{
                access_log off; {"".join(f"{kind}_temp_path {self.folder};" for kind in kinds)} {pool}
                server {{
                    listen 127.0.0.1:{self.port};
                    location / {{ {forward} {line} {f"proxy_read_timeout {timeout}s;" if timeout else ""} }}
                }}
            }}"""

    def forwarding(self, api):
        return "", f"proxy_pass http://{api};"

    def arguments(self):
        return [program("nginx"), "-e", "stderr", "-c", self.file]


class NginxWithKeepalive(Nginx):
    """Stock nginx reuses no connection, but most deployments turn that on."""

    def forwarding(self, api):
        forward = 'proxy_pass http://api; proxy_http_version 1.1; proxy_set_header Connection "";'
        return f"upstream api {{ server {api}; keepalive 8; }}", forward


class Balancer(Nginx):
    """In front of gateways, which take turns."""

    def __init__(self, folder, gateways):
        self._servers = "".join(f"server 127.0.0.1:{gateway.port} max_fails=0;" for gateway in gateways)
        super().__init__(folder, gateways[0], "proxy_buffering off; proxy_set_header Host $http_host;")

    def forwarding(self, api):
        return f"upstream gateways {{ {self._servers} }}", "proxy_pass http://gateways;"


class HAProxy(Proxy):
    def config(self, api, line, timeout):
        # It has no timeouts of its own. These are the ones in Debian's file.
        return f"""
            global
                maxconn 100
            defaults
                mode http
                timeout connect 5s
                timeout client 50s
                timeout server {timeout or 50}s
            listen api
                bind 127.0.0.1:{self.port}
                server api {api}
                {line}\n"""

    def arguments(self):
        return [program("haproxy"), "-db", "-f", self.file]


class Caddy(Proxy):
    def config(self, api, line, timeout):
        transport = f"transport http {{\n {line}\n {f'response_header_timeout {timeout}s' if timeout else ''}\n }}"
        return f"""{{
                admin off
            }}
            http://:{self.port} {{
                bind 127.0.0.1
                reverse_proxy {api} {{
                    {transport if line or timeout else ""}
                }}
            }}\n"""

    def arguments(self):
        return [program("caddy"), "run", "--adapter", "caddyfile", "--config", self.file]


class Varnish(Proxy):
    def config(self, api, line, timeout):
        patience = f".first_byte_timeout = {timeout}s;" if timeout else ""
        return f'vcl 4.1;\nbackend api {{ .host = "{api}"; {patience} }}\n{line}\n'

    def arguments(self):
        # Without a jail it stays the user who started it, and so can read the test's folder.
        alone = ["-j", "none", "-F", "-T", "none", "-n", self.folder / "work"]
        return [program("varnishd"), *alone, "-a", f"127.0.0.1:{self.port}", "-f", self.file]


class Apache(Proxy):
    def config(self, api, line, timeout):
        modules = ("mpm_event", "authz_core", "proxy", "proxy_http")
        return "\n".join([
            *(f"LoadModule {name}_module /usr/lib/apache2/modules/mod_{name}.so" for name in modules),
            *(["User #65534", "Group #65534"] if os.geteuid() == 0 else []),  # it refuses to serve as root
            "ServerName localhost", f"Listen 127.0.0.1:{self.port}", "PidFile pid", "ErrorLog log",
            f"DefaultRuntimeDir {self.folder}", f"ProxyPass / http://{api}/", line,
            f"ProxyTimeout {timeout}\n" if timeout else "",
        ])  # fmt: skip

    def arguments(self):
        return [program("apache2"), "-X", "-d", self.folder, "-f", self.file]  # one process, and so one pool
