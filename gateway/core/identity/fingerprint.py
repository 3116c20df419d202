"""Which requests are the same: from a request to its key, its endpoint and its fingerprint."""

import contextlib
import sys
import uuid
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import sha256

from mypy_extensions import mypyc_attr

from gateway.core.cached import cached
from gateway.core.callers.matching import CallerMatch
from gateway.core.callers.rule import CallerRule, FieldName
from gateway.core.calls import Call, Protocol
from gateway.core.digest import digest
from gateway.core.http.request import Request, site, split_path, without_parameters
from gateway.core.http.selectors import media_parameters, selectors
from gateway.core.identity import documents, forms
from gateway.core.identity.content import Content, Ignored, is_zipped, unzip
from gateway.core.identity.documents import TooComplex
from gateway.core.identity.events import data_digest
from gateway.core.identity.keys import MAX_LENGTH, SHORTENED_TO, KeyRule, Source, first_value, is_random
from gateway.core.identity.labels import Labels, filled
from gateway.core.problems import Problem
from gateway.core.records import ENDPOINT_SIZE


@mypyc_attr(native_class=False)
@dataclass(frozen=True, kw_only=True)
class IdentityRule:
    """A route's settings for `key`, `key_scope` and `fingerprint`, and the values that it notes of a request."""

    key: KeyRule
    per_endpoint: bool = False  # a caller may use a key once on each endpoint: order 7 may be both paid and shipped
    # A webhook's sender gives an event one id, whichever of a receiver's URLs and subscriptions it goes to.
    per_url: bool = False
    subscription: tuple[Source, ...] = ()
    per_event_data: bool = False  # a CloudEvent with other data is another event, and its envelope is not compared
    compares_content: bool = True  # False under `fingerprint: none`
    ignore: Ignored = Ignored()  # noqa: RUF009
    include: tuple[FieldName, ...] = ()
    protocol: Protocol | None = None
    # Where no `caller` is stated, the default rule. What it compares is then part of a key that is made from content.
    default_caller: CallerRule | None = None
    retry_count: bytes = b""  # a header in which 0 says that a request is no retry
    max_unzipped: int = 0
    labels: Labels | None = None
    lookup: str | None = None  # a URL with placeholders
    looks_up_changes: bool = False  # that a thing exists shows only that a POST has acted, unless `match` says more

    @cached
    def ignored_in_keys(self) -> Ignored:
        """A key that is made from content takes numbers as they are written."""
        return replace(self.ignore, spelling=False, frozen_limit=True)

    @cached
    def leeway(self) -> tuple[bytes, ...]:
        """Digests of what the fingerprint leaves out. With `fingerprint: none`, of the sources of the key."""
        ignore = self.ignore
        left_out: list[object] = [ascii(pointer) for pointer in ignore.json]
        left_out += [("query", name) for name in ignore.query] + [("form", name) for name in ignore.form]
        sources = [(source.kind, b"" if source.kind == "path" else source.field) for source in self.key.sources]
        return tuple(
            sorted(
                {
                    digest(one)[:4]
                    for one in (left_out if self.compares_content and not self.per_event_data else sources)
                }
            )
        )


@dataclass(slots=True)
class Identity:
    key: str  # as operators see it
    parts: list[str]
    fingerprint: bytes
    # What makes a key with the same text another key, such as a webhook's subscription: digests of values, by digests
    # of how each was read. Only values that were read in the same way are ever compared. So no change of config can
    # make a request differ from itself.
    qualifiers: dict[bytes, bytes] = field(default_factory=dict)
    from_content: bool = False
    first_try: bool = False  # its key is made from its content, and it says that it is no retry
    generated: bool = False
    call: Call | None = None
    labels: dict[str, str] = field(default_factory=dict)
    lookup: str | None = None  # the URL, if the request has all its values
    lookup_values: list[str | None] = field(default_factory=list)
    as_sent: bytes = b""  # a digest of its target and its body, where the rule has any `leeway`
    alias: "Identity | None" = None  # under another text that its key may have been filed under

    @property
    def random(self) -> bool:
        return not self.from_content and is_random(self.key)


@dataclass(slots=True)
class Comparison:
    """How a request compares with a record of its key."""

    same_id: bool  # it is this caller's own record
    same_endpoint: bool
    same_address: bool  # its route named the address that this request has come to
    same_qualifiers: bool
    same_request: bool
    caller: CallerMatch


