"""`oncegate fence`: trying a fence out, and the routes whose fence is not trusted to release keys."""

import json
import textwrap
import uuid
from typing import Annotated, TypeVar

import typer
import uvloop

from gateway.admin.records import KeyAdmin
from gateway.cli.common import (
    Config,
    Data,
    HeaderLines,
    Json,
    Method,
    Store,
    Target,
    Upstream,
    body_from,
    fail,
    print_pairs,
    request_from,
)
from gateway.cli.fence_trial import RACES, NotTried, Trials, Wrong
from gateway.cli.session import Namespace, Yes, audit, confirm, with_store
from gateway.config.loading import Sources
from gateway.config.schema import RouteSettings, Settings
from gateway.config.showing import printable
from gateway.core.http.request import Request
from gateway.core.settling import FenceRule
from gateway.proxy.route_table import RouteTable

app = typer.Typer(help="Test a fence, and see and clear the marks of those that have failed.", no_args_is_help=True)

_UNSEEN = (
    "This test can't see your database. By the fence's word the sample acted {count} times, so check that it has as "
    "many operations. Nor can it see a commit that fails, a way through the handler that the sample doesn't take, an "
    "effect outside the transaction, such as an e-mail, or a database that loses commits. In production the audit "
    "catches some of the first two."
)
_T = TypeVar("_T", Settings, RouteSettings)


@app.command("test")
def try_out(
    method: Method,
    target: Target,
    config: Config = None,
    header: HeaderLines = None,
    data: Data = None,
    upstream: Upstream = None,
    yes: Yes = False,
) -> None:
    """Try a route's fence with a sample request, straight at its upstream. Each {uuid} in it is new each time."""
    settings, body = _enforcing(Sources(config, {"--upstream": upstream}).load()), body_from(data)
    routes = RouteTable(settings)
    route = routes.match(request_from(method, target, header, has_body=data is not None))
    rules = route.rules
    if not isinstance(rules.settle, FenceRule):
        fail(f"this request's route ({rules.route}) has no `settle.fence`. Name the file that has it with --config")
    if method.upper() not in rules.methods:
        fail(f"the route {rules.route} protects only {', '.join(sorted(rules.methods))}")
    given = {line.partition(":")[0].lower() for line in header or ()}
    keys = [source.name for source in rules.identity.key.sources if source.kind == "header"][:1]
    lines = [*(header or ()), *(f"{name}: {{uuid}}" for name in keys if name.lower() not in given)]

    def sample() -> tuple[Request, bytes]:
        new = str(uuid.uuid4())
        path, *headers = (text.replace("{uuid}", new) for text in (target, *lines))
        return request_from(method, path, headers, has_body=data is not None), body.replace(b"{uuid}", new.encode())

    elsewhere = f"/not-fenced-{uuid.uuid4().hex[:8]}"
    all_fenced = isinstance(
        routes.match(request_from(method, elsewhere, header, has_body=False)).rules.settle, FenceRule
    )
    if not yes:
        confirm(
            printable(
                f"This sends {method.upper()} {target} up to {RACES + 25} times, and most will act for real. Go on?"
            )
        )
    if not uvloop.run(_run(Trials(route, sample, None if all_fenced else elsewhere), routes)):
        raise typer.Exit(1)


def _enforcing(settings: Settings) -> Settings:
    """A fence is best tried while its route is only observed."""
    defaults = settings.defaults.model_copy(update={"mode": "enforce"})
    routes = [_not_reusing(route.model_copy(update={"mode": "enforce"})) for route in settings.routes]
    return _not_reusing(settings.model_copy(update={"defaults": defaults, "routes": routes}))


def _not_reusing(section: _T) -> _T:
    """A server may close its connection after a handler's exception, which must not fail the next question."""
    upstream = section.upstream
    return (
        section.model_copy(update={"upstream": upstream.model_copy(update={"keep_alive": 0})}) if upstream else section
    )


async def _run(trials: Trials, routes: RouteTable) -> bool:
    sound = True
    try:
        for number, (name, trial) in enumerate(trials.all.items()):
            try:
                await trial()
                print(f"ok       {name}", flush=True)
            except NotTried as reason:
                print(f"skipped  {name}: {reason}")
            except Wrong as wrong:
                sound = False
                print(f"FAILED   {name}")
                for text in wrong.args:
                    print(textwrap.fill(printable(text), 120, initial_indent=" " * 9, subsequent_indent=" " * 9))
                if not number:
                    return False
    finally:
        routes.retire()
    print(f"\n{textwrap.fill(_UNSEEN.format(count=len(trials.acted)), 120)}")
    return sound


@app.command("list")
def list_marks(config: Config = None, store: Store = None, namespace: Namespace = None, as_json: Json = False) -> None:
    """List the marked routes, each with the request that showed it."""

    async def work(keys: KeyAdmin) -> None:
        marks = await keys.marks()
        if as_json:
            print(json.dumps(marks, indent=2))
            return
        for mark in marks:
            request = f"{mark['method']} {mark['path']}"
            print_pairs(
                [
                    ("Route", mark["route"]),
                    ("Cause", mark["cause"]),
                    ("Since", mark["since"]),
                    ("Request", request),
                    ("Request id", mark["request_id"]),
                ]
            )
            print()
        if not marks:
            print("No route is marked.")

    with_store(config, store, namespace, work=work, as_json=as_json)


@app.command()
def clear(
    route: Annotated[str, typer.Argument(metavar="ROUTE")],
    yes: Yes = False,
    config: Config = None,
    store: Store = None,
    namespace: Namespace = None,
) -> None:
    """Trust a route's fence again. First settle by hand each unknown key that its handler may have run."""

    async def work(keys: KeyAdmin) -> None:
        if not yes:
            confirm(
                "Each unknown key of this route that the fence has no row for will be released, and run again. Go on?"
            )
        await keys.clear_mark(route, audit)
        print(printable(f"Cleared {route}."))

    with_store(config, store, namespace, work=work, as_json=False)
