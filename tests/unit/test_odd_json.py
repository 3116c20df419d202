"""Valid JSON that an encoder refuses: a repeated member, or half of a surrogate pair."""

import json
import logging

import pytest

from gateway.core.identity import documents
from gateway.core.settling import LookupRule, read_lookup_answer
from gateway.telemetry.log import Log


@pytest.mark.parametrize("body", [b'{"a":{"b":1,"b":2}}', rb'["\ud800"]', rb'{"\udc00":1}'])
def test_it_has_no_canonical_form(body):
    with pytest.raises(ValueError, match=r"repeats|surrogate"):
        documents.canonical(documents.parse(body)[0], ())


def test_a_look_up_settles_with_a_name_that_was_cut_inside_an_emoji():
    rule = LookupRule(url="/", sources=(), match=(), result=("0",), status=201, release_after=None, covered=True)
    found = rb'{"name":"Zo\ud83d","\udc00":[1.50,true,null,{}]}'
    assert read_lookup_answer(200, b"[%b]" % found, rule, []).body == found


def test_an_event_with_a_lone_surrogate_is_logged(capfd):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging, "getLogger", lambda _: logging.Logger("unused"))  # the process keeps its own logging
        log = Log(readable=False, whole_process=False)
    log.emit(logging.makeLogRecord({"msg": "a", "levelname": "INFO", "fields": {"labels": {"name": "\udc80"}}}))
    log.close()
    assert json.loads(capfd.readouterr().out)["labels"] == {"name": "\udc80"}


def test_only_values_count_towards_the_limit():
    text = ',[{\\"\\\\' * documents.MAX_VALUES
    assert documents.parse(b'{"id": "a", "csv": "%b"}' % text.encode())[0]["id"] == "a"
    for values in (
        b"0," * documents.MAX_VALUES,
        b'",\\\\",' * documents.MAX_VALUES,
        b'"' * 5 * documents.MAX_VALUES + b"," * documents.MAX_VALUES,
    ):
        with pytest.raises(documents.TooComplex):
            documents.parse(b"[%b0]" % values)
