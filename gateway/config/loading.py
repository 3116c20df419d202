"""From a file, variables and flags to checked settings, or to every mistake in them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.config import routing
from gateway.config.caller_schema import Auth, CallerSettings, Jwt
from gateway.config.document import Document, Place
from gateway.config.error_schema import ErrorSettings
from gateway.config.rule_schema import FingerprintSettings, FirstOf, ResponseRule, RuleSettings
from gateway.config.schema import (
    AdminSettings,
    Limits,
    RouteSettings,
    Settings,
    StoreSettings,
    TlsSettings,
)
from gateway.config.settle_schema import SettleSettings
from gateway.config.upstream_schema import HealthCheck, UpstreamSettings
from gateway.config.values import settings_of, suggest

M = TypeVar("M", bound=BaseModel)

SECTIONS: dict[str, type[BaseModel]] = {
    "upstream": UpstreamSettings, "tls": TlsSettings, "limits": Limits, "admin": AdminSettings,
    "store": StoreSettings, "defaults": RuleSettings,
}  # fmt: skip
_NESTED: dict[str, type[BaseModel]] = {
    **SECTIONS, "routes": RouteSettings, "key": FirstOf, "fingerprint": FingerprintSettings,
    "caller": CallerSettings, "jwt": Jwt, "auth": Auth, "health": HealthCheck, "release_on": ResponseRule,
    "unknown_on": ResponseRule, "settle": SettleSettings, "errors": ErrorSettings,
}  # fmt: skip

VARIABLES: dict[str, tuple[str, ...]] = {
    "ONCEGATE_UPSTREAM": ("upstream", "url"),
    "ONCEGATE_STORE": ("store", "url"),
    **{f"ONCEGATE_{name.upper()}": (name,) for name in ("name", "listen", "workers", "trusted_proxies")},
    **{
        f"ONCEGATE_{section}_{name}".upper(): (section, name)
        for section, model in SECTIONS.items()
        for name in model.model_fields
    },
}
_FLAGS = {
    "--upstream": ("upstream", "url"),
    "--listen": ("listen",),
    "--admin-listen": ("admin", "listen"),
    "--store": ("store", "url"),
    "--workers": ("workers",),
    "--allow-volatile-store": ("store", "allow_volatile"),
    "--namespace": ("store", "namespace"),
}
_WORDING = {
    "missing": "is required",
    "too_short": "is empty",
    "list_type": "must be a list, with '- ' before each item",
    "dict_type": "must hold names and values, as indented 'name: value' lines",
    "model_type": "must hold settings, as indented 'name: value' lines",
}


@dataclass(frozen=True)
class Sources:
    """Flags beat variables, which beat the file."""

    file: Path | None = None
    flags: Mapping[str, str | None] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def load(self) -> Settings:
        document = self._document()
        if "upstream" not in document.data:
            document.complain(
                ("upstream",), "is required: pass --upstream http://127.0.0.1:3000, or set it in the file"
            )
        settings = self._validate(document, Settings, document.data, ())
        self._check_routes(document, settings)
        for place in document.blanks():
            # It would count as left out: `preset:` as no protection, `host:` as any host, `tls:` as plain HTTP.
            if place != ("admin", "token"):  # no token opens nothing
                document.complain(place, "has no value: give it one, or remove its line")
        document.raise_mistakes()
        assert settings
        return settings

    def unnamed_store(self, settings: Settings, *, embedded: bool = False) -> str | None:
        """Why the default store must not be made. Each replica, and each working directory, would get its own."""
        store = settings.store
        if "url" in store.model_fields_set or Path(str(store.location)).exists():
            return None
        if embedded:
            why = "the gateway runs inside another server"
        elif not settings.listen.is_loopback:
            why = f"the gateway listens on {settings.listen}"
        elif self.file and self.file.absolute().parent.resolve() != Path.cwd():
            why = "the config file is not in the working directory"
        else:
            return None
        return (
            f"store.url: name the store, since {why}. Gateways that each made their own would run every key once "
            "each. For several hosts or replicas, give a postgresql:// or redis:// URL that they all share. For one "
            "host, give a file that lasts, as in sqlite:////var/lib/oncegate/oncegate.db. If this gateway has run "
            "before, name the oncegate.db in the directory where it ran. --store and ONCEGATE_STORE set it too."
        )

    def load_store(self) -> StoreSettings:
        return self._load_section("store", StoreSettings)

    def load_admin(self) -> AdminSettings:
        return self._load_section("admin", AdminSettings)

    def _load_section(self, section: str, model: type[M]) -> M:
        """Alone, so that a command needs none of the other secrets and files."""
        document = self._document()
        document.keep_mistakes_under(section)
        for name in document.data.keys() - Settings.model_fields.keys():
            document.complain((name,), _unknown((name,)))
        settings = self._validate(document, model, document.data.get(section, {}), (section,))
        document.raise_mistakes()
        assert settings
        return settings

    def _document(self) -> Document:
        document = Document(self.file, self.environment)
        for variable, place in VARIABLES.items():
            if variable in self.environment:
                document.override(place, self.environment[variable], variable)
        for flag, value in self.flags.items():
            if value is not None:
                document.override(_FLAGS[flag], value, flag)
        for name in ("limits", "admin", "store", "defaults", "routes", "trusted_proxies"):
            if document.data.get(name, "") is None:  # all of its lines are commented out
                del document.data[name]
        return document

    def _validate(self, document: Document, model: type[M], data: Any, prefix: Place) -> M | None:
        try:
            return model.model_validate(data, context={"folder": self.file.parent if self.file else Path()})
        except ValidationError as error:
            errors = error.errors()
            misspelt = {details["loc"][:-1] for details in errors if details["type"] == "extra_forbidden"}
            for details in errors:
                place = (*prefix, *(step for step in details["loc"] if step not in ("<value>", "<list>", "<mapping>")))
                # A mapping with other members than this one gets its message for those.
                parent = details["loc"][:-1]
                if not (details["type"] == "missing" and parent[-1:] == ("<mapping>",) and parent in misspelt):
                    document.complain(place, _explain(details, place))
            return None

    def _check_routes(self, document: Document, settings: Settings | None) -> None:
        """Checks what is sound of the rules, so that one mistake doesn't hide another."""
        defaults: RuleSettings | None
        if settings:
            defaults, routes = settings.defaults, dict(enumerate(settings.routes))
        else:
            defaults = self._validate(document, RuleSettings, document.data.get("defaults", {}), ("defaults",))
            written = document.data.get("routes")
            routes = {
                index: route
                for index, data in enumerate(written if isinstance(written, list) else [])
                if (route := self._validate(document, RouteSettings, data, ("routes", index)))
            }
        for place, message in routing.mistakes(defaults, routes):
            document.complain(place, message)


