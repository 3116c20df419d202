"""A Problem as its reader wants it: an RFC 9457 document, plain JSON, a page, or the route's own format."""

import html
import re

import msgspec

from gateway.core.http import cors
from gateway.core.http.headers import Headers, values_of, without
from gateway.core.http.request import Head
from gateway.core.problems import KINDS, Problem
from gateway.core.rules import Rules
from gateway.core.templates import Template, Values

_PROBLEM, _JSON, _HTML = b"application/problem+json", b"application/json", b"text/html"
_AS_IT_IS = Template()
_QUALITY = re.compile(rb";\s*q=([01]?\.[0-9]+|[01])")
_DEFAULT_KEY_HEADERS = (b"idempotency-key", b"x-idempotency-key")
_EXPOSED = b"Retry-After, X-Request-Id, X-Should-Retry, Stripe-Should-Retry, Proxy-Status"

# SDKs in Stripe's style choose their exception class by `error.type`.
_IDEMPOTENCY_ERRORS = {"key_reused", "caller_changed", "request_in_progress", "response_not_stored"}

# The gateway can't tell what the API made of the earlier form: many reject one with a 200.
_NOT_AGAIN = (
    "This form can't be sent again",
    "Nothing was done this time. An earlier try may have been accepted, or rejected: check that first. "
    "To send the form anew, open it afresh.",
)
_STILL_WORKING = "This is taking a while", "It is still being worked on. Reload this page in a moment: that is safe."
_START_AGAIN = "This could not be sent", "Nothing has happened. Go back, reload the page and try again."
_PAGES = {
    "key_reused": _NOT_AGAIN,
    "caller_changed": _NOT_AGAIN,
    "response_not_stored": _NOT_AGAIN,
    "request_in_progress": _STILL_WORKING,
    "upstream_timeout": _STILL_WORKING,
    "outcome_pending": _STILL_WORKING,
    "path_reserved": ("There is no such page", "Nothing has happened."),
    "caller_unverified": ("Please sign in", "Nothing has happened. Sign in, and then try again."),
    "request_too_large": ("This is too large to send", "Nothing has happened. Go back and send less."),
    "key_missing": _START_AGAIN,
    "key_invalid": _START_AGAIN,
    "bad_request": _START_AGAIN,
    "headers_too_large": _START_AGAIN,
}
_TRY_LATER = "This is not working just now", "Reload this page in a moment: that is safe."
_UNSURE = (
    "We can't tell whether this went through",
    "Don't send it again until you have checked, or have asked support.",
)
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<meta name="color-scheme" content="light dark">
<style>body {{font: 1.1rem/1.5 system-ui; max-width: 34rem; margin: 15vh auto; padding: 0 1rem}}</style>
<h1>{title}</h1>
<p>{advice}</p>
<p><small>For support: {code}, {request_id}</small></p>
</html>
"""


def render(
    problem: Problem, head: Head, *, request_id: str, rules: Rules | None, in_protocol: bytes | None = None
) -> tuple[int, Headers, bytes]:
    """`in_protocol` is the answer as a call's own protocol has it."""
    kind, template = KINDS[problem.code], rules.errors.get(problem.code, _AS_IT_IS) if rules else _AS_IT_IS
    # SNS, for one, drops an event that gets a 4xx.
    status = template.status or (
        503 if rules and rules.webhook and problem.retry and kind.status < 500 else kind.status
    )
    code = template.code or problem.code
    values = Values(
        head.headers,
        code=code,
        status=str(status),
        title=kind.title,
        detail=problem.detail,
        request_id=request_id,
        original_status=str(problem.original_status or ""),
    )
    media_type = _media_type(b",".join(values_of(head.headers, b"accept")).lower())
    own = [(name.encode(), value) for name, text in template.headers if (value := values.in_header(text))]
    if in_protocol:
        status, media_type, body = 200, _JSON, in_protocol
    elif media_type == _HTML and problem.to_sign_in:
        status, own, body = 303, problem.to_sign_in, b""
    elif media_type == _HTML and template.page is not None:
        own, body = without(own, {b"content-type"}), values.in_page(template.page).encode()
    elif template.json is not None:
        media_type, body = _JSON, msgspec.json.encode(values.in_json(template.json)) + b"\n"
    elif media_type == _HTML:
        own, body = without(own, {b"content-type"}), _page(problem, request_id)
    else:
        body = _document(problem, status, code=code, request_id=request_id)
    retry = b"true" if problem.retry else b"false"
    headers = [
        (b"Content-Type", b"text/html; charset=utf-8" if media_type == _HTML else media_type),
        (b"Content-Length", b"%d" % len(body)),
        (b"Cache-Control", b"no-store"),
        (b"Proxy-Status", f'oncegate; error={kind.proxy_error}; details="{problem.code}"'.encode()),
        (b"Stripe-Should-Retry", retry),
        (b"X-Should-Retry", retry),
        (b"X-Request-Id", request_id.encode("latin-1")),
    ]
    if problem.retry:
        headers.append((b"Retry-After", b"1"))
    if status == 401:  # HTTP asks for one, and OAuth clients refresh their token on it
        headers.append((b"WWW-Authenticate", b'Bearer error="invalid_token"'))
    key_headers = rules.identity.key.headers if rules else _DEFAULT_KEY_HEADERS
    if allowed := cors.consent(head.method, head.headers, key_headers):
        exposed = b", ".join([_EXPOSED, *(name.encode() for name, _ in template.headers)])
        headers += [*allowed, (b"Access-Control-Expose-Headers", exposed)]
    return status, without(headers, {name.lower() for name, _ in own}) + own, body


def _media_type(accept: bytes) -> bytes:
    ranges = {}
    for entry in accept.split(b","):
        quality = _QUALITY.search(entry)
        ranges[entry.partition(b";")[0].strip()] = float(quality[1]) if quality else 1.0

    def wanted(media_type: bytes) -> float:
        return next(
            (ranges[name] for name in (media_type, media_type.partition(b"/")[0] + b"/*", b"*/*") if name in ranges), 0
        )

    # Java's HttpURLConnection asks for HTML and GIFs unless it is told otherwise, and is no person.
    if wanted(_HTML) > max(wanted(_PROBLEM), wanted(_JSON)) and b"image/gif" not in ranges:
        return _HTML
    return _JSON if wanted(_JSON) and not wanted(_PROBLEM) else _PROBLEM


def _document(problem: Problem, status: int, *, code: str, request_id: str) -> bytes:
    detail = problem.detail
    family = (
        "idempotency_error"
        if problem.code in _IDEMPOTENCY_ERRORS
        else "api_error"
        if status >= 500
        else "invalid_request_error"
    )
    document = {
        "type": f"urn:oncegate:problem:{problem.code}",
        "title": KINDS[problem.code].title,
        "status": status,
        "detail": detail,
        "message": detail,  # which is all that many SDKs show
        "code": code,
        "request_id": request_id,
        # Without this object, Stripe's Node SDK returns an error body as a success.
        "error": {"type": family, "code": code, "message": detail},
    }
    if problem.original_status is not None:
        document["original_status"] = problem.original_status
    return msgspec.json.encode(document) + b"\n"


def _page(problem: Problem, request_id: str) -> bytes:
    title, advice = _PAGES.get(problem.code, _TRY_LATER if problem.retry else _UNSURE)
    if problem.code == "upstream_timeout" and not problem.retry:  # no key protects it
        title, advice = _UNSURE
    return _PAGE.format(title=title, advice=advice, code=problem.code, request_id=html.escape(request_id)).encode()