def identify(
    rule: IdentityRule,
    request: Request,
    content: Content,
    *,
    key_parts: list[str] | None = None,
    call: Call | None = None,
) -> Identity | None:
    """None if the request has no key. `key_parts` is given where the head alone has them."""
    parts = key_parts or rule.key.find(request, content)
    if parts is None:
        return _generated(rule, request, content) if rule.key.generates else None
    if call:
        return _of_a_call(parts, rule, request, content, call)
    identity, key, body = _with_key(parts, rule, request, content), rule.key, content.body
    if len(identity.key) > SHORTENED_TO:  # a preset shortens it, and any other rule takes it in full
        key = replace(key, lenient=not key.lenient, max_length=sys.maxsize if key.lenient else MAX_LENGTH)
    elif "path" in key.kinds:  # up to format 3, it kept its segment's ;parameters
        key = replace(key, keeps_parameters=True) if any(b";" in segment for segment in request.segments) else key
    if key is not rule.key:
        with contextlib.suppress(Problem):
            if (other_parts := key.find(request, Content(request, body))) and other_parts != parts:
                identity.alias = _with_key(other_parts, rule, request, Content(request, body))
    return identity


def _with_key(parts: list[str], rule: IdentityRule, request: Request, content: Content) -> Identity:
    identity = Identity(":".join(parts), parts, b"", from_content="" in parts)
    if rule.labels:  # before the comparison drops ignored members
        _read_labels(identity, rule, request, content)
    subscription = first_value(rule.subscription, request, content) if rule.subscription else None  # likewise
    if identity.from_content:
        _put_content_in_key(identity, _content_key(rule, request, content), rule, request)
    endpoint = _endpoint_digest(request.method, request.host, request.path)
    identity.fingerprint = endpoint + _request_digest(rule, request, content)
    if rule.leeway:
        identity.as_sent = digest(request.target, sha256(content.body).digest())[:8]
    if rule.per_url or rule.key.joins_parts:
        identity.qualifiers = _qualifiers(rule, request, content, identity.parts, subscription)
    return identity


def _of_a_call(parts: list[str], rule: IdentityRule, request: Request, content: Content, call: Call) -> Identity:
    """Its protocol says what is compared of its body."""
    assert rule.protocol
    identity = Identity(":".join(parts), parts, b"", from_content="" in parts, call=call)
    if rule.labels:
        _read_labels(identity, rule, request, content)
    documents.remove(message := content.json()[0], rule.ignore.json)
    compared = rule.protocol.compared(message)
    try:
        whole = in_key = documents.canonical(compared.in_fingerprint, (), by_value=rule.ignore.spelling)
        if identity.from_content and (compared.in_key is not compared.in_fingerprint or rule.ignore.spelling):
            in_key = documents.canonical(compared.in_key, ())
    except ValueError:
        raise Problem("bad_request", "The call repeats a member, or is not valid Unicode. Nothing was run.") from None
    query = query_digest(request, rule.ignore) if request.query else b""
    endpoint = _endpoint_digest(request.method, request.host, request.path)
    if identity.from_content:
        _put_content_in_key(identity, digest(endpoint, request.path, query, in_key).hex(), rule, request)
    elif rule.key.needs_body or rule.key.joins_parts:  # order 7 may be given to two tools
        identity.qualifiers = {b"call": digest(call.tool if "json" in rule.key.kinds else "", parts)[:8]}
    included = [(field, field.values(request)) for field in rule.include]
    repeated = (included, query, whole) if rule.compares_content else ()
    identity.fingerprint = endpoint + digest("call", selectors(request), request.path, repeated)[ENDPOINT_SIZE:]
    if call.tool:
        identity.labels = {"tool": call.tool, **identity.labels}
    return identity


def _read_labels(identity: Identity, rule: IdentityRule, request: Request, content: Content) -> None:
    assert rule.labels
    identity.labels, values = rule.labels.read(request, content, None if identity.from_content else identity.key)
    identity.lookup_values = values
    if rule.lookup and (request.method == "POST" or rule.looks_up_changes):
        identity.lookup = filled(rule.lookup, values)