def _explain(details: ErrorDetails, place: Place) -> str:
    if details["type"] == "extra_forbidden":
        if place[-2:-1] in (("key",), ("caller",)) and place[-1] in ("header", "cookie", "json", "form", "query"):
            return f"write it as one value, {place[-1]}:{details['input']}, with no space"
        return _unknown(place)
    if details["input"] is None:
        return "has no value"
    if details["input"] == "":
        return "is empty: give it a value, and check any variable that it comes from"
    return _WORDING.get(details["type"]) or details["msg"].removeprefix("Value error, ")


def _unknown(place: Place) -> str:
    *parents, name = (step for step in place if isinstance(step, str))
    parents = parents[:-1] if parents[-2:-1] == ["errors"] else parents  # past the code
    model = _NESTED.get(parents[-1], Settings) if parents else Settings
    homes = [section for section, other in _NESTED.items() if name in settings_of(other)]
    if name in Settings.model_fields:
        return "is not a setting here; did you mean to put it at the top level?"
    hint = suggest(name, settings_of(model))
    if homes and not (parents and hint):
        return f"is not a setting here; did you mean to put it under {' or '.join(homes)}?"
    return f"is not a setting{hint or '; here there are: ' + ', '.join(settings_of(model))}"


RELOADABLE = ("upstream", "trusted_proxies", "defaults", "routes")


def reloaded(running: Settings, written: Settings) -> tuple[Settings, list[str]]:
    """The settings to run from now on, and the names of the changes that only a restart applies."""
    need_restart = []
    for name in Settings.model_fields:
        old, new = getattr(running, name), getattr(written, name)
        if name in RELOADABLE:
            continue
        if isinstance(old, BaseModel) and isinstance(new, BaseModel):
            need_restart += [
                f"{name}.{part}" for part in type(old).model_fields if getattr(old, part) != getattr(new, part)
            ]
        elif old != new:
            need_restart.append(name)
    return running.model_copy(update={name: getattr(written, name) for name in RELOADABLE}), need_restart
