"""A store's loops outlive an exception that nobody expected, and log it. A failure that is known is no bug."""

import asyncio
import gc

import pytest

from gateway.store.contract import StoreUnavailable
from gateway.store.postgres.connection import Connection
from gateway.store.redis.link import Link
from gateway.store.redis.sentinel import SentinelTopology
from gateway.store.sqlite.database import Database
from tests.harness.bugs import BUG, break_once, patches_the_source
from tests.harness.redis import SentinelGroup


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_commit_fails_its_batch_and_the_calls_behind_it_go_out(kind, open_store, request, monkeypatch, caplog):
    if kind == "sqlite":
        db = open_store(f"sqlite:///{request.getfixturevalue('tmp_path')}/a.db")
    else:
        db = open_store(request.getfixturevalue("shared_postgres").new_database())

    async def check():
        begun, queued = asyncio.Event(), asyncio.Event()

        async def commit(*_):
            monkeypatch.undo()
            begun.set()
            await queued.wait()
            raise RuntimeError(BUG)

        monkeypatch.setattr(*((Database, "_commit") if kind == "sqlite" else (db.store._small._quick, "run")), commit)
        first = asyncio.ensure_future(db.store.claim(db.new("first")))
        await begun.wait()
        second = asyncio.ensure_future(db.store.claim(db.new("second")))
        for _ in range(3):  # it is queued, and its dispatch finds the loop busy
            await asyncio.sleep(0)
        queued.set()
        with pytest.raises(StoreUnavailable, match=BUG):
            await first
        assert (await second).granted

    db.run(check)
    assert BUG in caplog.text


@pytest.mark.parametrize("step", ["begin", "ahead", "commit"])
def test_a_connection_lost_at_any_step_logs_no_bug(step, open_store, shared_postgres, monkeypatch, caplog):
    db, real = open_store(shared_postgres.new_database()), getattr(Connection, step)

    def lost_just_before(connection, *arguments):
        connection.retire()
        return real(connection, *arguments)

    monkeypatch.setattr(Connection, step, lost_just_before)
    with pytest.raises(StoreUnavailable) as failure:
        db.claim(db.new())
    monkeypatch.undo()
    assert not failure.value.maybe_applied
    assert db.claim(db.new()).granted
    gc.collect()  # asyncio reports an unread error when its future goes
    assert caplog.text == ""


@pytest.mark.parametrize("step", ["_new_connection", "_open"])
@patches_the_source
def test_a_redis_link_fails_its_calls_and_connects_again(step, open_store, shared_redis, monkeypatch, caplog):
    db = open_store(shared_redis.url)
    break_once(monkeypatch, Link, step)

    async def check():
        link = db.store._topology.primaries[0].large  # not connected yet
        with pytest.raises(StoreUnavailable, match=BUG):
            await link.command(b"PING")
        assert await link.command(b"PING") == b"PONG"

    db.run(check)
    assert BUG in caplog.text


def test_a_failover_is_still_seen(open_store, start, tmp_path, monkeypatch, caplog):
    group = start(SentinelGroup(tmp_path))
    db = open_store(group.url)

    async def until(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.01)

    broken = break_once(monkeypatch, SentinelTopology, "_locate")
    db.run(lambda: until(lambda: broken))
    promoted = group.fail_over(group.primary())
    db.run(lambda: until(lambda: db.store._topology.primaries[0].address[1] == promoted.port))
    assert BUG in caplog.text
