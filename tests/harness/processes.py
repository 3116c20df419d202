import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]

# Below the kernel's own range, and apart for each test process, so that a restarted server finds its port free.
_FIRST = 10_000 + 2_000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10)
_ports = itertools.cycle(range(_FIRST, _FIRST + 2_000))
for _ in range(os.getpid() % 1_999):
    next(_ports)


def free_port():
    for port in itertools.islice(_ports, 2_000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise RuntimeError("no free port")


def wait_for(condition, seconds=30, ignoring=()):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    pause = 0.005
    while True:
        try:
            if value := condition():
                return value
        except ignoring as error:
            value = error
        if time.monotonic() > deadline:
            code = condition.__code__ if hasattr(condition, "__code__") else None
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
            raise AssertionError(f"still not true after {seconds}s: {where} gave {value!r}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)


def accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name):
    debians = ["/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    found = shutil.which(name, path=":".join([os.environ["PATH"], *debians]))
    assert found, f"{name} is not installed; `make tools` installs it on Debian, and names it elsewhere"
    return found


def _state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except (FileNotFoundError, ProcessLookupError):
        return "Z", 0
    return state, int(parent)


def children_of(pid):
    found = ((int(name), *_state_and_parent(name)) for name in os.listdir("/proc") if name.isdigit())
    return [child for child, state, parent in found if parent == pid and state != "Z"]


def is_alive(pid):
    return _state_and_parent(pid)[0] != "Z"


class Process:
    """A program in a process group of its own, with its output in a file."""

    group = None  # its group id, and the next, are how tests/harness/network.py knows it
    ports = ()

    def __init__(self, command, log, env=None, cwd=None):
        self.command, self.log, self.env, self.cwd = [str(part) for part in command], Path(log), env, cwd
        self.popen = None

    def start(self):
        return self.launch()

    def launch(self):
        """Without waiting until it is ready."""
        with self.log.open("ab") as output:
            self.log_start = output.tell()
            self.popen = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output,
                env=self.env, cwd=self.cwd, start_new_session=True, group=self.group,
            )  # fmt: skip
        self.pid = self.popen.pid
        self._group_gone = False
        return self

    def output(self):
        with self.log.open("rb") as file:
            file.seek(self.log_start)
            return file.read().decode(errors="replace")

    def signal(self, number):
        self.popen.send_signal(number)

    def freeze(self):
        os.killpg(self.pid, signal.SIGSTOP)

    def thaw(self):
        os.killpg(self.pid, signal.SIGCONT)

    def terminate(self, seconds=30):
        self.popen.terminate()
        return self.popen.wait(seconds)

    def kill(self):
        if self.popen and not self._group_gone:
            self._group_gone = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
            self.popen.wait()


@contextlib.contextmanager
def keep_doing(action, pause=0.005):
    over = threading.Event()

    def loop():
        while not over.wait(pause):
            action()

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        over.set()
        thread.join()
