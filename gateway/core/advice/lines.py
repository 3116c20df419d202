"""Every piece of config that the gateway offers for pasting. tests/e2e/test_advice.py attacks each of them.

None may add a run. Whatever only the operator can know is a blank, which `check` refuses until it is filled in.
"""

import json
import re
from collections.abc import Iterable

from gateway.core.callers.rule import AUTHORIZATION, FieldName
from gateway.core.rules import Rules

BLANK = re.compile(r"<fill in ([^<>]*)>")
LINES = {
    "ignore": "caller: {ignore: [%s]}",
    "field": "caller: %s",
    "fields": "caller: [%s]",
    "jwt": """\
caller:
  jwt:
    jwks_url: <fill in the URL of the issuer's public keys>  # for a shared secret, write `secret: ${NAME}` instead
    issuer: <fill in the iss of your tokens>  # take this line out if they have none
    audience: <fill in the aud of your tokens>  # take this line out if they have none
    claim: <fill in the claim that names the user, such as sub>%s""",
    "auth": """\
caller:
  auth:
    url: <fill in a path of your API that needs a login and names the user, such as /me>
    id: <fill in where its answer has the user's id, such as json:/id>
    # A revoked token still gets its own replays for 30 seconds, unless you add `cache: 0s`.""",
    "include": "fingerprint: {%s}",
    "preset": "- {path: <fill in the path of this webhook>, preset: %s}",
    "release_on": "release_on: [%s]",
    "trusted_proxies": "trusted_proxies: [<fill in the address or the network of your balancer>]",
}
# Clients choose these names, and the operator pastes them into a file.
_PLAIN_NAME = re.compile(rb"[A-Za-z0-9._-]{1,80}")
_INCLUDES = re.compile(r"(\nfingerprint: .*include: \[)(.*)\]\}$")
_FIELD = re.compile(r"(?:header|cookie):[A-Za-z0-9._-]+")


def can_be_written(field: FieldName) -> bool:
    return field.place in ("header", "cookie") and bool(_PLAIN_NAME.fullmatch(field.name))


def ignoring(fields: Iterable[object]) -> str:
    return LINES["ignore"] % _listed(fields)


def ignored_by(line: str | None) -> list[str]:
    """Empty unless `ignoring` made it."""
    return _FIELD.findall(line) if line and line.startswith(LINES["ignore"].partition("%")[0]) else []


def naming(fields: list[FieldName]) -> str:
    return LINES["field" if len(fields) == 1 else "fields"] % _listed(fields)


def verifying(token: FieldName) -> str:
    return LINES["jwt"] % ("" if token == AUTHORIZATION else f"\n    from: {token}")


def still_comparing(fields: list[FieldName], rules: Rules) -> str:
    """What follows a stated `caller`, so that these stay compared. It keeps the route's own `fingerprint` settings."""
    if not fields or not rules.identity.compares_content:
        return ""
    own = [f"{name}: {json.dumps(value)}" for name, value in rules.fingerprint.items() if name != "include"]
    return "\n" + LINES["include"] % _listed([*own, f"include: [{_listed([*rules.identity.include, *fields])}]"])


def with_all_includes(line: str | None, others: list[str | None]) -> str | None:
    """Other clients of the route may send further fields that must stay compared."""
    found = [match for other in (line, *others) if other and (match := _INCLUDES.search(other))]
    if not found or not line or not line.startswith("caller:"):
        return line
    names = _listed(name for match in found for name in _FIELD.findall(match[2]))
    return f"{_INCLUDES.sub('', line)}{found[0][1]}{names}]}}"


def releasing(own: Iterable[str], statuses: Iterable[int]) -> str:
    marked = (f"{status}+<fill in a header that only such an answer has>" for status in statuses)
    return LINES["release_on"] % _listed([*own, *marked])


def _listed(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))
