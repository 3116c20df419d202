"""Writes the records of the present format, once: pytest tests/store/pin.py. It is no part of the test suite."""

import contextlib
import json
import sqlite3
import subprocess
from pathlib import Path

import redis

from gateway.core.records import FORMAT
from tests.harness.processes import program
from tests.store.kinds import KEYS_3, LIVES, LOST, TOOL_ROUTE, call_tool, echo_target, send
from tests.store.test_upgrade import RELEASES, upgraded

SETTINGS, REQUESTS = upgraded(FORMAT), RELEASES[FORMAT][2]
FILES = Path(__file__).parent / f"format-{FORMAT}/kinds"
FOR_GOOD = 9 * 10**12


def test_pin(launch, upstream, own_redis, shared_postgres, tmp_path):
    assert not FILES.with_suffix(".sql").exists(), "pinned records are never written again"
    FILES.parent.mkdir(exist_ok=True)
    upstream.handler, postgres = echo_target, shared_postgres.new_database()
    for url in ("sqlite:///old.db", own_redis.url, postgres):
        gateway = launch(store={"url": url, "encryption_keys": KEYS_3}, **SETTINGS)
        answers = zip(REQUESTS, send(gateway, REQUESTS), strict=True)
        assert [request[0] for request, answer in answers if answer.code or answer.replayed] == []
        send(gateway, LOST)
        assert gateway.terminate() == 0

        gateway = launch(store={"url": url, **LIVES}, routes=[TOOL_ROUTE])
        for key, change in {"released": ["release"], "resolved": ["resolve", "--status", 202]}.items():
            gateway.post("/lost?drop", key)
            assert gateway.keys(*change, key, "--yes").returncode == 0
        assert "result" in call_tool(gateway, 1).json and gateway.terminate() == 0

    with contextlib.closing(sqlite3.connect(tmp_path / "old.db")) as db:
        names = "application_id", "user_version"
        pragmas = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        FILES.with_suffix(".sql").write_text("\n".join([*pragmas, *db.iterdump(), ""]))

    shared_postgres(f"UPDATE oncegate_records SET expires = {FOR_GOOD} WHERE expires IS NOT NULL", url=postgres)
    dump = subprocess.check_output([program("pg_dump"), "--inserts", "--no-owner", postgres], text=True)
    kept = [line for line in dump.splitlines() if line and not line.startswith(("--", "SET ", "SELECT ", "\\"))]
    Path(f"{FILES}-postgres.sql").write_text("\n".join([*kept, ""]))

    with redis.Redis(port=own_redis.port) as raw:
        commands = []
        for name in sorted(raw.keys()):
            if (kind := raw.type(name)) == b"string":
                commands.append([b"SET", name, raw.get(name)])
            elif kind == b"hash":
                commands += [[b"HSET", name, *pair] for pair in raw.hgetall(name).items()]
            else:
                commands += [[b"ZADD", name, b"%d" % at, one] for one, at in raw.zrange(name, 0, -1, withscores=True)]
            commands.append([b"PEXPIREAT", name, b"%d" % FOR_GOOD])
    lines = (json.dumps([part.decode("latin-1") for part in command]) for command in commands)
    FILES.with_suffix(".json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
