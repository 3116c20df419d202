"""Which settings a reload applies."""

from pydantic import BaseModel

from gateway.config.schema import Settings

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
