"""What clients see when the API is killed, restarted, or away for a minute. README.md has the results."""

import asyncio
import contextlib
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from uuid import uuid4

import uvloop

from bench.measure import peak_mib
from tests.harness import client, restarts
from tests.harness.gateway import Gateway
from tests.harness.mariadb import MariaDB
from tests.harness.postgres import Postgres
from tests.harness.processes import free_port
from tests.harness.redis import Redis
from tests.harness.shops import TOKEN, Shop

RATE = 1000
PORTS = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]


@contextlib.contextmanager
def running(*processes):
    try:
        yield [process.start() for process in processes][-1]
    finally:
        for process in processes:
            process.kill()


def under_load(folder, database, kind, disturb, *, instances, times, fenced=True):
    (folder := folder / f"{kind}-{disturb.__name__}-{instances}").mkdir()
    shop = Shop(kind, folder, database)
    apps = [shop.new_app() for _ in range(instances)]
    config = restarts.recipe_for(shop, apps)
    if not fenced:
        config.write_text(f"upstream: {apps[0].url}")
    with running(*apps, Gateway(config, folder / "log", *PORTS, env={"SETTLE_TOKEN": TOKEN})) as gateway:
        seen = restarts.ride(gateway, disturb, (apps * times)[:times])
        counts = ", ".join(f"{gateway.metric(f'{name}_total'):,.0f} {name}" for name in ("held", "resent", "settled"))
        once = shop.items() == sorted(seen.items)
    print(
        f"{kind}, {instances} instances, {times} x {disturb.__name__}, {'a' if fenced else 'no'} fence: "
        f"{dict(seen.answers)}; one row for each: {once}; {counts}; longest wait {seen.longest:.1f} s",
        flush=True,
    )
    return once and set(seen.answers) == {201} if fenced else "upstream_unreachable" not in seen.answers


async def outage(gateway, port, seconds):
    """Requests come at a fixed rate, whatever becomes of the earlier ones."""
    arrivals, answers, idle, writers, files = [], [], [], set(), [0]

    async def api(reader, writer):
        writers.add(writer)
        with contextlib.suppress(OSError, EOFError):
            while await reader.readuntil(b"\r\n\r\n"):
                arrivals.append(time.monotonic())
                writer.write(b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n")

    async def request():
        started = time.monotonic()
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", gateway.port)
        writer.write(client.encode("POST", "/charges", key=uuid4()))
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
        answers.append((started, time.monotonic() - started, json.loads(body)["code"] if body else "201"))
        idle.append((reader, writer))

    async def load(duration):
        started, sent = time.monotonic(), 0
        while sent < duration * RATE:
            await asyncio.sleep(0.005)
            while sent < min(time.monotonic() - started, duration) * RATE:
                tasks.create_task(request())
                sent += 1
                if sent % 250 == 0:
                    files.append(len(os.listdir(f"/proc/{gateway.pid}/fd")))

    async with asyncio.TaskGroup() as tasks:
        server = await asyncio.start_server(api, "127.0.0.1", port, backlog=4096)
        await load(2)
        server.close()
        for writer in writers:
            writer.close()
        down = time.monotonic()
        await load(min(seconds, 5))
        early = peak_mib(gateway.pid)
        await load(max(seconds - 5, 0))
        server = await asyncio.start_server(api, "127.0.0.1", port, backlog=4096)
        back = time.monotonic()
        await load(5)
    server.close()
    for _, writer in idle:
        writer.close()
    late = sorted(took for started, took, _ in answers if down + 3.5 < started < back)
    busiest = max(Counter(int((at - back) * 4) for at in arrivals if at > back).values()) * 4
    print(
        f"an outage of {seconds} s at {RATE:,} requests a second: {dict(Counter(code for *_, code in answers))}; "
        f"at most {max(files):,} open files; {early:.0f} MiB early on and {peak_mib(gateway.pid):.0f} at the end; "
        f"in its busiest quarter second the API got {busiest:,} a second; "
        f"longest wait {max(took for _, took, _ in answers):.1f} s"
        + (f"; later errors took {late[len(late) // 2] * 1000:.1f} ms in the median" if late else ""),
        flush=True,
    )


def main():
    with tempfile.TemporaryDirectory(prefix="oncegate-ride-") as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "mariadb").mkdir()
        with running(Postgres(folder)) as postgres, running(MariaDB(folder / "mariadb")) as mariadb:
            held = [
                under_load(folder, postgres, "fastapi", restarts.kill, instances=1, times=20),
                under_load(folder, postgres, "django", restarts.kill, instances=1, times=20),
                under_load(folder, postgres, "fastapi", restarts.restart, instances=3, times=21),
                under_load(folder, postgres, "fastapi", restarts.restart, instances=1, times=10, fenced=False),
                under_load(folder, postgres, "go", restarts.kill, instances=1, times=50),
                under_load(folder, mariadb, "go-mariadb", restarts.kill, instances=1, times=50),
                under_load(folder, postgres, "laravel", restarts.kill, instances=1, times=50),
                under_load(folder, mariadb, "laravel-mariadb", restarts.kill, instances=1, times=50),
            ]
        with running(Redis(folder)) as redis:
            for seconds in (1.5, 60):
                flags = ["--upstream", f"http://127.0.0.1:{(port := free_port())}", "--store", redis.url]
                with running(Gateway(None, folder / f"{seconds}.log", *PORTS, *flags)) as gateway:
                    uvloop.run(outage(gateway, port, seconds))
    return not all(held)


if __name__ == "__main__":
    raise SystemExit(main())
