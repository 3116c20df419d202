import contextlib
import json
import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.gateway import TOKEN, Gateway
from tests.harness.postgres import Postgres
from tests.harness.redis import Redis
from tests.harness.upstream import Upstream

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# `make test` runs these, on SQLite and a single Redis. They need no other program.
QUICK = (
    "unit/", "engine/", "simulation/", "store/test_contract", "store/test_life",
    "e2e/test_caller", "e2e/test_config_changes", "e2e/test_dying_gateways", "e2e/test_history", "e2e/test_key_life",
    "e2e/test_rules", "e2e/test_sameness", "e2e/test_tool_calls",
)  # fmt: skip
NOT_QUICK = ("unit/test_deploy", "test_it_finds", "postgres", "pgbouncer", "sentinel", "cluster")
# `make test-long` runs these, and .ci/run doesn't. They check the checkers, or depend on the machine's speed, or repeat
# on further stores and builds what another test shows.
LONG = (
    "test_each_fault_is_named", "test_a_silent_worker_and_a_gateway", "test_ten_thousand_routes",
    "test_all_three_at_once", "test_it_catches", "test_a_primary_that_is_cut_off", "fences/test_wrong",
    "test_killed_with_200", "test_conditions.py::test_the_store[quiet", "test_a_fence[quiet", "restarts[quiet",
    "can_be_given_back[postgres", "can_be_given_back[redis", "and_a_restart[json", "with_no_checkout[git",
)  # fmt: skip


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(QUICK) and not any(word in item.nodeid for word in NOT_QUICK):
            item.add_marker("quick")
        elif any(word in item.nodeid for word in LONG):
            item.add_marker("long")


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack):
    """Starts a server, and kills it after the test."""

    def start(server):
        stack.callback(server.kill)
        return server.start()

    return start


@pytest.fixture
def upstream():
    upstream = Upstream().start()
    yield upstream
    upstream.gate.set()
    upstream.stop()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("redis")).start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def shared_postgres(tmp_path_factory):
    server = Postgres(tmp_path_factory.mktemp("postgres")).start()
    yield server
    server.kill()


@pytest.fixture
def own_redis(start, tmp_path):
    """For tests that harm it."""
    return start(Redis(tmp_path))


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def store(request, tmp_path):
    if request.param == "sqlite":
        return {"url": f"sqlite:///{tmp_path}/oncegate.db"}
    return {"url": request.getfixturevalue(f"shared_{request.param}").url, "namespace": uuid.uuid4().hex}


@pytest.fixture
def launch(start, tmp_path, upstream):
    """Starts a gateway in front of `upstream`, and at the end checks that it logged no traceback."""
    gateways = []

    def launch(*flags, file=None, env=None, **settings):
        name = f"gateway-{len(gateways)}"
        if file is None:
            file = tmp_path / f"{name}.yaml"
            file.write_text(json.dumps({"upstream": upstream.url, "admin": {"token": TOKEN}, **settings}))
        elif file.parent != tmp_path:  # as a user would save it, or it would have to name its store
            file = Path(shutil.copy(file, tmp_path / f"{name}.yaml"))
        ports = ["--listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0"]
        env = {"PYTHONWARNINGS": "default", **(env or {})}
        gateways.append(start(Gateway(file, tmp_path / f"{name}.log", *ports, *flags, env=env)))
        return gateways[-1]

    yield launch
    assert [line for gateway in gateways for line in gateway.faults()] == []


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from tests.harness.browser import chromium  # slow to import

    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser
