"""The headers that pick an operation as the method, host and path do. They count under every `caller` rule."""

import re

from gateway.core.http.request import Request, host_name, site
from gateway.core.problems import Problem

METHOD_OVERRIDES = (b"x-http-method-override", b"x-http-method", b"x-method-override")
ORIGINAL_PATHS = (
    b"x-original-url", b"x-original-uri", b"x-forwarded-uri", b"x-forwarded-path", b"x-rewrite-url", b"x-replaced-path",
    b"x-envoy-original-path", b"x-waws-unencoded-url",
)  # fmt: skip
# With these, Laravel's client and Unpoly send a form only to have it validated.
ONLY_VALIDATING = frozenset({b"precognition", b"x-up-validate"})
_PREFIX = b"x-forwarded-prefix"
_HOSTS = (b"x-forwarded-host", b"x-original-host")
SELECTING_HEADERS = frozenset({*METHOD_OVERRIDES, *ORIGINAL_PATHS, *ONLY_VALIDATING, _PREFIX, *_HOSTS, b"forwarded"})

# The closing quote is optional, so that no text is searched twice.
_PARAMETER = re.compile(rb'(?:^|[;,])\s*([^=;,\s"]+)\s*=\s*("(?:\\.|[^"\\])*"?|[^;,\s]*)')
_FORMAT_ONLY = (b"charset", b"boundary")


def selectors(request: Request) -> object:
    """None unless they say more than the request line and Host do, so that a retry may come by another proxy."""
    fields = request.fields
    if SELECTING_HEADERS.isdisjoint(fields):
        return None
    methods = [
        (name, value.strip().upper())
        for name in (*METHOD_OVERRIDES, *sorted(ONLY_VALIDATING))
        for value in fields.get(name, ())
    ]
    paths = [
        (name, path)
        for name in (*ORIGINAL_PATHS, _PREFIX)
        for value in fields.get(name, ())
        if (path := value.partition(b"?")[0].strip()) != request.path or name == _PREFIX
    ]
    named = [host for name in _HOSTS for value in fields.get(name, ()) for host in value.split(b",")]
    for value in fields.get(b"forwarded", ()):
        named += [host.strip(b'"') for name, host in _PARAMETER.findall(value) if name.lower() == b"host"]
    hosts = list(dict.fromkeys(map(_site, named)))
    if hosts == [site(request.host)]:
        hosts = []
    return (methods, paths, hosts) if methods or paths or hosts else None


def media_parameters(content_type: bytes) -> list[tuple[bytes, bytes]]:
    """Such as SOAP's `action`, or an API's `version`."""
    found = ((name.lower(), value.strip(b'"')) for name, value in _PARAMETER.findall(content_type))
    return sorted(parameter for parameter in found if parameter[0] not in _FORMAT_ONLY)


def _site(host: bytes) -> bytes:
    try:
        return site(host_name(host))
    except Problem:
        return host
