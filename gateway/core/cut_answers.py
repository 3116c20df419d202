"""Whether a response that has no length stops in the middle.

Its end is then only the end of a connection, here or at a proxy behind us, and a crash looks just the same.
"""

import re
import zlib

import msgspec

from gateway.core.http.headers import Headers, tokens, values_of

_GZIP = ({b"gzip"}, {b"x-gzip"})
_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*+([{["])')
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STEP = 1024 * 1024
# JSON that unzips to more is judged only by its gzip.
_MAX_UNZIPPED = 64 * _STEP
_skim = msgspec.json.Decoder(msgspec.Raw).decode


def is_quick_to_judge(headers: Headers, body: bytes) -> bool:
    """Of a small body, which may still unzip to a large one."""
    return len(body) < 8 * 1024 or not values_of(headers, b"content-encoding")


def stops_midway(headers: Headers, body: bytes | memoryview) -> bool:
    codings = tokens(values_of(headers, b"content-encoding")) - {b"identity"}
    if body and codings in _GZIP:
        try:
            body, whole = _unzipped(body)
        except zlib.error:
            return False  # it was never gzip, so it can't be told
        if not whole:
            return True
    elif codings:
        return False
    says_json = any(b"json" in kind.partition(b";")[0].lower() for kind in values_of(headers, b"content-type"))
    return says_json and _json_stops_midway(body)


def _unzipped(body: bytes | memoryview) -> tuple[bytes, bool]:
    """What it holds, unless that is too much, and whether its stream has an end."""
    stream, pieces, size = zlib.decompressobj(zlib.MAX_WBITS | 16), [], 0
    while not stream.eof and (piece := stream.decompress(body, _STEP)):
        body, size = stream.unconsumed_tail, size + len(piece)
        pieces += [piece] * (size <= _MAX_UNZIPPED)
    return b"".join(pieces) if size <= _MAX_UNZIPPED and not stream.unused_data else b"", stream.eof


def _json_stops_midway(body: bytes | memoryview) -> bool:
    if not (start := _START.match(body)):
        return False
    try:
        _skim(memoryview(body)[start.start(1) :])
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error):
            return True
        # It is sloppy, as with NaN, or has lines of JSON, or an error page follows. Then only its brackets tell.
        body = bytes(body)
        bare = _STRING.sub(b"", body)
        left_open = bare.count(b"{") + bare.count(b"[") > bare.count(b"}") + bare.count(b"]")
        return left_open and not (body.rstrip().endswith((b"}", b"]")) and _has_a_stray_quote(body))
    return False


def _has_a_stray_quote(body: bytes) -> bool:
    """With one, nobody can tell which brackets are inside strings."""
    return (body.count(b'"') - body.count(b'\\"')) % 2 == 1 or b'"' not in body
