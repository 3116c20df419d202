"""`oncegate keys`: works straight on the store, with or without a running gateway."""

import asyncio
import json
import sys
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

import typer

from gateway.admin.filters import Filter, parse_filter
from gateway.admin.records import MAX_RESOLUTION, Action, KeyAdmin, Progress, resolution
from gateway.admin.views import view
from gateway.cli import changes
from gateway.cli.common import Config, HeaderLines, Json, Store, fail, headers_from, read_file
from gateway.cli.records import LIST_HEAD, print_line, print_record
from gateway.cli.session import Namespace, Yes, with_store
from gateway.core.life import State
from gateway.core.records import Record

app = typer.Typer(help="Find keys, see whether their requests ran, and settle them.", no_args_is_help=True)

_KEY = typer.Argument(metavar="KEY", help="As the client sent it. Put -- before one that starts with a dash.")
Id = Annotated[str | None, typer.Option("--id", metavar="ID", help="Picks one of several records with this key.")]
From = Annotated[
    str | None, typer.Option("--from", metavar="FILE", help="Many keys, as JSON or one on each line; - for stdin.")
]
InState = Annotated[State | None, typer.Option(case_sensitive=False, help="Only records in this state.")]
Status = Annotated[str | None, typer.Option(metavar="N", help="Only those answered with this, such as 502 or 5xx.")]
Route = Annotated[str | None, typer.Option(metavar="NAME", help="Only this route's.")]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="Only those first seen since 15m, or 2026-12-31T15:04.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Only those first seen up to such a time.")]
PathPattern = Annotated[
    str | None, typer.Option("--path", metavar="PATTERN", help="Only those on this path, such as /orders/7/**.")
]
Label = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only those with this label.")]
Caller = Annotated[str | None, typer.Option(metavar="ID", help="Only this caller's, as `show` names it.")]


@asynccontextmanager
async def _shown(progress: Progress) -> AsyncIterator[None]:
    """On a terminal, in a line that the next one overwrites."""

    async def keep_showing() -> None:
        while sys.stderr.isatty():
            await asyncio.sleep(1)
            print(f"{progress.examined:,} records read. Ctrl-C stops.", end="\r", file=sys.stderr, flush=True)

    showing = asyncio.create_task(keep_showing())
    try:
        yield
    finally:
        showing.cancel()
        print("\033[K" * sys.stderr.isatty(), end="", file=sys.stderr, flush=True)


@app.command("list")
def list_keys(
    state: InState = None,
    status: Status = None,
    route: Route = None,
    path: PathPattern = None,
    since: Since = None,
    until: Until = None,
    label: Label = None,
    caller: Caller = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many.")] = None,
    after: Annotated[
        str | None, typer.Option(metavar="PLACE", help="Page through them, oldest first, from `start`.")
    ] = None,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List records."""
    progress = Progress()

    async def paged(keys: KeyAdmin, wanted: Filter) -> AsyncGenerator[Record, None]:
        page = await keys.page(wanted, after=after or "start", limit=limit or sys.maxsize, progress=progress)
        for record in page.records:
            yield record
        if page.following:
            print(f"{page.total:,} records match. For the next page, add --after {page.following}", file=sys.stderr)

    async def work(keys: KeyAdmin) -> None:
        wanted = parse_filter(
            state=state,
            route=route,
            status=status,
            path=path,
            since=since,
            until=until,
            labels=label or [],
            caller=caller,
        )
        count, in_order = 0, after or state in (State.UNKNOWN, State.IN_FLIGHT)
        async with (
            aclosing(paged(keys, wanted) if in_order else keys.search(wanted, progress)) as records,
            _shown(progress),
        ):
            async for record in records:
                if as_json:
                    print(",\n" if count else "[\n", json.dumps(view(record)), end="")
                else:
                    if not count:
                        print(LIST_HEAD)
                    print_line(view(record), with_request=bool(path or until))
                count += 1
                if count == limit and not in_order:
                    break
        if as_json:
            print("\n]" if count else "[]")
        elif not count:
            print("No records match.")

    with_store(config, store, namespace, work=work, as_json=as_json)


@app.command()
def show(
    key: Annotated[str, _KEY],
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


def _add_command(action: Action, summary: str) -> None:
    @app.command(action, help=f"{summary} Name one key, or many by filters or --from.")
    def command(
        key: Annotated[str | None, _KEY] = None,
        record_id: Id = None,
        lines: From = None,
        state: InState = None,
        status: Status = None,
        route: Route = None,
        path: PathPattern = None,
        since: Since = None,
        until: Until = None,
        label: Label = None,
        caller: Caller = None,
        yes: Yes = False,
        config: Config = None,
        store: Store = None,
        namespace: Namespace = None,
        as_json: Json = False,
    ) -> None:
        async def work(keys: KeyAdmin) -> None:
            labels, manner = label or [], changes.Manner(yes, as_json)
            wanted = parse_filter(
                state=state,
                route=route,
                status=status,
                path=path,
                since=since,
                until=until,
                labels=labels,
                caller=caller,
            )
            if (key is not None) + (lines is not None) + (wanted != Filter()) != 1 or (record_id and key is None):
                fail("give exactly one of a key, --from and filters such as --state", 2)
            if key is not None:
                await changes.one(keys, action, key, record_id=record_id, response=None, manner=manner)
            else:
                await changes.many(keys, action, wanted if lines is None else lines, manner=manner)

        with_store(config, store, namespace, work=work, as_json=as_json)


_add_command("release", "Forget keys whose requests did not take effect, so that their next requests run.")
_add_command("erase", "Remove stored responses and labels. The keys stay used.")


@app.command()
def resolve(
    key: Annotated[str | None, _KEY] = None,
    status: Annotated[int | None, typer.Option(metavar="N", help="The response's status.")] = None,
    body: Annotated[str | None, typer.Option(metavar="FILE", help="Its body; - for standard input.")] = None,
    header: HeaderLines = None,
    record_id: Id = None,
    lines: From = None,
    replace: Annotated[bool, typer.Option("--replace", help="Correct a response that an operator has given.")] = False,
    yes: Yes = False,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Give unknown keys whose requests did take effect the responses that their retries will get."""
    if (key is None or status is None) if lines is None else any((key, status, body, header, record_id)):
        fail("give either a key with --status, or --from alone", 2)
    headers, content = headers_from(header), read_file(body, MAX_RESOLUTION) if body else b""

    async def work(keys: KeyAdmin) -> None:
        manner = changes.Manner(yes, as_json, replace)
        if lines is not None:
            await changes.many(keys, "resolve", lines, manner=manner)
        else:
            response = resolution(status or 0, headers, content)
            await changes.one(keys, "resolve", key or "", record_id=record_id, response=response, manner=manner)

    with_store(config, store, namespace, work=work, as_json=as_json)
