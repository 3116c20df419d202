"""A route's `caller` rule, and what it reads in a request."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from mypy_extensions import mypyc_attr

from gateway.core.cached import cached
from gateway.core.callers.names import Kind, is_lasting, is_new_each_time, kind_of_name, picks_an_operation, steers
from gateway.core.digest import digest
from gateway.core.http.headers import TOKEN, cookies
from gateway.core.http.request import Request
from gateway.core.problems import Diagnosis, Problem

# A field's label is the letter of its place and its name, as in b"hauthorization".
LETTERS = {"header": b"h", "cookie": b"c", "hidden-cookie": b"i", "claim": b"t", "api": b"a"}
_PLACES = {letter: place for place, letter in LETTERS.items()}
# A shorter cookie can be guessed, or be the same for many callers.
LONG_ENOUGH = 16
CLIENT_CERTIFICATE = b"x-forwarded-client-cert"
_MCP_SESSION = b"hmcp-session-id"

# What a script sends for a user who has not signed in.
_NOBODY = re.compile(
    rb"(?i)(bearer|basic|token)? ?(undefined|null|nil|none|false|guest|anonymous|\[object object\])?\s*"
)
_LONGEST_NOBODY = len(b"bearer [object object]")
_INNER_COOKIE = re.compile(rb"[,\s]([^,\s=]++)\s*+=")


class FieldName(NamedTuple):
    place: str  # one of LETTERS: a claim is in a token, and `api` is what `caller.auth` has answered
    name: bytes  # a header's is in lower case

    def __str__(self) -> str:
        return f"{self.place}:{self.name.decode('latin-1')}"

    @classmethod
    def of(cls, label: bytes) -> "FieldName":
        return cls(_PLACES[label[:1].lower()], label[1:])

    @property
    def label(self) -> bytes:
        return LETTERS[self.place] + self.name

    def values(self, request: Request) -> list[bytes]:
        if self.place == "header":
            return [value.strip() for value in request.fields.get(self.name, ())]
        return [value for name, value in cookies(request.fields.get(b"cookie", ())) if name == self.name]


AUTHORIZATION = FieldName("header", b"authorization")
API_CALLER = FieldName("api", b"id")


@dataclass(slots=True)
class Caller:
    name: Any  # callers with different names have different records; None under `caller: none`
    # What a retry is compared by before it gets the response, by label. Repeats are joined by line breaks, in their
    # order, which can decide who logs in.
    fields: dict[bytes, bytes]
    guest: bool = False  # the default rule has found no credential
    older_name: Any = None  # its name in formats 1 to 3, if it has a JWT


def parse_field(text: str) -> FieldName:
    place, _, name = (part.strip() for part in text.partition(":"))
    if place.lower() not in ("header", "cookie") or not TOKEN.fullmatch(name):
        raise ValueError(f"{text!r} is not a field: write header:Name or cookie:name")
    return FieldName(place.lower(), (name.lower() if place.lower() == "header" else name).encode())


def is_stable(fields: tuple[FieldName, ...]) -> bool | None:
    """None if their names don't tell, so that the operator has to."""
    verdicts = {is_lasting(*field) for field in fields}
    return False if False in verdicts else None if None in verdicts else True


def places(request: Request) -> list[tuple[str, dict[bytes, list[bytes]]]]:
    """The values of its headers and of its cookies, by name."""
    found = [("header", request.fields)]
    if lines := request.fields.get(b"cookie"):
        jar: dict[bytes, list[bytes]] = {}
        for name, value in cookies(lines):
            jar.setdefault(name, []).append(value)
        found.append(("cookie", jar))
    return found


