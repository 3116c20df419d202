import pytest

from tests.harness.mariadb import MariaDB
from tests.harness.shops import KINDS, Shop


@pytest.fixture(scope="session")
def mariadb(tmp_path_factory):
    server = MariaDB(tmp_path_factory.mktemp("mariadb"))
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture(scope="module", params=KINDS)
def running_shop(request, tmp_path_factory):
    server = request.getfixturevalue("mariadb" if "mariadb" in request.param else "shared_postgres")
    shop = Shop(request.param, tmp_path_factory.mktemp(request.param), server)
    try:
        shop.app.start()
        yield shop
    finally:
        shop.app.kill()


@pytest.fixture
def shop(running_shop):
    """A running app with no orders. `shop.config` is a gateway's config file for it."""
    running_shop.reset()
    yield running_shop
    running_shop.stall.unlink(missing_ok=True)


@pytest.fixture
def open_shop(request, start, tmp_path):
    """For a test of one stack, or of a fence with a flaw."""

    def open_shop(kind, *flaws):
        server = request.getfixturevalue("mariadb" if "mariadb" in kind else "shared_postgres")
        shop = Shop(kind, tmp_path, server, flaws)
        start(shop.app)
        shop.reset()
        return shop

    return open_shop
