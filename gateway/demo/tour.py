"""The demo: real requests through a real gateway, with the API's own count of charges."""

import asyncio
import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

import httpx
from rich.console import Console

from gateway.config.loading import Sources
from gateway.config.values import Listen, parse_listen
from gateway.demo import api
from gateway.runtime.listening import StartError, bind, url_of
from gateway.runtime.main import Gateway
from gateway.telemetry.log import Log
from gateway.telemetry.trace import Trace

say = Console(highlight=False, soft_wrap=True).print

_CONFIG = """
routes:
  - path: /charges
    reconnect_for: 30s
    wait: 30s
    settle: {fence: /settle, token: "${SETTLE_TOKEN}"}
"""


class TourLog(Log):
    """Keeps routine lines out of the tour."""

    def __init__(self) -> None:
        super().__init__(readable=True)
        self.setLevel(logging.CRITICAL)
        self._tour_ended = inf

    def end_tour(self) -> None:
        self.setLevel(logging.INFO)
        self._tour_ended = monotonic()

    def access(self, traces: list[Trace]) -> None:
        super().access([trace for trace in traces if trace.started > self._tour_ended])


class _Api:
    """The payments API as a process of its own, so that it can really be killed."""

    def __init__(self, database: Path, token: str) -> None:
        with bind(Listen("127.0.0.1", 0), "listen", "--listen") as listener:
            self.url, port = url_of(listener), listener.getsockname()[1]
        self._command = [sys.executable, "-P", "-m", api.__name__, str(port), str(database)]
        self._env = {**os.environ, "SETTLE_TOKEN": token, "PYTHONPATH": str(Path(api.__file__).parents[2])}

    async def start(self) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *self._command, env=self._env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        if not self._process.stdout or not await self._process.stdout.readline():
            raise StartError("the demo's API did not start")

    async def killed_during(self, request: Callable[[], Awaitable[str]]) -> str:
        """It is started again, as a supervisor would."""
        self._process.send_signal(signal.SIGUSR1)
        answer = asyncio.ensure_future(request())
        await self._process.wait()
        await self.start()
        return await answer

    async def stop(self) -> None:
        await self._process.communicate(b".")


async def serve_api(listen: str | None) -> None:
    try:
        address = parse_listen(listen or "127.0.0.1:8080")
    except ValueError as error:
        raise StartError(f"--listen: {error}") from None
    await api.serve(address, token=os.environ.get("SETTLE_TOKEN"))


async def show(listen: str | None, admin_listen: str | None, log: TourLog) -> None:
    token, fence_token = secrets.token_hex(8), secrets.token_hex(8)

    async def on_started(url: str, admin: str) -> None:
        await _tour(url, payments)
        log.end_tour()
        _invite(url, admin, token)

    with tempfile.TemporaryDirectory(prefix="oncegate-demo-") as folder:
        payments = _Api(Path(folder, "payments.db"), fence_token)
        flags = {
            "--upstream": payments.url, "--listen": listen, "--admin-listen": admin_listen,
            "--store": f"sqlite:///{folder}/demo.db",
        }  # fmt: skip
        (config := Path(folder, "demo.yaml")).write_text(_CONFIG)
        sources = Sources(config, flags, {"ONCEGATE_ADMIN_TOKEN": token, "SETTLE_TOKEN": fence_token})
        await payments.start()
        try:
            await Gateway(sources, log).run(on_started)
        finally:
            await payments.stop()


async def _tour(url: str, payments: _Api) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:

        async def charge(key: str, amount: int, patience: float = 60, path: str = "charges") -> str:
            try:
                response = await client.post(
                    f"{url}/{path}",
                    json={"amount": amount},
                    headers={"Idempotency-Key": key},
                    timeout=patience,
                )
            except httpx.TimeoutException:
                return "[yellow]timed out[/]"
            if response.is_error:
                return f"[red]{response.status_code}[/] {response.json()['code']}"
            replayed = "  [green]Idempotent-Replayed: true[/]" if "idempotent-replayed" in response.headers else ""
            return f"{response.status_code} {response.text}{replayed}"

        async def step(title: str, *answers: str) -> None:
            count = (await client.get(f"{payments.url}/charges")).json()["count"]
            say(f"[bold]{title}[/]", *answers, f"The API's count of payments: [bold]{count}[/]\n", sep="\n   ")

        say("A payments API that charges for every request, with Oncegate in front of it.\n")
        await step(
            "1. A client times out, and retries", await charge("order-1", 500, 0.15), await charge("order-1", 500)
        )
        await step("2. A double click", *await asyncio.gather(charge("order-2", 1200), charge("order-2", 1200)))
        await step("3. The same key with another amount", await charge("order-2", 9900))
        await step(
            "4. The API is killed mid-charge. Its fence says that nothing was charged, so the gateway sends it again",
            await payments.killed_during(partial(charge, "order-3", 800)),
        )
        payout = partial(charge, "payout-1", 300, path="payouts")
        await step(
            "5. It is killed mid-payout, with no fence. The gateway can't tell that it paid, so a person decides",
            await payments.killed_during(payout),
            await payout(),
        )


def _invite(url: str, admin: str, token: str) -> None:
    say(
        "Your turn. Run the first line twice, then count the charges:\n\n"
        f"  curl -i {url}/charges -H 'Idempotency-Key: my-key' "
        "-H 'Content-Type: application/json' -d '{\"amount\": 700}'\n"
        f"  curl {url}/charges\n\n"
        f"The console is at {admin}/, and its token is {token}. Ctrl-C stops the demo.\n",
        markup=False,
    )
