"""`oncegate report`: who is refused and what to do about it, and what observe mode has found."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import typer

from gateway.admin import advice
from gateway.admin.views import View
from gateway.cli.common import Config, Json, fail
from gateway.config.loading import Sources
from gateway.config.schema import AdminSettings
from gateway.config.showing import printable
from gateway.config.values import Listen
from gateway.telemetry.observed import Observed, Sighting

_NOTHING = "No refusal has called for advice, and no request has been seen on a route with `mode: observe`."


def report(
    logs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[LOG]...", help="Access logs, of any gateways; - for standard input."),
    ] = None,
    admin: Annotated[
        str | None,
        typer.Option(metavar="URL", help="With no logs, the admin port to ask.", show_default="the config's"),
    ] = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Say who is refused and what to do about it, and what `mode: enforce` would do on observed routes."""
    routes = _from_logs(logs) if logs else _from_gateway(admin, Sources(config).load_admin())
    if as_json:
        print(json.dumps(routes, indent=2))
        return
    lines = [] if routes else [_NOTHING]
    for route in routes:
        summary = f"{route['route']}, since {route['since'][:19]}Z:"
        if route["refused"]:
            summary += f" {route['refused']:,} refused."
        if route["requests"]:
            summary += (
                f" {route['requests']:,} requests. {route['duplicates']:,} would be replayed, and "
                f"{route['turned_away']:,} would be turned away."
            )
        lines.append(summary)
        for one in route["findings"]:
            lines += [f"  {one['count']:,} {one['what']}.", f"    {one['advice']}{':' if one['setting'] else '.'}"]
            lines += [f"      {part}" for part in (one["setting"] or "").splitlines()]
            lines += [f"    For example: {_example(seen)}" for seen in one["examples"][-3:]]
    if any(one["setting"] for route in routes for one in route["findings"]):
        lines.append(
            "Test the file with `oncegate check FILE`, and send the gateway a SIGHUP to apply it. If the gateway has "
            "no config file yet, start it again with `--config FILE`. Then send one request, and run this report again."
        )
    if any(not one["examples"] for route in routes for one in route["findings"]):
        lines.append("For examples of each, give the log's files, or a --config that has admin.token.")
    print(*map(printable, lines), sep="\n")


def _example(seen: View) -> str:
    key = "no key" if seen["key"] is None else f"key {seen['key']}"
    return f"{seen['time'][:19]}Z {seen['method']} {seen['path']}, {key}, from {seen['client']} ({seen['request_id']})"


def _from_gateway(url: str | None, settings: AdminSettings) -> list[View]:
    host, port = settings.listen
    url = url or f"http://{Listen({'0.0.0.0': '127.0.0.1', '::': '::1'}.get(host, host), port)}"
    headers = {"Authorization": f"Bearer {settings.token}"} if settings.token else {}
    try:
        answer = httpx.get(f"{url.rstrip('/')}/report", headers=headers, trust_env=False).raise_for_status()
        return msgspec.json.decode(answer.content, type=list[View])
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        fail(f"no gateway's admin port answers at {url}: {error}\nPass its --config or --admin, or its log's files.")


def _from_logs(files: list[Path]) -> list[View]:
    """Of each route, what has been found under its latest rules."""
    found: defaultdict[tuple[str, str], Observed] = defaultdict(Observed)
    latest: dict[str, tuple[str, str]] = {}
    decode, understood = msgspec.json.Decoder(Sighting).decode, False
    for path in files:
        try:
            with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
                for text in file:
                    try:
                        line = decode(text[text.find(b"{") :])  # after what journalctl or Compose put first
                    except ValueError:
                        continue
                    understood = True
                    if line.reason or line.finding or line.untrusted_proxy or line.outcome.startswith("would_"):
                        found[line.route, line.rules].count(line)
                        latest[line.route] = max(latest.get(line.route, ("", "")), (line.time, line.rules))
        except OSError as error:
            fail(f"can't read {path}: {error.strerror}")
    if not understood:
        fail("there is no line of a gateway's JSON access log in that")
    return advice.report({route: found[route, rules] for route, (_, rules) in latest.items()}, examples=True)
