"""Fixed seeds of the simulation, and proof that it can fail."""

import subprocess
import sys

import pytest

from gateway.admin import records
from gateway.core import decide, facts
from gateway.core.protocols.mcp import McpCall
from gateway.core.records import Record
from gateway.core.repeats import Note
from gateway.engine import engine, keyed
from gateway.engine.attempt import Attempt
from gateway.engine.settling.marks import RouteMarks
from gateway.proxy.passing import Forwarding
from tests.harness.bugs import patches_the_source
from tests.harness.gateway import environment
from tests.simulation.checks import report, violations
from tests.simulation.world import World


@pytest.mark.parametrize("first", range(0, 3000, 750))
def test_every_promise_holds(first):
    for seed in range(first, first + 750):
        world = World(seed).run()
        assert not violations(world), report(seed, world)


def test_a_seed_fixes_the_whole_run():
    script = "from tests.simulation.world import World; print([World(seed).run().story() for seed in range(40)])"
    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=environment({"PYTHONHASHSEED": str(number)}))
        for number in range(2)
    ]
    assert runs[0] == runs[1] and all(fault in runs[0] for fault in (b"crashes", b"freezes", b"cancel", b"exception"))


def first_seed_that_breaks(promise):
    return next((seed for seed in range(10_000) if promise in dict(violations(World(seed).run()))), None)


@patches_the_source
def test_it_finds_a_resend_on_a_missing_record(monkeypatch):
    def trusting(request, progress, found, **options):
        if progress.last_attempt is decide.LastAttempt.MAY_HAVE_ACTED and not found:
            progress.last_attempt = decide.LastAttempt.NOT_ACTED
        return decide.decide(request, progress, found, **options)

    monkeypatch.setattr(keyed, "decide", trusting)
    assert first_seed_that_breaks("no resend without proof") is not None


@patches_the_source
def test_it_finds_a_lease_that_outlives_its_request(monkeypatch):
    leave = Attempt.__aexit__

    async def only_if_all_went_well(self, kind, *details):
        if kind is None or not issubclass(kind, Exception):
            await leave(self, kind, *details)

    monkeypatch.setattr(Attempt, "__aexit__", only_if_all_went_well)
    assert first_seed_that_breaks("no lease is left") is not None


@patches_the_source
def test_it_finds_a_release_that_is_older_than_the_request(monkeypatch):
    monkeypatch.setattr(Record, "revision", property(lambda record: (record.token, record.state)))
    assert first_seed_that_breaks("at most once") is not None


@patches_the_source
def test_it_finds_a_write_that_is_sent_again_like_a_read(monkeypatch):
    monkeypatch.setattr(Forwarding, "_is_harmless_read", True)
    assert first_seed_that_breaks("no resend without proof") is not None


@patches_the_source
def test_it_finds_an_engine_that_ignores_a_fences_mark(monkeypatch):
    async def never_marked(*_):
        return False

    monkeypatch.setattr(RouteMarks, "has", never_marked)
    assert first_seed_that_breaks("a marked fence releases nothing") is not None


@patches_the_source
def test_it_finds_a_decision_that_rests_on_the_wrong_one_of_several_records(monkeypatch):
    closeness = decide._closeness
    monkeypatch.setattr(decide, "_closeness", lambda match: [not close for close in closeness(match)])
    assert first_seed_that_breaks("a retry gets its own record") is not None


@patches_the_source
def test_it_finds_an_id_scheme_that_outlasts_a_change_of_config(monkeypatch):
    search = facts.Search
    monkeypatch.setattr(facts, "Search", lambda *parts: search(*parts[:3], b"1" * 8 if any(parts[3]) else parts[3]))
    assert first_seed_that_breaks("at most once") is not None


@patches_the_source
def test_it_finds_a_result_that_counts_as_delivered_to_a_client_that_had_given_up(monkeypatch):
    for target, name, value in [(McpCall, "patience", 60), (engine, "note_in", lambda *_: Note.NONE)]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            assert first_seed_that_breaks("a tool runs once") is not None


@patches_the_source
def test_it_finds_a_result_that_goes_to_another_session(monkeypatch):
    monkeypatch.setattr(facts, "_match_caller", lambda *_: facts.SAME_CALLER)
    assert first_seed_that_breaks("a result goes only to its own") is not None


@patches_the_source
def test_it_finds_an_owner_that_brings_back_what_was_erased(monkeypatch):
    monkeypatch.setattr(records, "new_token", bytes)
    assert first_seed_that_breaks("erased stays erased") is not None
