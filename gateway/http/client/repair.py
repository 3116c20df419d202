"""Rewrites a sloppy response head so that the strict parser takes it. An upstream that has acted should be heard."""

import re

from gateway.core.headers import TOKEN, Headers, serialize, tokens, values_of, without

_END = re.compile(rb"\n\r?\n")
_STATUS_LINE = re.compile(rb"HTTP/[0-9]\.[0-9] +([0-9]{3})(?![0-9])")
_FOLD = re.compile(rb"\r?\n[ \t]+")
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


def split_final_head(received: bytes) -> tuple[int, bytes, bytes] | None:
    """The status and head that follow any interim responses, and what follows them. None until that head is whole."""
    while True:
        received = received.lstrip(b"\r\n")
        if not b"HTTP/".startswith(received[:5]):
            raise ValueError("it is not HTTP")
        if not (end := _END.search(received)):
            return None
        head, received = received[: end.start()], received[end.end() :]
        if not (line := _STATUS_LINE.match(head)):
            raise ValueError("it has no status line")
        if (status := int(line[1])) >= 200 or status == 101:
            return status, head, received


def repaired(received: bytes) -> bytes | None:
    """All that has been received from the final head on, or None until that head is whole.

    Raises ValueError if it is not HTTP, or if it could be read as two different messages.
    """
    if not (split := split_final_head(received)):
        return None
    status, head, rest = split
    return serialize(b"HTTP/1.1 %d " % status, _one_framing(_headers(head))) + rest


def _headers(head: bytes) -> Headers:
    headers = []
    for line in _FOLD.sub(b" ", head).split(b"\n")[1:]:
        name, _, value = line.partition(b":")
        if TOKEN.fullmatch(name.strip().decode("latin-1")):  # clients would refuse any other name
            headers.append((name.strip(), _CONTROL.sub(b" ", value).strip()))
    return headers


def _one_framing(headers: Headers) -> Headers:
    codings = tokens(values_of(headers, b"transfer-encoding")) - {b"identity"}
    lengths = tokens(values_of(headers, b"content-length"))
    rest = without(headers, {b"transfer-encoding", b"content-length"})
    if codings - {b"chunked"}:
        raise ValueError("a transfer coding other than chunked")
    if codings:
        return [*rest, (b"Transfer-Encoding", b"chunked")]
    if not all(length.isdigit() for length in lengths) or len({int(length) for length in lengths}) > 1:
        raise ValueError("a Content-Length that is not one number")
    return rest + [(b"Content-Length", b"%d" % int(length)) for length in list(lengths)[:1]]
