"""`oncegate example`: the files that the package ships, for those who have no checkout."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import fail, print_pairs
from gateway.config.values import suggest

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, by the paths that they have in a checkout.
_ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
_FOR_EDITORS = b"# yaml-language-server:"  # its path leads nowhere from a copy
_FENCES = {
    "fence-django": ("examples/django/fence.py", "For Django, on PostgreSQL."),
    "fence-sqlalchemy": ("examples/sqlalchemy/fence.py", "For FastAPI or Flask with SQLAlchemy."),
    "fence-express": ("examples/express/fence.mjs", "For Express with pg."),
    "fence-rails": ("examples/rails/fence.rb", "For Rails, on PostgreSQL."),
    "fence-go": ("examples/go/fence.go", "For Go's net/http and database/sql."),
    "fence-laravel": ("examples/laravel/fence.php", "For Laravel."),
    "fence-table": ("examples/fence.sql", "Its table, for PostgreSQL."),
    "fence-clean-up": ("examples/fence-clean-up.sql", "The daily clean-up of that table."),
    "fence-table-mariadb": ("examples/fence-mariadb.sql", "Its table, for MariaDB or MySQL."),
    "fence-clean-up-mariadb": ("examples/fence-clean-up-mariadb.sql", "The daily clean-up of that table."),
}
_FOR_PRODUCTION = {
    "config": ("config/oncegate.yaml", "A config with the defaults written out."),
    "alerts": ("deploy/prometheus/alerts.yml", "Alerts for Prometheus."),
    "dashboard": ("deploy/grafana/dashboards/oncegate.json", "A dashboard for Grafana."),
    "systemd": ("deploy/systemd/oncegate.service", "A unit for systemd."),
    "systemd-config": ("deploy/systemd/oncegate.yaml", "The config for that unit, with blanks to fill in."),
}


def example(name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="The one to print.")] = None) -> None:
    """List the recipes, fences, alerts and other files that come with Oncegate, or print one."""
    recipes = {
        file.stem: (f"config/examples/{file.name}", file.read_text(encoding="utf-8").split("\n")[1].removeprefix("# "))
        for file in sorted(_ROOT.glob("config/examples/*.yaml"))
    }
    if name is None:
        for heading, files in (("Recipes", recipes), ("Fences", _FENCES), ("For production", _FOR_PRODUCTION)):
            print(heading)
            print_pairs([(one, about) for one, (_, about) in files.items()], indent="  ")
        print("To save one: oncegate example observe > oncegate.yaml")
        return
    files = recipes | _FENCES | _FOR_PRODUCTION
    if (name := name.partition(".")[0]) not in files:
        fail(f"there is no example {name!r}{suggest(name, files) or '.'} `oncegate example` lists them.")
    text = (_ROOT / files[name][0]).read_bytes()
    sys.stdout.buffer.write(text.partition(b"\n")[2] if text.startswith(_FOR_EDITORS) else text)