def _put_content_in_key(identity: Identity, text: str, rule: IdentityRule, request: Request) -> None:
    if rule.default_caller:
        text = digest(text, rule.default_caller.telling_apart(request)).hex()
    identity.parts = [part or text for part in identity.parts]
    identity.key = ":".join(identity.parts)
    if rule.retry_count:
        identity.first_try = [value.strip() for value in request.fields.get(rule.retry_count, ())] == [b"0"]


def _generated(rule: IdentityRule, request: Request, content: Content) -> Identity:
    """No other request has its key, so there is nothing to compare."""
    key = str(uuid.uuid4())
    labels = rule.labels.read(request, content, key)[0] if rule.labels else {}
    return Identity(key, [key], digest(key), generated=True, labels=labels)


@lru_cache(maxsize=256)
def _endpoint_digest(method: str, host: bytes, path: bytes) -> bytes:
    """No setting has a part in it. Some servers ignore a path's letter case and its ;parameters, so this does too."""
    return digest(method, site(host), b"/".join(without_parameters(split_path(path))).lower())[:ENDPOINT_SIZE]


def _request_digest(rule: IdentityRule, request: Request, content: Content) -> bytes:
    """Of all that a duplicate must repeat."""
    included = [(field, field.values(request)) for field in rule.include] if rule.include else []
    if not rule.compares_content or rule.per_event_data:
        return digest(selectors(request), request.segments, *included)[ENDPOINT_SIZE:]
    parameters = media_parameters(content.content_type) if content.has_parameters else []
    return digest(selectors(request), included, comparable(rule, request, content), parameters)[ENDPOINT_SIZE:]


def _qualifiers(
    rule: IdentityRule, request: Request, content: Content, parts: list[str], subscription: str | None
) -> dict[bytes, bytes]:
    found: list[tuple[object, object]] = []
    if rule.key.joins_parts:  # "1:2" and "3" are not "1" and "2:3"
        pattern = rule.key.pattern if "path" in rule.key.kinds else None
        found.append((("parts", str(rule.key), pattern), parts))
    if rule.per_url:
        # The headers that name the original URL are dropped unless the peer is trusted.
        how = "url", sorted(rule.ignore.query), request.peer.trusted
        found.append((how, (query_digest(request, rule.ignore), selectors(request))))
    if rule.subscription:
        found.append((("subscription", rule.subscription), subscription))
    if rule.per_event_data:
        plain = unzipped(rule, request, content)
        found.append((("data", ascii(sorted(rule.ignore.json))), data_digest(request, plain, rule.ignore)))
    return {digest(how)[:4]: digest(value)[:8] for how, value in found}


# Keys are made of what follows, and older formats' fingerprints too. It must never change.


def comparable(rule: IdentityRule, request: Request, content: Content) -> object:
    """Equal for requests that differ only in how they are written."""
    if b"content-encoding" in request.fields:
        content = unzipped(rule, request, content)
    query = query_digest(request, rule.ignore) if request.query or rule.ignore.query else b""
    return request.method, site(request.host), request.path, query, content.media_type, content.compared(rule.ignore)


def unzipped(rule: IdentityRule, request: Request, content: Content) -> Content:
    plain = unzip(content.body, rule.max_unzipped) if is_zipped(request) else None
    return content if plain is None else Content(request, plain)


def query_digest(request: Request, ignore: Ignored) -> bytes:
    with contextlib.suppress(TooComplex):
        return forms.urlencoded_digest(request.query, ignore.query)
    return request.query


def as_written(request: Request, content: Content, ignore: Ignored) -> object:
    """Like `comparable`, but the order of a query's or a form's fields counts."""
    body: tuple[str, bytes]
    if found := content.canonical_json(ignore):
        body = "json", sha256(found).digest()
    elif content.media_type.startswith(b"multipart/"):
        whole = sha256()
        with memoryview(content.body) as view:
            for start, end in forms.multipart_spans(content.body, content.content_type):
                whole.update(sha256(view[start:end]).digest())
        body = "multipart", whole.digest()
    else:
        body = "bytes", sha256(content.body).digest()
    return request.method, site(request.host), request.target, content.media_type, body


def _content_key(rule: IdentityRule, request: Request, content: Content) -> str:
    ignore = rule.ignored_in_keys
    if ignore.query or ignore.form or forms.has_too_many_parts(content.body, content.content_type):
        return digest(comparable(replace(rule, ignore=ignore), request, content)).hex()
    return digest(as_written(request, content, ignore)).hex()
