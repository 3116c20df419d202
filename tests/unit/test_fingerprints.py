"""Equal values agree, and different values never do."""

import json
import random
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gateway.core.http.request import Head, Peer, parse_request
from gateway.core.identity import documents, forms
from gateway.core.identity.content import Content
from gateway.core.identity.fingerprint import IdentityRule, identify
from gateway.core.identity.keys import KeyRule, parse_source

RULE = IdentityRule(key=KeyRule(((parse_source("header:Key"),),)))

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    max_leaves=12,
)


def fingerprint(body, content_type="application/json", target=b"/"):
    headers = [(b"Host", b"a"), (b"Key", b"k"), (b"Content-Type", content_type.encode())]
    body = body.encode() if isinstance(body, str) else body
    request = parse_request(Head(method="POST", target=target, headers=headers), Peer(b"", b"http", False), "id")
    return identify(RULE, request, Content(request, body)).fingerprint


def respell(value, rng):
    """The same value, as another serialiser might write it."""
    space = rng.choice(["", " ", "\r\n\t"])
    if isinstance(value, dict):
        members = [f"{respell(name, rng)}{space}:{respell(inner, rng)}" for name, inner in value.items()]
        return "{" + space + ",".join(rng.sample(members, len(members))) + "}"
    if isinstance(value, list):
        return "[" + f",{space}".join(respell(inner, rng) for inner in value) + "]"
    if isinstance(value, str) and rng.random() < 0.3:
        units = value.encode("utf-16-be").hex()
        return '"' + "".join(f"\\u{units[at : at + 4]}" for at in range(0, len(units), 4)) + '"'
    return json.dumps(value, ensure_ascii=rng.random() < 0.5) + space


@given(values, st.integers())
@example({"a:b": [":", 1.5, 10**30]}, 0)
def test_equal_json_agrees(value, seed):
    rng = random.Random(seed)
    assert fingerprint(respell(value, rng)) == fingerprint(respell(value, rng)) == fingerprint(json.dumps(value))


@given(st.lists(values, min_size=2, max_size=12))
def test_different_json_never_agrees(some):
    texts = {json.dumps(value, sort_keys=True) for value in some}
    assert len({fingerprint(text) for text in texts}) == len(texts)


@given(values, st.integers())
def test_the_shortcut_agrees_with_the_long_way(value, seed):
    text = respell(value, random.Random(seed))
    tight = json.dumps(value, separators=",:", ensure_ascii=False)
    for body in (
        text,
        tight,
        f'{{"a":{tight},"a":1}}',
        f"[{tight},-0]",
        f'{{"a":{text},"a":1}}',
        f"[{text},-0 ,{10**40},1.50]",
        f"[{text},{10**40},-1.50E+3]",
        "-0",
    ):
        if quick := documents.quick_canonical(body.encode()):
            parsed, repeats = documents.parse(body.encode())
            assert (quick, repeats) == (documents.canonical(parsed, ()), False)
    assert documents.quick_canonical(b'{"b": 1.0, "a": "2026-01-01"}') == b'{"a":"2026-01-01","b":1.0}'


def test_lookalikes_differ():
    bodies = [
        "1", "1.0", "1.00", "1e0", "1E0", '"1"', "[1]", "true", "0", "-0", "-0.0", "0.1", "0.10000000000000001",
        "1e999", "2e999",
        "9007199254740992", "9007199254740993", "1" * 5000, "1" * 5001, "NaN", "null", "", " ", "[1,2]", "[2,1]",
        '{"a":1}', '{"a":2,"a":1}', '{"a":1,"a":1}', '{"a":3,"a":1}', '{"a":2,"\\u0061":1}', '{"a":2,"a":"\\u003a"}',
        '{"a":3,"a":"\\u003a"}', '{"a":":"}', '{"a":1,"b":null}', '"\\ud800"', '"\\ud801"',
        '"é"', '"e\u0301"', b'"\xff"', b'"\xfe"',
        "[" * 5000 + "]" * 5000, "[" * 5000 + " " + "]" * 5000, '{"a":1}x', '{"a":1}y',
    ]  # fmt: skip
    assert len({fingerprint(body) for body in bodies}) == len(bodies)


@pytest.mark.parametrize(("depth", "by_value"), [(128, True), (129, False)])
def test_the_depth_limit_is_fixed(depth, by_value):
    assert (fingerprint("[" * depth + "]" * depth) == fingerprint("[ " * depth + "]" * depth)) == by_value


@given(
    st.lists(
        st.lists(st.binary(max_size=6) | st.sampled_from([b"\r\n", b"--", b"\r\n--"]), max_size=3),
        min_size=2,
        max_size=8,
    )
)
def test_multipart_is_its_parts_whatever_the_boundary(forms):
    def encoded(parts, boundary):
        body = b"".join(b"--%b\r\n\r\n%b\r\n" % (boundary, part) for part in parts) + b"--%b--" % boundary
        return fingerprint(body, f'multipart/form-data; boundary="{boundary.decode()}"')

    assert all(encoded(parts, b"first-boundary") == encoded(parts, b"the other one") for parts in forms)
    assert len({encoded(parts, b"first-boundary") for parts in forms}) == len(set(map(tuple, forms)))


def test_no_part_runs_into_the_next():
    assert fingerprint("bc", "a", b"/x") != fingerprint("c", "ab", b"/x") != fingerprint("c", "b", b"/xa")


@given(st.integers(-3, 3), st.sampled_from(['"]]"', '"[{"', r'"\"["', r'"\\"', '""', "[]", '{"]":1}']), st.integers())
def test_the_shortcut_finds_the_same_bodies_too_deep(beyond, decoy, seed):
    rng, text = random.Random(seed), "1"
    for _ in range(documents.MAX_DEPTH + beyond):
        text = rng.choice([f"[{decoy},{text}]", f"[{text},{decoy}]", f'{{"[":{decoy},"}}":{text}}}'])
    quick = documents.quick_canonical(text.encode())
    try:
        assert quick == documents.canonical(documents.parse(text.encode())[0], ())
    except ValueError:
        assert quick is None and beyond >= 0


def test_the_shortcut_takes_escapes_and_many_brackets():
    body = json.dumps({"items": [{"name": 'a "café"\n', "tags": [[number]]} for number in range(2000)]}).encode()
    assert documents.quick_canonical(body) == documents.canonical(documents.parse(body)[0], ())


@given(st.lists(st.sampled_from([b"%", b"5", b"B", b"D", b"b", b"%5B", b"%5D", b"%25", b"+", b"%2B", b"a"])))
def test_a_forms_value_is_decoded_as_the_standard_library_does(pieces):
    text = b"".join(pieces)
    assert forms.urlencoded_values(b"x=1&a=" + text, b"a") == [unquote_to_bytes(text.replace(b"+", b" "))]
