"""Why a request was taken for another caller's, and the config that would safely end such refusals."""

import re
from collections import Counter

from gateway.core.advice import lines
from gateway.core.advice.requests import for_its_sender
from gateway.core.callers.matching import GUEST, CallerMatch
from gateway.core.callers.names import Kind, is_api_key, is_lasting, is_new_each_time, picks_an_operation, steers
from gateway.core.callers.rule import FieldName
from gateway.core.facts import Facts
from gateway.core.identity.fingerprint import Comparison
from gateway.core.problems import Diagnosis
from gateway.core.records import DecodedRecord

# The words, and the line that they lead to.
Advice = tuple[str, str | None]

_SIGNATURE = re.compile(rb"sig|hmac", re.IGNORECASE)
_MAY_BE_A_SECRET = re.compile(rb"auth|key|secret|cred|pass|cert|oidc|assertion|identity")
_JWT = re.compile(rb"(?i:bearer +)?eyJ[\w-]++\.[\w-]++\.[\w-]++")
_WHERE = "in the config file, under `defaults` or in the route"
_NEW_KEYS = "Have the client send a new UUID as the key of each operation, and repeat its request exactly"


def about_callers(facts: Facts, found: DecodedRecord, match: Comparison) -> Diagnosis:
    first, ours, differs = found.meta.caller, facts.meta.caller, list(map(str, match.caller.differs))
    advice, setting = _advice(facts, match.caller, collision=not match.same_request)
    finding = "caller_changed" if match.same_request else "key_collision"
    callers = [first.hex(), ours.hex()] if first not in (ours, b"") else []
    return Diagnosis(finding, cause_of(finding, differs), advice, setting, differs, callers)


def cause_of(finding: str, differs: list[str]) -> str:
    if differs == [str(GUEST)]:
        return "they had no credential, their key was no UUID, and the response sets a cookie"
    names = " or ".join(differs) or "credentials"
    if finding == "key_collision":
        return f"their key had been used for another request, with another {names}"
    return f"their {names} changed between attempts"


def merged(given: Counter[Advice]) -> Advice:
    """One for many refusals. Names to ignore or to compare add up, but a stated caller needs all its fields."""
    commonest, _ = given.most_common(1)[0]
    if not lines.ignored_by(commonest[1]):
        return commonest[0], lines.with_all_includes(commonest[1], [setting for _, setting in given])
    return _to_ignore([name for (_, setting), _ in given.most_common() for name in lines.ignored_by(setting)])


def _advice(facts: Facts, match: CallerMatch, *, collision: bool) -> Advice:
    rule, differs = facts.rules.caller, match.differs
    if not match.comparable:
        return "The first request came under another `caller` rule. Such refusals end once its keys have expired", None
    if GUEST in differs:
        return "That cookie may be another guest's session. Have the client send a new UUID as its whole key", None
    if rule.stable or rule.kind not in ("credentials", "fields"):
        if any(field.place == "claim" and field.name.startswith(b"/") for field in differs):
            return (
                "If one user's id is found in several tenants, list the tenant's claim in `caller.jwt.claim` too",
                None,
            )
        if any(field == ("claim", b"iss") for field in differs):
            return "Their tokens had two issuers. If the issuer has moved, such refusals end with the old keys", None
        return _NEW_KEYS, None
    if sender := for_its_sender(facts.request, facts.rules):
        return sender
    if any(picks_an_operation(field.name) for field in differs):
        return f"Such a field can pick another operation. {_NEW_KEYS}", None
    if rule.kind == "credentials":
        if not collision and all(_can_be_ignored(field, facts) for field in differs):
            return _to_ignore([*map(str, rule.ignored), *map(str, differs)])
        if short := _short_form(facts, match):
            return short
    return _block(facts, match)


def _can_be_ignored(field: FieldName, facts: Facts) -> bool:
    may_be_a_session = field.place == "cookie" and facts.caller.guest  # under a name that we don't know
    plain = facts.rules.caller.kind_of(field) is Kind.OTHER and lines.can_be_written(field) and not steers(*field)
    return plain and not may_be_a_session and not _SIGNATURE.search(field.name)


def _to_ignore(names: list[str]) -> Advice:
    fields = " and ".join(dict.fromkeys(names))
    return f"If {fields} can never pick a user, a tenant or an operation, put this {_WHERE}", lines.ignoring(names)


def _short_form(facts: Facts, match: CallerMatch) -> Advice | None:
    """It makes the two requests independent. So they must be two people's, and it may leave out no identity."""
    fields = sorted({*match.shared, *match.differs})
    names = [field for field in fields if facts.rules.caller.kind_of(field) in (Kind.CREDENTIAL, Kind.IDENTITY)]
    others = [field for field in fields if field not in names and facts.rules.caller.kind_of(field) is Kind.OTHER]
    if (
        facts.identity.random
        or not all(is_lasting(*field) and field in match.shared and lines.can_be_written(field) for field in names)
        or not any(is_api_key(*field) for field in names)
        or not set(names) & set(match.differs)
        or not all(field.place == "header" and lines.can_be_written(field) for field in others)
        # Beside a signature or an Origin, an API key is no secret.
        or any(_SIGNATURE.search(field.name) or picks_an_operation(field.name) for field in others)
    ):
        return None
    advice = (
        f"If each of your users has a {' and '.join(map(str, names))} of their own that is never replaced, "
        f"give each user keys of their own with this {_WHERE}"
    )
    kept = [field for field in others if _may_pick_more(field, facts, match)]
    return advice, lines.naming(names) + lines.still_comparing(kept, facts.rules)


def _block(facts: Facts, match: CallerMatch) -> Advice:
    """A token or the API names the user, however the credentials change."""
    rule = facts.rules.caller
    present = [field for field in (*match.differs, *match.shared) if lines.can_be_written(field)]
    secrets = [field for field in present if field in match.differs or rule.kind_of(field) is Kind.CREDENTIAL]
    token = next((field for field in secrets if any(map(_JWT.fullmatch, field.values(facts.request)))), None)
    kept = lines.still_comparing([field for field in present if _may_pick_more(field, facts, match)], facts.rules)
    then = f"Keys that are stored already stay refused. For new ones, put this {_WHERE}, and fill in its blanks"
    if token:
        return f"The credential is a JWT, so the gateway can read who the user is. {then}", lines.verifying(
            token
        ) + kept
    return f"Let the gateway ask your API who the user is. {then}", lines.LINES["auth"] + kept


def _may_pick_more(field: FieldName, facts: Facts, match: CallerMatch) -> bool:
    """Whether it may pick a user or an operation that the credential doesn't, and a retry can be asked to repeat it."""
    kind = facts.rules.caller.kind_of(field)
    if kind is Kind.HARMLESS or steers(*field):  # such a field is compared anyway
        return False
    if field.place == "cookie":
        return kind is Kind.IDENTITY and field not in match.differs
    if is_new_each_time(field.name) or (lasting := is_lasting(*field)) is False:
        return False
    return bool(lasting) or field not in match.differs or not _MAY_BE_A_SECRET.search(field.name)