@mypyc_attr(native_class=False)
@dataclass(frozen=True, kw_only=True)
class CallerRule:
    kind: str  # credentials, none, fields, jwt or auth
    stable: bool  # one person always has the same name, so different names are independent
    fields: tuple[FieldName, ...] = ()  # those that name the caller
    harmless: frozenset[FieldName] = frozenset()  # beyond the built-in names: `ignored`, and the key's own headers
    ignored: tuple[FieldName, ...] = ()
    token: FieldName = AUTHORIZATION  # where a JWT is
    asks: tuple[str, ...] = ()  # under `auth`: its URL, and where the answer has the id

    @cached
    def ordered(self) -> list[FieldName]:
        return sorted(set(self.fields))

    @cached
    def digest(self) -> bytes:
        """Equal only for rules that give any one request the same name."""
        return digest(self.kind, self.ordered, self.token, self.asks)[:8]

    def require(self, request: Request) -> None:
        """Raises `caller_unverified` if the request lacks what the rule reads."""
        if self.kind == "jwt":
            self.jwt_in(request)
        elif self.kind == "fields":
            self.identify(request)

    def identify(self, request: Request) -> Caller:
        """For the rules that need nothing but the request."""
        if self.kind == "credentials":
            return self.default_caller(request)
        if self.kind == "none":  # anyone may have the response, but a dry run's is not the real request's
            names = filter(picks_an_operation, _steering("header", tuple(request.fields), self.harmless))
            return Caller(None, {LETTERS["header"] + name: b"\n".join(request.fields[name]) for name in names})
        fields = {field.label: b"\n".join(_required(field, request)) for field in self.ordered}
        return self.named(sorted(fields.items()), fields, request)

    def named(self, name: object, fields: dict[bytes, bytes], request: Request) -> Caller:
        """A stated caller. The fields that steer its request don't name it, but a retry must repeat them."""
        for place, values in places(request):
            for steering in _steering(place, tuple(values), self.harmless):
                fields.setdefault(LETTERS[place] + steering, b"\n".join(values[steering]))
        return Caller(name, fields)

    def default_caller(self, request: Request) -> Caller:
        """All that is not harmless is compared.

        Only what looks like an identity names the caller. So a stray header doesn't make a key new on another endpoint.
        """
        identity, fields, guest = [], {}, True
        for place, values in places(request):
            for name, label, kind in _compared(place, tuple(values), self.harmless):
                value = b"\n".join(values[name])
                if label in _LASTING_PART:
                    value = b"\n".join(map(_LASTING_PART[label], values[name])).strip()
                    if not value:
                        continue
                fields[label] = value
                if kind is not Kind.OTHER:
                    identity.append((label, value))
                if kind is Kind.CREDENTIAL and _is_personal(place, name, value, request):
                    guest = False
        if (lines := request.fields.get(b"cookie")) and _has_other_separators(b"; ".join(lines)):
            for label, value in self._hidden_cookies(lines):
                fields[label] = fields.get(label, b"") + b"\n" + value
        return Caller(sorted(identity), fields, guest)

    def telling_apart(self, request: Request) -> list[tuple[bytes, bytes]]:
        """What the default rule compares, as far as a retry is sure to repeat it. The rest can only get it refused."""
        fields = self.default_caller(request).fields
        # A client that connects again has a new session, and the same token.
        if _MCP_SESSION in fields and not self.default_caller(_without_session(request)).guest:
            del fields[_MCP_SESSION]
        return sorted(field for field in fields.items() if not _changes_by_itself(field[0]))

    def _hidden_cookies(self, lines: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """What some servers read as a further cookie inside a harmless one, as in `_ga=1, session=ann`."""
        for name, value in cookies(lines):
            if self.kind_of(FieldName("cookie", name)) is Kind.HARMLESS:
                for inner in _INNER_COOKIE.finditer(whole := name + b"=" + value):
                    if self.kind_of(FieldName("cookie", inner[1])) is not Kind.HARMLESS:
                        yield FieldName("hidden-cookie", inner[1]).label, whole[inner.end() :]
                        break

    def kind_of(self, field: FieldName) -> Kind:
        return _kind_of(field, self.harmless)

    def jwt_in(self, request: Request) -> bytes:
        values = self.token.values(request)
        if len(values) == 1:
            scheme, space, token = values[0].partition(b" ")
            if space and scheme.lower() == b"bearer":
                return token.strip()
            if self.token != AUTHORIZATION and values[0]:
                return values[0]
        where = "one Authorization header with a bearer token" if self.token == AUTHORIZATION else f"one {self.token}"
        advice = "If these are your users, name where their token is in `caller.jwt.from`, or use `caller.auth`"
        raise unverified(f"This route needs {where}", cause=f"they did not have {where}", advice=advice)


DEFAULT_RULE = CallerRule(kind="credentials", stable=False)


def unverified(reason: str, *, cause: str, advice: str) -> Problem:
    """`reason` is for the client, and the rest for the operator."""
    problem = Problem("caller_unverified", f"{reason}. This attempt was not run; sign in, and retry with the same key.")
    return problem.because(Diagnosis(problem.code, cause, advice))


def _kind_of(field: FieldName, harmless: frozenset[FieldName]) -> Kind:
    kind = kind_of_name(field.place, field.name)
    return Kind.HARMLESS if field in harmless and kind is not Kind.SELECTING else kind


@lru_cache(maxsize=128)  # a client program sends the same names each time, and most are harmless
def _compared(place: str, names: tuple[bytes, ...], harmless: frozenset[FieldName]) -> list[tuple[bytes, bytes, Kind]]:
    """Those that the default rule compares, each with its label and its kind."""
    kinds = ((name, LETTERS[place] + name, _kind_of(FieldName(place, name), harmless)) for name in names)
    return [(name, label, kind) for name, label, kind in kinds if kind not in (Kind.HARMLESS, Kind.SELECTING)]


@lru_cache(maxsize=128)
def _steering(place: str, names: tuple[bytes, ...], harmless: frozenset[FieldName]) -> list[bytes]:
    return [name for name in names if steers(place, name) and (place, name) not in harmless]


def _without_session(request: Request) -> Request:
    fields = {name: values for name, values in request.fields.items() if name != _MCP_SESSION[1:]}
    return replace(request, fields=fields)


@lru_cache(maxsize=1024)
def _changes_by_itself(label: bytes) -> bool:
    field = FieldName.of(label)
    return is_new_each_time(field.name) and kind_of_name(*field) is not Kind.CREDENTIAL


def _has_other_separators(line: bytes) -> bool:
    return b"," in line or b"\t" in line or line.count(b" ") != line.count(b"; ")


def _is_personal(place: str, name: bytes, credential: bytes, request: Request) -> bool:
    if place == "cookie":
        return len(credential) >= LONG_ENOUGH
    # A page's API key is in its script, and so is every visitor's.
    somebody = len(credential.rstrip()) > _LONGEST_NOBODY or not _NOBODY.fullmatch(credential)
    return somebody and not (name.endswith(b"key") and b"origin" in request.fields)


def _required(field: FieldName, request: Request) -> list[bytes]:
    values = field.values(request)
    if not any(values):
        raise unverified(
            f"This route identifies callers by the {field.place} {field.name.decode()}, which is missing or empty",
            cause=f"they had no {field}",
            advice="If these are your users, have them send it, or use `caller.auth`",
        )
    return list(map(workloads, values)) if field == ("header", CLIENT_CERTIFICATE) else values


# Headers of which only a part stays the same between attempts

# The closing quote is optional, so that no text is searched twice.
_ELEMENT, _PAIR = (re.compile(rb'(?:"(?:\\.|[^"\\])*"?|[^"%b])+' % separator) for separator in (b",", b";"))


def workloads(certificates: bytes) -> bytes:
    """Each pod of a mesh's workload has a certificate of its own, with the same SPIFFE name."""
    elements = []
    for element in _ELEMENT.findall(certificates):
        pairs = [pair.strip() for pair in _PAIR.findall(element)]
        if any(pair.lower().replace(b'"', b"").startswith(b"uri=spiffe://") for pair in pairs):
            pairs = [pair for pair in pairs if not pair.lower().startswith((b"hash=", b"cert=", b"chain="))]
        elements.append(b";".join(pairs))
    return b",".join(elements)


def _own_baggage(baggage: bytes) -> bytes:
    """Without the members that would be harmless as headers, such as a tracer's own."""
    members = ((name.strip(), value.strip()) for name, _, value in (one.partition(b"=") for one in baggage.split(b",")))
    return b",".join(
        b"%b=%b" % (name, value)
        for name, value in sorted(members, key=itemgetter(0))
        if value and kind_of_name("header", re.sub(rb"[._]", b"-", name.lower())) is not Kind.HARMLESS
    )


_LASTING_PART = {
    b"h" + CLIENT_CERTIFICATE: workloads,
    b"hbaggage": _own_baggage,
    b"hcorrelation-context": _own_baggage,
}
