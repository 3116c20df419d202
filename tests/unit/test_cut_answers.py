import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.cut_answers import stops_midway

JSON = [(b"Content-Type", b"application/problem+json; charset=utf-8")]
ZIPPED = [(b"Content-Encoding", b"gzip")]
values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text('a{]"\\é'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('a}["'), inner),
    max_leaves=8,
)


@given(st.lists(values) | st.dictionaries(st.text(max_size=2), values), st.booleans())
def test_a_document_is_whole_and_each_of_its_beginnings_is_cut(value, escaped):
    whole = json.dumps(value, ensure_ascii=escaped).encode()
    assert not stops_midway(JSON, whole) and not stops_midway(JSON + ZIPPED, gzip.compress(whole))
    for size in range(1, len(whole)):
        assert stops_midway(JSON, whole[:size]), whole[:size]
    assert stops_midway(JSON + ZIPPED, gzip.compress(whole[:-1]))


@pytest.mark.parametrize(
    "body",
    [
        b"", b"\n", b"no", b"OK", b"12", b'{"a": NaN}', b'{"a": 1,}', b"{'a': '{'}", b'{"size": "5" [pipe"}',
        b'\xef\xbb\xbf{"a": 1}', b'{"a": 1}\n{"a": 2}\n', b'{"a": "one\ntwo {"}', b"<b>Notice</b>: {", b")]}',\n[1]",
        b"[" * 5000 + b"]" * 5000, b'{"a": 1}\nOK',
    ],
)  # fmt: skip
def test_json_that_is_merely_sloppy_is_whole(body):
    assert not stops_midway(JSON, body)


@pytest.mark.parametrize(
    "body",
    [
        b'{"a": NaN, "b": [1',
        b'[{"a": NaN}',
        b'\xef\xbb\xbf{"a"',
        b'{"a": 1}\n{"a":',
        b'{"a": [1, <br />\n<b>Fatal error</b>: {main}',
    ],
)
def test_sloppy_json_can_be_cut_too(body):
    assert stops_midway(JSON, body)


def test_gzip_is_judged_whatever_it_holds_and_other_bodies_are_not():
    page = gzip.compress(bytes(70 * 2**20))
    assert [stops_midway(ZIPPED, body) for body in (page, page[:-1], page[:20], b"", b"plain text")] == [
        False,
        True,
        True,
        False,
        False,
    ]
    assert not stops_midway([(b"Content-Type", b"text/plain")], b'{"a"')
    assert not stops_midway([*JSON, (b"Content-Encoding", b"br")], b'{"a"')
