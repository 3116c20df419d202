"""Ties the commands together."""

import io
import sys
from typing import Annotated, cast

import typer

from gateway import __version__
from gateway.cli import example, explain, fence, keys, report, run
from gateway.config.document import ConfigError
from gateway.core import decide

app = typer.Typer(
    help="A reverse proxy that makes an HTTP API safe to retry.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, secrets among them
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run.run, run.demo, example.example, explain.check, explain.explain, report.report, explain.schema):
    app.command()(command)
app.add_typer(keys.app, name="keys")
app.add_typer(fence.app, name="fence")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"oncegate {__version__} ({'pure Python' if decide.__file__.endswith('.py') else 'compiled'})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # keys hold any text, whatever the locale
    try:
        app(prog_name="oncegate")
    except ConfigError as error:
        sys.exit(str(error))
