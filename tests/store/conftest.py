import pytest
import trustme

from tests.harness.postgres import PgBouncer
from tests.harness.redis import ACL, ClusterGroup, SentinelGroup
from tests.harness.store import Driver


@pytest.fixture(scope="session", params=["sqlite", "postgres", "pgbouncer", "standalone", "sentinel", "cluster"])
def store_url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "sqlite":
        yield f"sqlite:///{folder}/oncegate.db"
    elif request.param == "postgres":
        yield request.getfixturevalue("shared_postgres").new_database()
    elif request.param == "pgbouncer":
        pooler = PgBouncer(folder, request.getfixturevalue("shared_postgres"))
        try:
            yield pooler.start().url
        finally:
            pooler.kill()
    elif request.param == "standalone":
        yield request.getfixturevalue("shared_redis").url
    else:
        # These two run as they would in production: over TLS, as an ACL user.
        ca, pem = trustme.CA(), folder / "tls.pem"
        pem.write_bytes(ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes() + ca.cert_pem.bytes())
        query = f"?ssl_ca_certs={pem}&ssl_certfile={pem}"
        if request.param == "sentinel":
            group = SentinelGroup(folder, password="admin", sentinel_password="sentinels", tls=pem)
            query += "&sentinel_password=sentinels"
        else:
            group = ClusterGroup(folder, password="admin", tls=pem)
        try:
            for server in group.start().servers:
                server("ACL", "SETUSER", "oncegate", "on", ">secret", *ACL.split(), "+cluster|slots", "+cluster|nodes")
            yield group.url.replace("redis", "rediss").replace("://", "://oncegate:secret@") + query
        finally:
            group.kill()


@pytest.fixture
def open_store(stack):
    def open_store(url):
        driver = Driver(url)
        stack.callback(driver.shut)
        return driver

    return open_store


@pytest.fixture
def db(open_store, store_url):
    return open_store(store_url)
