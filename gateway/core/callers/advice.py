"""Why a request was taken for another caller's, and the one line of config that would end such refusals."""

import re
from collections import Counter
from collections.abc import Iterable

import msgspec

from gateway.core.callers.matching import SENDER, CallerMatch
from gateway.core.callers.names import Kind
from gateway.core.callers.rule import CallerRule, FieldName

# Clients choose these names, and the operator pastes them into a file.
_SAFE_NAME = re.compile(rb"[A-Za-z0-9._-]{1,80}")
_FIELD = re.compile(r"(?:header|cookie):[A-Za-z0-9._-]+")
_SIGNATURE = re.compile(rb"sig|hmac", re.IGNORECASE)
_PICKS_AN_OPERATION = re.compile(rb"^(origin|prefer|range|turbo-frame|hx-.*)$|dry.?run|preview|action", re.IGNORECASE)
_IGNORE = "caller: {ignore: [%s]}"
_STATE = "caller: {fields: [%s], stable: true}"
_ASK = "`caller.auth` or `caller.jwt`"


class Diagnosis(msgspec.Struct, frozen=True, gc=False):
    collision: bool  # another request under the key, and not the same one
    differs: list[str]
    callers: list[str] | None  # the ids of the first caller and of this one, if they differ
    setting: str | None


def setting_for(match: CallerMatch, rule: CallerRule, *, collision: bool) -> str | None:
    differs = match.differs
    if rule.kind not in ("credentials", "fields") or rule.stable or not match.comparable or SENDER in differs:
        return None
    if rule.kind == "fields":
        return _line(_STATE, rule.ordered) if differs and _are_headers(rule.ordered) else None
    strays = [field for field in differs if rule.kind_of(field) is Kind.OTHER and not _never_a_name(field)]
    if strays == differs and not collision:
        return _line(_IGNORE, [*rule.ignored, *strays]) if strays else None
    shared = [field for field in match.shared if not _never_a_name(field)]
    identities = [field for field in shared if rule.kind_of(field) in (Kind.CREDENTIAL, Kind.IDENTITY)]
    names = (
        identities if set(identities) & set(differs) else sorted({*identities, *set(strays * collision) & {*shared}})
    )
    # Only what is stated is compared. So nothing may be left out that could be the secret, and any cookie could.
    has_secret = any(rule.kind_of(field) is Kind.CREDENTIAL for field in names)
    leaves_out = set(shared) - set(names) - set(differs)
    safe = _are_headers(shared) and (has_secret or not leaves_out)
    return _line(_STATE, names) if safe and set(names) & set(differs) else None


def merged(settings: Counter[str]) -> str | None:
    """One line for many refusals. Names to ignore add up, but a stated caller needs all its fields in each request."""
    commonest = next((setting for setting, _ in settings.most_common(1)), None)
    if not commonest or not _ignores(commonest):
        return commonest
    names = (name for setting, _ in settings.most_common() if _ignores(setting) for name in _FIELD.findall(setting))
    return _IGNORE % ", ".join(dict.fromkeys(names))


def advice_for(setting: str | None, differs: Iterable[str]) -> str:
    """It ends with the sentence that leads to the setting, if there is one."""
    names = _FIELD.findall(setting or "")
    if setting and _ignores(setting):
        return f"If {' and '.join(names)} can never pick a user, a tenant or an operation, add this to the route"
    if setting:
        values = "this value is" if len(names) == 1 else "these values are"
        return (
            f"For tokens that get refreshed, use {_ASK}. If {' and '.join(names)} can't be forged and tells each of "
            f"your users from every other, and only if {values} never refreshed, give each keys of their own with "
            "this in the route. Nothing else is then compared"
        )
    if str(SENDER) in differs:
        return (
            "The response sets a cookie, and may be another guest's. Have the client send a new UUID as its whole key"
        )
    return f"Have the client repeat its request exactly, or state the route's `caller`: by a header, or by {_ASK}"


def _ignores(setting: str) -> bool:
    return setting.startswith(_IGNORE.partition("%")[0])


def _are_headers(fields: list[FieldName]) -> bool:
    return all(field.place == "header" for field in fields)


def _never_a_name(field: FieldName) -> bool:
    """Neither to be ignored, nor to be taken for a caller."""
    return bool(_SIGNATURE.search(field.name) or _PICKS_AN_OPERATION.search(field.name))


def _line(form: str, fields: list[FieldName]) -> str | None:
    return form % ", ".join(map(str, fields)) if all(_SAFE_NAME.fullmatch(field.name) for field in fields) else None
