import asyncio
import os
import time
import uuid

import pytest
import trustme

from gateway.config.schema import StoreSettings
from gateway.core.digest import digest, key_digest
from gateway.store.contract import Claim, Ref
from gateway.store.opening import make_store
from tests.harness.redis import ACL, ClusterGroup, SentinelGroup


class Driver:
    """A store with blocking methods, in a namespace of its own."""

    def __init__(self, url):
        self._runner = asyncio.Runner()
        self.namespace = f"oncegate-{uuid.uuid4().hex}"

        async def opened():
            store = make_store(StoreSettings(url=url, timeout="10s"))
            await store.open()
            return store

        self.store = self._runner.run(opened())

    def run(self, make):
        async def call():
            return await make()

        return self._runner.run(call())

    def __getattr__(self, name):
        return lambda *arguments: self.run(lambda: getattr(self.store, name)(*arguments))

    def scan(self, state=None):
        async def collect():
            return [record async for record in self.store.scan(self.namespace, state)]

        return self.run(collect)

    def records(self, key="k"):
        return self.find(self.namespace, key_digest(key))

    def new(self, key="k", caller="ann", request="pay 5", rule="credentials", lease=60_000, **options):
        return Claim(
            Ref(self.namespace, key_digest(key), digest(key, rule, caller)), digest(key, request), digest(rule)[:8],
            rule != "credentials", os.urandom(12), lease, options.get("unknown_ttl", 600_000),
            options.get("take_over", False), f"{key} by {caller}".encode(),
        )  # fmt: skip

    def outlast(self, milliseconds):
        """The stores read their own clocks, so only real time passes for them."""
        time.sleep(milliseconds / 1000 + 0.02)

    def shut(self):
        self.close()
        self._runner.close()


@pytest.fixture(scope="session", params=["sqlite", "standalone", "sentinel", "cluster"])
def store_url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "sqlite":
        yield f"sqlite:///{folder}/oncegate.db"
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
                server("ACL", "SETUSER", "oncegate", "on", ">secret", *ACL.split(), "+cluster|slots")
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
