"""Background loops go on after an exception that nobody expected, and say so."""

import asyncio
import contextlib
import errno
import os
import pickle
import socket
import ssl
from types import SimpleNamespace

from gateway.config.upstream_schema import UpstreamSettings
from gateway.http.client.upstream import Upstream
from gateway.http.server.handshakes import TlsAcceptor
from gateway.proxy.asgi_adapter import AsgiClient
from gateway.proxy.callers.jwks import KeySet
from gateway.runtime.child import Channel, _obey
from gateway.telemetry.log import Output
from tests.harness.bugs import BUG, break_once
from tests.harness.processes import wait_for


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.001)


def test_health_checks_go_on(upstream, monkeypatch, caplog):
    async def check():
        api = Upstream(UpstreamSettings(url=upstream.url, health={"path": "/?status=500"}))
        break_once(monkeypatch, api.groups[0], "_is_healthy")
        api.start()
        await until(lambda: not api.instances[0].up)
        api.close()

    asyncio.run(check())
    assert BUG in caplog.text


def test_the_jwks_is_still_fetched(upstream, monkeypatch, caplog):
    async def check():
        keys = KeySet(upstream.url)
        break_once(monkeypatch, keys, "_fetch_once")
        keys.start()
        await until(lambda: upstream.count)
        keys.retire()
        await until(lambda: not keys._tasks)

    asyncio.run(check())
    assert BUG in caplog.text


def test_a_worker_still_obeys(caplog):
    async def fail(*_):
        raise RuntimeError(BUG)

    async def check():
        main, child = [await Channel.over(end) for end in socket.socketpair()]
        stop = asyncio.Event()
        obeying = asyncio.create_task(_obey(child, SimpleNamespace(metrics=fail, reload=fail), stop))
        for number, command in enumerate(["metrics", "reload", "drain"]):
            main.send(number, command, pickle.dumps(None))
        async with asyncio.timeout(10):
            answers = dict([await main.receive() for _ in range(3)])
        assert stop.is_set() and BUG in answers[1]
        main.close()
        await obeying
        child.close()

    asyncio.run(check())
    assert BUG in caplog.text


def test_a_client_whose_server_fails_has_left(caplog):
    async def receive():
        raise RuntimeError(BUG)

    async def check():
        scope = {"path": "/", "query_string": b"", "headers": [], "method": "POST", "http_version": "1.1"}
        client = AsgiClient(scope, receive, None)
        assert await asyncio.wait_for(client.receive(), 10) == {"type": "http.disconnect"} and client.gone

    asyncio.run(check())
    assert BUG in caplog.text


def test_the_log_is_still_written(tmp_path, monkeypatch, capsys):
    with open(tmp_path / "log", "wb") as file, contextlib.closing(Output(file.fileno())) as output:
        broken = break_once(monkeypatch, output, "_flush")
        output.wake()
        wait_for(lambda: broken)
        output.write(b"later")
    assert (tmp_path / "log").read_bytes() == b"later\n" and BUG in capsys.readouterr().err


def test_a_listener_with_no_files_left_does_not_spin(caplog):
    class Listener(socket.socket):
        tries = 0

        def accept(self):
            self.tries += 1
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    async def check():
        acceptor = TlsAcceptor(SimpleNamespace(max_connections=100), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        listener, turns = Listener(fileno=socket.create_server(("127.0.0.1", 0)).detach()), 0
        with socket.create_connection(listener.getsockname()):
            await acceptor.start(listener)
            async with asyncio.timeout(10):
                while listener.tries < 5:
                    turns += 1
                    await asyncio.sleep(0)
            acceptor.stop_accepting()
        assert turns > 5 * listener.tries

    asyncio.run(check())
    assert [record.event for record in caplog.records] == ["accept_error"]
