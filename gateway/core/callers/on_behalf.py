"""The headers of a GET that the gateway sends in a client's name."""

from gateway.core.callers.rule import CLIENT_CERTIFICATE, CallerRule, FieldName
from gateway.core.http.headers import Headers
from gateway.core.http.request import Request

# These would make it another request than ours, or ask for another answer.
_NEVER = (b"prefer", b"range", b"if-range", b"content-language", b"x-forwarded-method", b"turbo-frame")
# These may pick the tenant.
_AS_SENT = (CLIENT_CERTIFICATE, b"x-forwarded-prefix", b"x-original-host")


def own_headers(request: Request, rule: CallerRule) -> Headers:
    """All that may say who the client is, and no more, so that its attempts all ask the same."""
    given = request.fields
    headers = [(name, value) for name in _AS_SENT for value in given.get(name, ())]
    jar = []
    for label, values in rule.default_caller(request).fields.items():
        place, name = FieldName.of(label)
        for value in values.split(b"\n"):
            if place != "header":
                jar.append(b"%b=%b" % (name, value) if name else value)
            elif name not in _NEVER and name not in _AS_SENT and not name.startswith(b"hx-"):
                headers.append((name, value))
    if jar:
        headers.append((b"cookie", b"; ".join(jar)))
    headers.append((b"x-forwarded-proto", given.get(b"x-forwarded-proto", [request.peer.scheme])[0]))
    if hosts := given.get(b"x-forwarded-host") or given.get(b"host"):
        headers.append((b"x-forwarded-host", hosts[0]))
    return headers
