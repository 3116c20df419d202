"""The headers of a GET that the gateway sends in a client's name."""

from gateway.core.callers.names import Kind
from gateway.core.callers.rule import CallerRule
from gateway.core.headers import Headers
from gateway.core.request import Request

# These would make it another request than ours.
_NEVER = {
    b"x-http-method-override", b"x-http-method", b"x-method-override", b"x-rewrite-url", b"x-forwarded-host",
    b"x-forwarded-method", b"x-forwarded-uri",
}  # fmt: skip


def own_headers(request: Request, rule: CallerRule) -> Headers:
    """All that may say who the client is, and no more, so that its attempts all ask the same."""
    fields = [field for field in rule.sort_fields(request) if field.kind is not Kind.HARMLESS]
    headers: Headers = []
    jar = []
    for field in fields:
        for value in field.value.split(b"\n"):
            if field.place == "cookie":
                jar.append(b"%b=%b" % (field.name, value) if field.name else value)
            elif field.name not in _NEVER:
                headers.append((field.name, value))
    if jar:
        headers.append((b"cookie", b"; ".join(jar)))
    given = request.fields
    headers.append((b"x-forwarded-proto", given.get(b"x-forwarded-proto", [request.peer.scheme])[0]))
    if hosts := given.get(b"x-forwarded-host") or given.get(b"host"):
        headers.append((b"x-forwarded-host", hosts[0]))
    return headers
