"""`oncegate check` and `oncegate schema`."""

import json

from gateway.cli.common import Config, Upstream, fail
from gateway.config.loading import Sources
from gateway.config.schema import json_schema
from gateway.core.text import printable


def check(config: Config = None, upstream: Upstream = None) -> None:
    """Report every mistake in a config file. It connects to nothing."""
    if config is None:
        fail("name the file to check: --config FILE", 2)
    routes = len(Sources(config, {"--upstream": upstream}).load().routes)
    print(printable(f"{config}: OK, with {routes} route{'' if routes == 1 else 's'}"))


def schema() -> None:
    """Print the config file's JSON Schema, for editors."""
    print(json.dumps(json_schema(), indent=2))
