"""Connections to upstreams: reuse, restarts, TLS."""

import ssl

import pytest
import trustme

from tests.harness.processes import wait_for
from tests.harness.upstream import Upstream


def test_connections_are_reused_unless_keep_alive_is_zero(launch, upstream):
    gateway = launch(
        upstream={"url": upstream.url, "keep_alive": "20s"},
        routes=[{"path": "/fresh", "upstream": {"url": upstream.url, "keep_alive": "0s"}}],
    )
    for key in range(5):
        gateway.post(key=key)
    assert upstream.connections == 1
    for key in range(5, 10):
        gateway.post("/fresh", key=key)
    assert upstream.connections == 6


def test_a_restart_between_requests_causes_no_unknown(launch, upstream):
    gateway = launch()
    for key in range(20):
        assert gateway.post(key=key).status == 201
        upstream.stop()
        upstream.start()


def test_the_gateway_closes_an_idle_connection_before_gunicorn_would(launch, upstream):
    closed_by_gateway = []

    def idle_for_two_seconds(exchange):
        upstream.default(exchange)
        exchange.connection.settimeout(2)
        closed_by_gateway.append(exchange.connection.recv(1) == b"")

    upstream.handler = idle_for_two_seconds
    launch().post()
    assert wait_for(lambda: closed_by_gateway) == [True]


def test_bytes_that_nobody_asked_for_reach_nobody(launch, upstream):
    upstream.handler = lambda exchange: exchange.send(
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nokHTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nsecret"
    )
    gateway = launch()
    assert [gateway.post(key=key).body for key in range(3)] == [b"ok"] * 3


def test_a_name_that_does_not_resolve_is_unreachable(launch):
    assert launch(upstream="http://upstream.invalid").post().code == "upstream_unreachable"


def test_routes_have_their_own_upstreams_and_host_headers(launch, upstream, stack):
    other = Upstream().start()
    stack.callback(other.stop)
    gateway = launch(
        routes=[
            {"host": "b.example", "path": "/**", "upstream": {"url": other.url, "host_header": "upstream"}},
            {"path": "/named", "upstream": {"url": other.url, "host_header": "inside.example"}},
        ]
    )
    for key, (host, target) in enumerate([("a.example", "/"), ("B.example:80", "/"), ("a.example", "/named")]):
        gateway.post(target, key=key, headers={"Host": host})
    assert [got.header("Host") for got in upstream.requests] == ["a.example"]
    assert [got.header("Host") for got in other.requests] == [f"127.0.0.1:{other.port}", "inside.example"]


def test_tls_on_both_sides_with_a_private_ca_and_a_client_certificate(launch, tmp_path, stack):
    ca = trustme.CA()
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("gateway").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    server = ca.issue_cert("localhost")
    server.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    server.private_key_pem.write_to_path(tmp_path / "key.pem")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    context.verify_mode = ssl.CERT_REQUIRED
    server.configure_cert(context)
    secure = Upstream(context).start()
    stack.callback(secure.stop)
    trusting = {"url": secure.url, "ca_file": "ca.pem", "cert_file": "client.pem"}
    gateway = launch(
        tls={"cert_file": "cert.pem", "key_file": "key.pem"},
        upstream=trusting,
        routes=[
            {"path": "/untrusted", "upstream": secure.url},
            {"path": "/wrong-name", "upstream": {**trusting, "url": f"https://127.0.0.1:{secure.port}"}},
        ],
    )
    tls = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    for target in ("/untrusted", "/wrong-name"):
        assert gateway.post(target, tls=tls).code == "upstream_unreachable"
    first = gateway.post("/charges?size=2000000", body="x" * 2_000_000, tls=tls)
    assert gateway.post("/charges?size=2000000", body="x" * 2_000_000, tls=tls).is_replay_of(first)
    (got,) = secure.requests
    assert (got.header("Host"), got.header("X-Forwarded-Proto")) == (f"localhost:{secure.port}", "https")

    renewed_by = trustme.CA()
    renewed = renewed_by.issue_cert("localhost")
    renewed.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    assert gateway.admin("POST", "/reload").status == 400  # its key is not there yet
    assert gateway.post(key="old certificate", tls=tls).status == 201
    renewed.private_key_pem.write_to_path(tmp_path / "key.pem")
    assert gateway.admin("POST", "/reload").status == 200
    tls = ssl.create_default_context(cadata=renewed_by.cert_pem.bytes().decode())
    assert gateway.post(key="new certificate", tls=tls).status == 201


@pytest.mark.parametrize("shows", ["none", "another authority's", "one that expires"])
def test_a_tls_1_3_upstream_that_refuses_our_certificate_has_been_sent_nothing(launch, tmp_path, stack, shows):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("localhost").configure_cert(context)
    ca.configure_trust(context)
    context.verify_mode, context.minimum_version = ssl.CERT_REQUIRED, ssl.TLSVersion.TLSv1_3
    api = Upstream(tls=context).start()
    stack.callback(api.stop)
    settings = {"url": api.url, "ca_file": "ca.pem", "keep_alive": "0s"}
    if shows != "none":
        issuer = ca if shows == "one that expires" else trustme.CA()
        issuer.issue_cert("gateway").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
        settings["cert_file"] = "client.pem"
    gateway = launch(upstream=settings, defaults={"reconnect_for": "0s"})
    if shows == "one that expires":
        assert gateway.post(key="before").status == 201
        api._tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        ca.issue_cert("localhost").configure_cert(api._tls)
        trustme.CA().configure_trust(api._tls)
        api._tls.verify_mode = ssl.CERT_REQUIRED
    assert {gateway.post(key=key).code for key in range(3)} == {"upstream_unreachable"}
    assert gateway.admin("GET", "/keys?state=unknown").json["records"] == []
    wait_for(lambda: "client certificate" in gateway.output())
    assert "client certificate" in gateway.admin("GET", "/status").body.decode()
