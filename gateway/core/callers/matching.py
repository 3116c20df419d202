"""What a record keeps of its caller, and whether a later request is that caller's."""

import dataclasses
from dataclasses import dataclass
from hashlib import sha256

from gateway.core.callers.names import Kind, steers
from gateway.core.callers.rule import DEFAULT_RULE, LONG_ENOUGH, Caller, CallerRule, FieldName
from gateway.core.digest import digest
from gateway.core.http.headers import Headers, values_of

# These keep a record small. Past them, all further fields must be equal together.
_MAX_FIELDS, _MAX_LABEL = 64, 80
_THE_REST = b"H(further fields)"
# Stands in a list of fields for what would tell two guests apart, which nothing does.
GUEST = FieldName("client", b"guest")


def field_digests(fields: dict[bytes, bytes], salt: bytes, *, identities_first: bool = True) -> dict[bytes, bytes]:
    """By label. Formats 2 to 4 hold these, so they must never change."""
    if len(fields) > _MAX_FIELDS and identities_first:
        order = sorted(fields, key=lambda label: (DEFAULT_RULE.kind_of(FieldName.of(label)) is Kind.OTHER, label))
        fields = {label: fields[label] for label in order}
    digests: dict[bytes, bytes] = {}
    rest = []
    for label, value in fields.items():
        if len(digests) < _MAX_FIELDS and len(label) <= _MAX_LABEL:
            digests[label] = _salted(salt, value)
        else:
            rest.append(_salted(salt, label + b"\n" + value))
    if rest:
        digests[_THE_REST] = _salted(salt, b"".join(sorted(rest)))
    return digests


def _salted(salt: bytes, value: bytes) -> bytes:
    return sha256(salt + value).digest()[:8]


@dataclass(slots=True)
class CallerMatch:
    """How a request's caller compares with a record's."""

    comparable: bool  # the record has kept all that the route's rule looks at
    differs: list[FieldName] = dataclasses.field(default_factory=list)
    shared: list[FieldName] = dataclasses.field(default_factory=list)  # those that both requests have, equal or not
    independent: bool = False  # the route's rule is stable, names them both, and says that they are two callers

    @property
    def same(self) -> bool:
        return self.comparable and not self.differs


SAME_CALLER = CallerMatch(comparable=True)
INCOMPARABLE = CallerMatch(comparable=False)


def match_fields(
    stored: dict[bytes, bytes], ours: dict[bytes, bytes], rule: CallerRule, *, stored_by_default_rule: bool = False
) -> CallerMatch:
    """Both are digests of what one rule has read: the route's, or the default rule if `caller` was stated since."""
    first, second = ({FieldName.of(label): value for label, value in side.items()} for side in (stored, ours))
    differs = sorted(field for field in first.keys() | second.keys() if first.get(field) != second.get(field))
    shared = sorted(first.keys() & second.keys())
    if rule.kind == "credentials":  # since the record was made, `ignore` or a new release may have added a name
        return CallerMatch(True, [field for field in differs if rule.kind_of(field) is not Kind.HARMLESS], shared)
    names_both = set(rule.fields) <= set(shared)
    naming = [field for field in differs if field in rule.fields]
    independent = rule.stable and names_both and bool(naming)
    if stored_by_default_rule:
        steering = [field for field in differs if steers(*field)]
        return CallerMatch(names_both, sorted({*naming, *steering}), shared, independent)
    return CallerMatch(True, differs, shared, independent)


def cookies_set(response: Headers) -> list[tuple[FieldName, bytes]]:
    """Without quotes, which some clients add and others remove."""
    pairs = (line.partition(b";")[0].partition(b"=") for line in values_of(response, b"set-cookie"))
    return [(FieldName("cookie", name.strip()), value.strip().strip(b'"')) for name, _, value in pairs]


def masked(cookie: bytes) -> bytes:
    """What observe mode stores in place of a cookie's value."""
    return digest(cookie).hex().encode() if len(cookie) >= LONG_ENOUGH else b""


def rewritten_cookies(caller: Caller, response: Headers, *, observed: bool) -> set[FieldName]:
    """The caller's cookies that have the value which this response gave them. So it has had the response already."""
    rewritten = set()
    for field, given in cookies_set(response):
        sent = caller.fields.get(field.label, b"").strip(b'"')
        if len(sent) >= LONG_ENOUGH and given == (masked(sent) if observed else sent):
            rewritten.add(field)
    return rewritten


def may_give_a_session(response: Headers, rule: CallerRule) -> bool:
    return any(rule.kind_of(field) is not Kind.HARMLESS for field, _ in cookies_set(response))
