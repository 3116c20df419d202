"""Real frameworks, under gunicorn."""

import sys

from tests.harness.gateway import environment
from tests.harness.processes import Process, accepts, free_port, wait_for


class Gunicorn(Process):
    def __init__(self, app, folder, *options, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{self.port}", "--threads", 8, *options, app]
        super().__init__(command, folder / f"gunicorn-{self.port}.log", environment(env), folder)

    def start(self):
        super().start()
        wait_for(lambda: accepts(self.port))
        return self
