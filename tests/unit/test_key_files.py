# ruff: noqa: E501
"""Whatever a person would give to `--from`."""

import json

import pytest

from gateway.admin.key_files import entries_in
from gateway.admin.views import Declined

LISTED = {"key": "a", "id": "1", "revision": "r", "state": "unknown", "status": 503, "original_status": 503}


@pytest.mark.parametrize(
    "text",
    [
        "a\nb\n", "\ufeffa\r\n\r\n b \r\n", '["a", "b"]', '{"key": "a"}\n{"key": "b"}', '{\n"key": "a"\n}\n{\n"key": "b"\n}',
        json.dumps([LISTED, {**LISTED, "key": "b", "response": {}}], indent=2),
        json.dumps({"records": [LISTED, {"key": "b"}], "more": False}), '[{"key": "a"}]\n[{"key": "b"}]',
    ],
)  # fmt: skip
def test_keys_to_release(text):
    assert [entry.key for entry in entries_in(text.encode(), "release")] == ["a", "b"]


@pytest.mark.parametrize(
    ("members", "body"),
    [
        ('"status": 201, "body": {"amount": 12.50, "id": 90071992547409931}', b'{"amount": 12.50, "id": 90071992547409931}'),
        ('"status": "201", "body": "é", "headers": {"Location": "/1"}', "é".encode()),
        ('"status": 201, "body_base64": "/w==", "headers": [["Location", "/1"]]', b"\xff"),
        ('"state": "unknown", "original_status": 503, "status": 201, "body": [1]', b"[1]"),
    ],
)  # fmt: skip
def test_responses(members, body):
    (entry,) = entries_in(f'{{"key": 1001, {members}}}'.encode(), "resolve")
    assert (entry.key, entry.response.status, entry.response.body) == ("1001", 201, body)


@pytest.mark.parametrize(
    ("action", "data", "words"),
    [
        ("resolve", '\n{"key": "a", "status": 201, "Body": "x"}', """Line 2: there is no field "Body"; did you mean 'body'"""),
        ("resolve", '[\n{"key": "a", "status": 201},\n{"key": "b", "status": 201, "response": "x"}]', 'Line 3: there is no field "response"'),
        ("resolve", json.dumps([LISTED]), "as `keys list` gave it"),
        ("resolve", json.dumps({**LISTED, "body": "x"}), "as `keys list` gave it"),
        ("resolve", json.dumps({**LISTED, "status": 201}), "as `keys list` gave it"),
        ("resolve", '{"key": "a", "body": "x"}', 'no "status"'),
        ("resolve", '{"key": "a", "status": "ok"}', '"status" must be a number'),
        ("resolve", '{"key": "a", "status": 200, "body": 5}', '"body" must be text'),
        ("resolve", '{"key": "a", "status": 200, "headers": "A: b"}', '"headers" must be a list'),
        ("resolve", '{"key": "a", "status": 201, "body": "x", "body": "y"}', 'it has "body" twice'),
        ("resolve", '{"key": "a", "status": 201, "headers": {"Link": "x", "Link": "y"}}', '"headers" has "Link" twice'),
        ("release", '{"key": "a", "key": "b"}', 'it has "key" twice'),
        ("resolve", "a\nb", "is not JSON"),
        ("release", '{"key": "a", "status": 201, "body": "x"}', "Did you mean `resolve`"),
        ("release", '{"id": "a"}', 'no "key"'),
        ("release", '{"key": "a", "event": "request"}', 'no field "event"'),
        ("release", '[{"key": "a"},', "not whole"),
        ("release", '{"key": "a"}\n{\u201ckey\u201d: "b"}', "Line 2: this is not valid JSON"),
        ("release", "[" * 100_000, "not valid JSON"),
        ("release", "[1, 2]", "not a JSON object"),
        ("release", "key,status\na,503", "looks like a table"),
        ("release", "order;Key\n1;a", "looks like a table"),
        ("release", "a\t503", "looks like a table"),
        ("release", "STATE      STATUS SINCE\nunknown", "looks like a table"),
        ("release", "a\nb".encode("utf-16"), "not text in UTF-8"),
        ("release", b"PK\x03\x04\x14\x00\xff", "not text in UTF-8"),
    ],
    ids=lambda value: repr(value)[:40],
)  # fmt: skip
def test_refusals(action, data, words):
    with pytest.raises(Declined) as refusal:
        entries_in(data if isinstance(data, bytes) else data.encode(), action)
    assert words in str(refusal.value)


@pytest.mark.parametrize("action", ["release", "resolve"])
@pytest.mark.parametrize(
    "text", ['# from the outage\n{"key": "a"}', "\n// these\na\nb", '#these\n[{"key": "a"}]', '```json\n["a"]\n```']
)
def test_a_comment_at_the_top_is_named(text, action):
    with pytest.raises(Declined, match="looks like a comment or a code fence"):
        entries_in(text.encode(), action)


def test_a_key_may_begin_with_a_number_sign():
    assert [entry.key for entry in entries_in(b"#1042\n#1043", "release")] == ["#1042", "#1043"]


@pytest.mark.parametrize("word", ["NaN", "-Infinity"])
def test_a_number_that_json_lacks_is_named(word):
    with pytest.raises(Declined, match=f"Line 1: it has {word}, which is not JSON"):
        entries_in(b'{"key": "a", "status": 201, "body": {"fee": %b}}' % word.encode(), "resolve")
