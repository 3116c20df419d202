"""One worker with default settings under a 512 MiB cap: huge streams, large uploads, many waiters. Needs root."""

import contextlib
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.harness import client
from tests.harness.gateway import Gateway
from tests.harness.processes import children_of, wait_for
from tests.harness.upstream import Upstream

MIB = 2**20
CAP, STREAM, UPLOAD = 512 * MIB, 2048 * MIB, 30 * MIB


@contextlib.contextmanager
def capped_group():
    """A cgroup below our own, for version 1 or 2. It counts the helper process and the spools' cached pages too."""
    ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    root = Path("/sys/fs/cgroup", "memory" if "memory" in ours else "")
    parent = root / ours.get("memory", "").lstrip("/")
    group = (parent if parent.exists() else root) / f"oncegate-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if "memory" in ours else "memory.max")).write_text(str(CAP))
        yield group
    finally:
        wait_for(lambda: not group.rmdir(), ignoring=OSError)


def slowly(chunks):
    """Counts bytes, stalling at first and then keeping well under what the gateway can carry."""
    time.sleep(3)
    total = 0
    for chunk in chunks:
        total += len(chunk)
        time.sleep(len(chunk) / (150 * MIB))
    return total


def stream_both_ways(gateway, upstream):
    def handler(exchange):
        exchange.send(
            b"HTTP/1.1 200 OK\r\nX-Got: %d\r\nContent-Length: %d\r\n\r\n" % (slowly(exchange.chunks()), STREAM)
        )
        for _ in range(STREAM // MIB):
            exchange.send(bytes(MIB))

    upstream.handler = handler
    with gateway.begin(key=None, headers={"Content-Length": STREAM}) as wire:
        for _ in range(STREAM // MIB):
            wire.send(bytes(MIB))
        response = wire.begin()
        assert int(response.getheader("X-Got")) == slowly(iter(lambda: response.read(MIB), b"")) == STREAM


def large_uploads(gateway, upstream):
    upstream.handler = lambda exchange: exchange.respond(201, b"%d" % sum(map(len, exchange.chunks())))
    row = b'{"sku":"%b","quantity":1,"price":19.99},' % (b"x" * 100)
    body = (b"[" + row * (UPLOAD // len(row) - 1) + b"0]").ljust(UPLOAD)  # JSON, which costs the most to compare
    slowest = 0

    def upload(key):
        with gateway.begin(key=key, headers={"Content-Type": "application/json", "Content-Length": UPLOAD}) as wire:
            wire.socket.settimeout(600)
            return wire.send(body).answer().body

    with ThreadPoolExecutor(100) as pool:
        uploads = [pool.submit(upload, key) for key in range(100)]
        while not all(upload.done() for upload in uploads):
            started = time.monotonic()
            assert gateway.request("GET", "/").status == 201
            slowest = max(slowest, time.monotonic() - started)
            time.sleep(0.05)
    assert [upload.result() for upload in uploads] == [b"%d" % UPLOAD] * 100
    return f"; the slowest small request beside them took {slowest * 1000:.0f} ms"


def waiting_duplicates(gateway, upstream):
    for size in (60_000, 1_000_000):  # a response that comes with the claim, and one that is loaded
        wait_together(gateway, upstream, size)


def wait_together(gateway, upstream, size):
    upstream.gate.clear()
    upstream.handler, before = upstream.default, upstream.count
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(gateway.begin(f"/charges?hold&size={size}", size)) for _ in range(5001)]
        wait_for(lambda: gateway.metric("waiting") == 5000)
        upstream.gate.set()
        answers = [
            (answer.status, answer.header("X-Id"), len(answer.body)) for answer in map(client.Wire.answer, wires)
        ]
    assert len(set(answers)) == upstream.count - before == 1 and answers[0][::2] == (201, size)


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    upstream = Upstream().start()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, capped_group() as group:
        flags = ["--upstream", upstream.url, "--listen", 0, "--admin-listen", 0]
        gateway = Gateway(None, Path(folder, "log"), *flags, env={"TMPDIR": folder})
        gateway.command = ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "sh", *gateway.command]
        try:
            gateway.start()
            for trial in (stream_both_ways, large_uploads, waiting_duplicates):
                started = time.monotonic()
                remark = trial(gateway, upstream) or ""
                peaks = " + ".join(str(peak_mib(pid)) for pid in (gateway.pid, *children_of(gateway.pid)))
                print(
                    f"{trial.__name__}: passed in {time.monotonic() - started:.0f} s, peak so far {peaks} MiB{remark}"
                )
            assert gateway.faults() == []
        finally:
            gateway.kill()


main()
