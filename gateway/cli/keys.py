"""`oncegate keys`: works straight on the store, with or without a running gateway."""

import asyncio
import json
import os
import pwd
import socket
import sys
import syslog
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Annotated

import typer

from gateway.admin.records import MAX_RESOLUTION, Declined, KeyAdmin, View, resolution, view
from gateway.cli.common import Config, HeaderLines, Store, fail, headers_from, read_file
from gateway.cli.records import LIST_HEAD, print_line, print_record
from gateway.config.loading import Sources
from gateway.core.life import State
from gateway.core.settling import Given
from gateway.core.text import printable
from gateway.store.contract import StoreUnavailable
from gateway.store.opening import make_store
from gateway.telemetry.log import now

app = typer.Typer(help="Find a key, see whether its request ran, and settle it.", no_args_is_help=True)

Key = Annotated[
    str, typer.Argument(metavar="KEY", help="As the client sent it. Put -- before one that starts with a dash.")
]
Namespace = Annotated[str | None, typer.Option(metavar="NAME", help="The gateway's store.namespace.")]
Id = Annotated[str | None, typer.Option("--id", metavar="ID", help="Picks one of several records with this key.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]


@app.command("list")
def list_keys(
    state: Annotated[State | None, typer.Option(case_sensitive=False, help="Only records in this state.")] = None,
    status: Annotated[
        int | None,
        typer.Option(metavar="N", help="Only responses with this status, or unknown keys that were answered with it."),
    ] = None,
    route: Annotated[str | None, typer.Option(metavar="NAME", help="Only this route's records.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only records with this label.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many.")] = None,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List records."""

    async def work(keys: KeyAdmin) -> None:
        count = 0
        async with aclosing(keys.search(state, status=status, route=route, labels=label or [])) as records:
            async for record in records:
                if as_json:
                    print(",\n" if count else "[\n", json.dumps(record), end="")
                else:
                    if not count:
                        print(LIST_HEAD)
                    print_line(record)
                count += 1
                if count == limit:
                    break
        if as_json:
            print("\n]" if count else "[]")
        elif not count:
            print("No records match.")

    with_store(config, store, namespace, work=work, as_json=as_json)


@app.command()
def show(
    key: Key,
    record_id: Id = None,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show whether a key's request ran, and its stored response."""

    async def work(keys: KeyAdmin) -> None:
        records = await keys.show(key, record_id)
        if as_json:
            print(json.dumps(records, indent=2))
            return
        for record in records:
            print_record(record)
        if len(records) > 1:
            print(f"{len(records)} records have this key. To see one's response, add --id.")

    with_store(config, store, namespace, work=work, as_json=as_json)


@app.command()
def release(
    key: Key,
    record_id: Id = None,
    yes: Yes = False,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Forget a key, so that its next request runs. For a request that did not take effect."""
    with_store(
        config,
        store,
        namespace,
        work=lambda keys: _change(keys, key, record_id, response=None, yes=yes, as_json=as_json),
        as_json=as_json,
    )


@app.command()
def resolve(
    key: Key,
    status: Annotated[int, typer.Option(metavar="N", help="The response's status.")],
    body: Annotated[str | None, typer.Option(metavar="FILE", help="Its body; - for standard input.")] = None,
    header: HeaderLines = None,
    record_id: Id = None,
    yes: Yes = False,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Give an unknown key the response that its retries will get. For a request that did take effect."""
    headers, content = headers_from(header), read_file(body, MAX_RESOLUTION) if body else b""

    async def work(keys: KeyAdmin) -> None:
        await _change(keys, key, record_id, response=resolution(status, headers, content), yes=yes, as_json=as_json)

    with_store(config, store, namespace, work=work, as_json=as_json)


async def _change(
    keys: KeyAdmin, key: str, record_id: str | None, *, response: Given | None, yes: bool, as_json: bool
) -> None:
    record = await keys.pick(key, record_id, resolving=response is not None)
    if not yes:
        print_record(view(record), sys.stderr)
        if response:
            confirm(f"Answer every retry with {response.status} and {len(response.body or b''):,} bytes?")
        else:
            confirm(
                f"Release it? Its next request will run{' a second time' if record.state is State.COMPLETED else ''}."
            )
    result = await keys.change(record, response, audit)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print(
            printable(
                f"Resolved {key}: retries get {response.status}." if response else f"Released {key}: a retry will run."
            )
        )


def confirm(question: str) -> None:
    print(question, "[y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("nothing was changed. To go ahead without the question, pass --yes")


def audit(message: str, fields: View) -> None:
    user = os.environ.get("SUDO_USER") or str(os.getuid())
    with suppress(KeyError, ValueError):  # a container's user may have no name
        user = pwd.getpwuid(int(user)).pw_name
    entry = {
        "time": now(),
        "level": "info",
        "event": "audit",
        "message": message,
        "by": f"{user}@{socket.gethostname()}",
    }
    line = json.dumps(entry | fields)
    print(line, file=sys.stderr)
    syslog.openlog("oncegate", facility=syslog.LOG_AUTH)  # a terminal is soon closed
    syslog.syslog(syslog.LOG_NOTICE, line)


def with_store(
    config: Path | None,
    url: str | None,
    namespace: str | None,
    *,
    as_json: bool,
    work: Callable[[KeyAdmin], Awaitable[None]],
) -> None:
    settings = Sources(config, {"--store": url, "--namespace": namespace}).load_store()
    if isinstance(settings.location, Path) and not settings.location.exists():
        # A new, empty store would say that no request ever ran.
        fail(
            f"there is no store at {settings.location}. "
            "Pass the gateway's --config or --store, from its working directory"
        )

    async def session() -> None:
        judged = {"allow_volatile": True, "allow_eviction": True}  # that is the gateway's business
        store = make_store(settings.model_copy(update=judged))
        try:
            await store.open()
            await work(KeyAdmin(store, settings))
        finally:
            await store.close()

    try:
        asyncio.run(session())
    except StoreUnavailable as error:
        fail(f"the store failed: {error}")
    except Declined as declined:
        if as_json:
            print(json.dumps(declined.document(), indent=2))
        else:
            for record in declined.records:
                print_record(record)
        fail(f"{declined}{', with --id' if declined.code == 'ambiguous' else ''}.")
