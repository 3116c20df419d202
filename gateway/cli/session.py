"""What the commands that work straight on the store share: opening it, asking first, and the audit line."""

import asyncio
import json
import os
import pwd
import socket
import sys
import syslog
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from gateway.admin.records import KeyAdmin
from gateway.admin.views import Declined, InDoubt, View
from gateway.cli.common import fail
from gateway.cli.records import print_record
from gateway.config.loading import Sources
from gateway.config.showing import printable
from gateway.store.contract import StoreUnavailable
from gateway.store.opening import open_to_look
from gateway.telemetry.log import now

IN_DOUBT = 3  # an exit status

Namespace = Annotated[str | None, typer.Option(metavar="NAME", help="The gateway's store.namespace.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]


def confirm(question: str) -> None:
    print(question, "[y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        fail("nothing was changed. To go ahead without the question, pass --yes")


async def audit(message: str, fields: View, quietly: bool = False) -> None:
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
    if not quietly and fields["result"] != "trying":
        print(line, file=sys.stderr)
    syslog.openlog("oncegate", facility=syslog.LOG_AUTH)  # a terminal is soon closed
    syslog.syslog(syslog.LOG_NOTICE, line)
    if path := os.environ.get("ONCEGATE_AUDIT_FILE"):  # a container has no syslog
        try:
            await asyncio.to_thread(_append, path, line)
        except OSError as error:
            print(printable(f"oncegate: this audit line is not in {path}: {error.strerror}"), file=sys.stderr)


def _append(path: str, line: str) -> None:
    with open(path, "a") as file:
        file.write(f"{line}\n")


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
        async with open_to_look(settings) as store:
            await work(KeyAdmin(store, settings))

    try:
        asyncio.run(session())
    except StoreUnavailable as error:
        fail(f"the store failed, and nothing was changed: {error}")
    except InDoubt as doubt:
        if as_json:
            print(json.dumps(doubt.document(), indent=2))
        name = doubt.change.get("key", doubt.change["route"])
        fail(f"{name} is in doubt. {doubt}. Look at it once the store is back.", IN_DOUBT)
    except Declined as declined:
        if as_json:
            print(json.dumps(declined.document(), indent=2))
        else:
            for record in declined.records:
                print_record(record)
        message = f"{declined}{', with --id' if declined.code == 'ambiguous' else ''}".replace("`replace`", "--replace")
        fail(message if message.endswith("?") else f"{message}.")
