"""Apps on real frameworks."""

import shutil
import subprocess
import sys
from textwrap import dedent

from tests.harness.gateway import environment
from tests.harness.processes import ROOT, Process, accepts, free_port, program, wait_for


class App(Process):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        wait_for(lambda: not accepts(self.port))
        super().start()
        wait_for(lambda: accepts(self.port) or self.popen.poll() is not None)
        assert accepts(self.port), self.output()
        return self


class Gunicorn(App):
    def __init__(self, app, folder, *options, env=None):
        self.port = free_port()
        command = [sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{self.port}", "--threads", 8, *options, app]
        super().__init__(command, folder / f"gunicorn-{self.port}.log", environment(env), folder)


class Node(App):
    def __init__(self, script, folder, env):
        self.port = free_port()
        env = environment({**env, "PORT": str(self.port)})
        super().__init__([program("node"), ROOT / script], folder / f"node-{self.port}.log", env, folder)


class Uvicorn(App):
    def __init__(self, app, folder, env):
        self.port = free_port()
        command = [sys.executable, "-m", "uvicorn", "--host", "127.0.0.1", "--port", self.port, "--no-access-log", app]
        super().__init__(command, folder / f"uvicorn-{self.port}.log", environment(env), folder)


class Puma(App):
    def __init__(self, rackup, folder, env):
        self.port = free_port()
        command = [program("puma"), "-b", f"tcp://127.0.0.1:{self.port}", "-t", "0:32", "-e", "production"]
        super().__init__([*command, ROOT / rackup], folder / f"puma-{self.port}.log", environment(env), folder)


class Php(App):
    def __init__(self, script, folder, setting):
        self.port = free_port()
        command = [program("php"), "-d", setting, "-S", f"127.0.0.1:{self.port}", ROOT / script]
        super().__init__(command, folder / f"php-{self.port}.log", environment(), folder)


class Go(App):
    """`source` imports the package ./fence, and Debian's drivers."""

    def __init__(self, source, folder, env):
        self.port, binary = free_port(), folder / "go-app"
        if not binary.exists():
            (folder / "fence").mkdir()
            shutil.copy(env["FENCE"], folder / "fence")
            shutil.copy(ROOT / source, folder)
            go = environment({"GO111MODULE": "off", "GOPATH": "/usr/share/gocode", "CGO_ENABLED": "0"})
            subprocess.run([program("go"), "build", "-o", binary], cwd=folder, env=go, check=True)
        super().__init__([binary], folder / f"go-{self.port}.log", environment({**env, "PORT": str(self.port)}), folder)


class PhpFpm(App):
    """Behind nginx, which is killed with it, as in one container."""

    def __init__(self, script, folder, env):
        self.port, self._fpm_port = free_port(), free_port()
        log, fpm, nginx = (folder / f"php-{self.port}.{kind}" for kind in ("log", "ini", "conf"))
        fpm.write_text(
            dedent(f"""
            [global]
            error_log = {log}
            [app]
            listen = 127.0.0.1:{self._fpm_port}
            pm = static
            pm.max_children = 16
            clear_env = no
        """)
        )
        paths = (f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        nginx.write_text(f"""
            daemon off; master_process off; pid {folder}/{self.port}.pid; error_log stderr; events {{}}
            http {{ access_log off; {"".join(paths)} server {{ listen 127.0.0.1:{self.port}; location / {{
                include /etc/nginx/fastcgi_params; fastcgi_param SCRIPT_FILENAME {ROOT / script};
                fastcgi_pass 127.0.0.1:{self._fpm_port};
            }} }} }}""")
        env = environment({**env, "FOLDER": str(folder), "LOG": str(log)})
        command = [program("php-fpm8.2"), "--nodaemonize", "--allow-to-run-as-root", "--fpm-config", fpm]
        self._fpm = Process(command, log, env, folder)
        super().__init__([program("nginx"), "-e", "stderr", "-c", nginx], log, env, folder)

    def start(self):
        wait_for(lambda: not accepts(self._fpm_port))
        self._fpm.start()
        wait_for(lambda: accepts(self._fpm_port))
        return super().start()

    def kill(self):
        super().kill()
        self._fpm.kill()
