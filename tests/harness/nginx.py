"""A real nginx in front of something."""

from tests.harness.processes import Process, accepts, free_port, program, wait_for


class Nginx(Process):
    def __init__(self, folder, location):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        config = folder / f"nginx-{self.port}.conf"
        config.write_text(f"""
            daemon off; master_process off; pid {folder}/{self.port}.pid; error_log stderr; events {{}}
            http {{ access_log off; {paths}
                server {{ listen 127.0.0.1:{self.port}; location / {{ {location} }} }} }}""")
        super().__init__([program("nginx"), "-e", "stderr", "-c", config], folder / f"nginx-{self.port}.log")

    def start(self):
        super().start()
        wait_for(lambda: accepts(self.port))
        return self
