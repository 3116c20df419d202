"""`oncegate run` and `oncegate demo`."""

from collections.abc import Coroutine
from typing import Annotated, Any, Literal

import typer
import uvloop

from gateway.cli.common import AdminListen, Config, Listen, Store, Upstream, fail
from gateway.config.loading import Sources
from gateway.telemetry.log import Log


def run(
    upstream: Upstream = None,
    config: Config = None,
    listen: Listen = None,
    admin_listen: AdminListen = None,
    store: Store = None,
    workers: Annotated[
        str | None, typer.Option(metavar="N", help="Processes that serve requests.", show_default="1")
    ] = None,
    allow_volatile_store: Annotated[
        bool, typer.Option("--allow-volatile-store", help="Accept a store that a restart can empty.")
    ] = False,
) -> None:
    """Run the gateway in front of an API."""
    from gateway.runtime.main import Gateway  # slow to import, and the other commands don't need it

    flags = {
        "--upstream": upstream, "--listen": listen, "--admin-listen": admin_listen, "--store": store,
        "--workers": workers, "--allow-volatile-store": "true" if allow_volatile_store else None,
    }  # fmt: skip
    log = Log()
    serve(Gateway(Sources(config, flags), log).run(), log)


def serve(main: Coroutine[Any, Any, None], log: Log) -> None:
    from gateway.runtime.listening import StartError

    try:
        uvloop.run(main)
    except StartError as error:
        fail(str(error))
    finally:
        log.close()


def demo(
    which: Annotated[Literal["payments", "agents"], typer.Argument(help="`agents` shows an MCP tool.")] = "payments",
    listen: Listen = None,
    admin_listen: AdminListen = None,
    api_only: Annotated[bool, typer.Option("--api-only", help="Serve only the payments API, with no gateway.")] = False,
) -> None:
    """Show the gateway at work in front of a small payments API, then keep serving."""
    from gateway.demo import agents, tour

    log = tour.TourLog()
    if which == "payments":
        serve(tour.serve_api(listen) if api_only else tour.show(listen, admin_listen, log), log)
    elif listen or admin_listen or api_only:
        fail("`oncegate demo agents` takes no options: it picks free ports, and ends by itself.")
    else:
        serve(agents.show(log), log)
