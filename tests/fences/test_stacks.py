"""What is particular to one stack."""

import base64
import runpy
import subprocess

import pytest
import sqlalchemy

from tests.harness.processes import ROOT, program, wait_for


def test_in_express_a_setting_outlasts_a_change_of_the_isolation_level(open_shop):
    shop = open_shop("express")
    assert [shop.order(attempt, "how=tenant", item).status for attempt, item in [(None, "a"), ("b", "b")]] == [201] * 2
    assert shop.items() == ["a", "b"]


@pytest.mark.parametrize("kind", ["django", "laravel"])
def test_a_streamed_responses_work_is_in_the_transaction(open_shop, kind):
    shop = open_shop(kind)
    body = shop.order("a", "how=streamed").body
    assert base64.b64decode(shop.settle("a").json["body_base64"]) == body == b"%d" % shop.orders()[0][1]


def test_in_flask_a_connection_from_before_the_request_is_refused(open_shop):
    shop = open_shop("flask")
    assert [shop.order(attempt, "how=kept", "a").status for attempt in (None, "b")] == [201, 500]
    assert shop.items() == ["a"]


def test_in_go_a_statement_without_the_requests_context_fails_even_with_no_key(open_shop):
    shop = open_shop("go")
    assert [shop.order(attempt, "how=no_context", "a").status for attempt in (None, "b")] == [500, 500]
    assert shop.items() == [] and "the fence needs the request's context" in shop.app.output()


def test_in_go_a_full_pool_leaves_a_connection_for_a_handlers_second(open_shop, stack):
    shop = open_shop("go")
    wires = [stack.enter_context(shop.begin(f"a{number}", "how=ping&stall=inside")) for number in range(40)]
    wait_for(lambda: shop.stalled() >= 31 and shop.order(None, item="b").status == 201)
    shop.stall.unlink()
    assert {wire.answer().status for wire in wires} == {201}


def test_in_go_a_request_that_hangs_is_rolled_back(open_shop):
    shop = open_shop("go", ("= time.Minute", "= time.Second"))
    with shop.begin("a", "stall=inside") as wire:
        wait_for(shop.stalled)
        assert shop.settle("a").json["acted"] is False
        shop.stall.unlink()
        assert (wire.answer().status, shop.items()) == (500, [])


def test_in_go_an_error_may_leave_its_rollback_to_a_cancelled_context(open_shop):
    shop = open_shop("go")
    assert {shop.order(f"a{number}", "how=left_to_cancel").status for number in range(20)} == {422}
    assert shop.items() == []


def test_in_laravel_a_unique_job_is_refused_until_it_waits_for_the_commit(open_shop):
    shop = open_shop("laravel")
    assert (shop.order("a", "how=unique").status, shop.jobs()) == (500, []) and "afterCommit" in shop.app.output()
    assert [shop.order(item, "how=unique_later").status for item in "bc"] == [201, 201] and shop.jobs() == ["b"]


def test_in_laravel_a_rolled_back_attempt_leaves_no_session_and_no_work_for_after_the_response(open_shop):
    shop = open_shop("laravel")
    assert [shop.order(item, "how=checkout").status for item in ("fails", "a", "b")] == [500, 201, 409]
    assert [shop.order(f"{item}2", "how=after_response", item).status for item in ("fails", "c")] == [500, 201]
    assert wait_for(shop.jobs) == ["c"]


JOBS = {
    "laravel": "jobs (id serial, queue text, payload text, attempts int, reserved_at int, available_at int, "
    "created_at int)",
    "rails": "delayed_jobs (id serial PRIMARY KEY, priority int, attempts int, handler text, run_at timestamp, "
    "locked_at timestamp, failed_at timestamp, locked_by text, last_error text, queue text)",
}


@pytest.mark.parametrize("kind", JOBS)
def test_a_job_for_a_queue_in_the_same_database_is_part_of_the_transaction(open_shop, kind):
    shop = open_shop(kind)
    shop.sql(f"CREATE TABLE {JOBS[kind]}")
    assert [shop.order(item, "how=table_job").status for item in ("a", "fails")] == [201, 500]
    assert shop.sql(f"SELECT count(*) FROM {JOBS[kind].split()[0]}") == [(1,)]
    shop.sql(f"ALTER TABLE {JOBS[kind].split()[0]} ADD CHECK (false) NOT VALID")
    assert (shop.order("b", "how=table_job").status, shop.items()) == (500, ["a"])


def test_a_version_of_rails_that_the_fence_cannot_guard_is_refused():
    script = """
        require "active_record"
        require "./examples/rails/fence"
        ActiveRecord.define_singleton_method(:gem_version) { Gem::Version.new(ARGV[0]) }
        Fence.new(nil, "token", //)
    """
    runs = {
        version: subprocess.run([program("ruby"), "-e", script, version], cwd=ROOT, capture_output=True, text=True)
        for version in ("6.0.6", "8.1.3", "8.2.0.alpha")
    }
    assert ["The fence needs Rails" in run.stderr for run in runs.values()] == [True, False, True]
    assert runs["8.1.3"].returncode == 0


def test_an_engine_in_autocommit_mode_is_refused(shared_postgres):
    fence = runpy.run_path(ROOT / "examples/sqlalchemy/fence.py")["Fence"]
    url = shared_postgres.url.replace(":", "+psycopg:", 1)
    for options in ({"isolation_level": "AUTOCOMMIT"}, {"execution_options": {"isolation_level": "AUTOCOMMIT"}}):
        with pytest.raises(ValueError, match="AUTOCOMMIT"):
            fence(sqlalchemy.create_engine(url, **options), "token", "/")
    engine = sqlalchemy.create_engine(url, connect_args={"autocommit": True}, poolclass=sqlalchemy.NullPool)
    with pytest.raises(RuntimeError, match="AUTOCOMMIT"):
        fence(engine, "token", "/").begin("a")
