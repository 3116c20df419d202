"""`oncegate demo`."""

from typing import Annotated

import typer

from gateway.cli.common import AdminListen, Listen
from gateway.cli.run import serve


def demo(
    listen: Listen = None,
    admin_listen: AdminListen = None,
    api_only: Annotated[bool, typer.Option("--api-only", help="Serve only the payments API, with no gateway.")] = False,
) -> None:
    """Show the gateway at work in front of a small payments API, then keep serving."""
    from gateway.demo import tour

    log = tour.TourLog()
    serve(tour.serve_api(listen) if api_only else tour.show(listen, admin_listen, log), log)
