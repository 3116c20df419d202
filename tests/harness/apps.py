"""Apps on real frameworks."""

import sys

from tests.harness.gateway import environment
from tests.harness.processes import ROOT, Process, accepts, free_port, program, wait_for


class App(Process):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        wait_for(lambda: not accepts(self.port))
        super().start()
        wait_for(lambda: accepts(self.port))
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
