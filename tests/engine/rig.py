"""The engine in process, on a real SQLite file, before an upstream that follows a script."""

import asyncio
import json
import socket
from types import SimpleNamespace

from gateway.aio.spool import Spool
from gateway.config.routing import plans
from gateway.config.schema import Settings
from gateway.core.admission import admit
from gateway.core.digest import key_digest
from gateway.core.facts import facts_of
from gateway.core.http.request import Head, Peer, parse_request
from gateway.core.problems import Problem
from gateway.engine.engine import Engine
from gateway.engine.keyed import KeyedRequest
from gateway.engine.metered_store import MeteredStore
from gateway.engine.settling.asking import Fences
from gateway.engine.sink import ResponseSink
from gateway.http.client.pool import Address, Pool
from gateway.http.client.upstream import Upstream
from gateway.store.encoding import Sealer
from gateway.store.opening import make_store
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.trace import Trace

KEY = "8e03978e-40d5-43e8-bc93-6894a57f9324"
REFUSE, CLOSE = "refuse the connection", "close the connection"


def response(status, body=b"ok", length=None):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (status, length or len(body), body)


class ScriptedPool(Pool):
    """Each connection takes the next script: steps before the connection is made, and steps after the request.

    A step is bytes to send, REFUSE, CLOSE, or a coroutine function to wait for.
    """

    def __init__(self):
        super().__init__(Address("scripted", 0), keep_alive=0)
        self.scripts = []
        self.received = 0
        self.tasks = []

    def will(self, *after, before=()):
        self.scripts.append((before, after))

    async def _open(self):
        before, after = self.scripts.pop(0)
        for step in before:
            if step == REFUSE:
                raise ConnectionRefusedError
            await step()
        ours, theirs = socket.socketpair()
        self.tasks.append(asyncio.create_task(self._serve(*await asyncio.open_connection(sock=theirs), after)))
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(self._new_connection, sock=ours))[1]

    async def _serve(self, reader, writer, steps):
        try:
            if not await reader.read(65536):
                return
            self.received += 1
            for step in steps:
                if step == CLOSE:
                    return
                writer.write(step) if isinstance(step, bytes) else await step()
            await reader.read()
        finally:
            writer.close()


class Rig:
    def __init__(self, folder, lease="10s", **rules):
        store = {"url": f"sqlite:///{folder}/engine.db", "lease": lease, "timeout": "10s"}
        settings = Settings(upstream="http://scripted", store=store, defaults=rules)
        self.rules = plans(settings)[-1].rules
        self.store = make_store(settings.store)
        self.engine = Engine(MeteredStore(self.store, Sealer(), Metrics()), settings, Metrics(), max_in_flight=100)
        self.api = ScriptedPool()
        self.upstream = Upstream(settings.upstream)
        self.upstream.send = self.api.send

    async def post(self, caller="ann", body=b"pay", target=b"/", messages=None, key=KEY):
        """The gateway's error code, the response's status, or "cut"."""
        headers = [(b"Host", b"a"), (b"Idempotency-Key", key.encode()), (b"Authorization", caller.encode())]
        head = Head(method="POST", target=target, headers=headers)
        request = parse_request(head, Peer(b"", b"http", False), "id")
        messages = [] if messages is None else messages

        async def send(message):
            messages.append(message)

        trace = Trace("default", "id", None, 0.0)
        sink = ResponseSink(
            SimpleNamespace(send=send, head=head, gone=False, on_leave=None, respond=lambda *_: False), trace
        )
        keyed = KeyedRequest(
            facts=self.facts(request, body),
            body=Spool(body),
            namespace="oncegate",
            upstream=self.upstream,
            fences=Fences(),
            lookup_server=None,
            older_facts=None,
            sink=sink,
            trace=trace,
        )
        try:
            await self.engine.protect(keyed)
        except Problem as problem:
            await sink.refuse(problem)
        return told(messages)

    def facts(self, request, body):
        return facts_of(
            request, self.rules, admit(self.rules, request, body).identity, self.rules.caller.identify(request)
        )

    async def records(self):
        while not self.engine.leases.idle:
            await asyncio.sleep(0.001)
        return await self.store.find("oncegate", key_digest(KEY))

    async def state(self):
        return next((record.state for record in await self.records()), None)

    async def __aenter__(self):
        await self.store.open()
        return self

    async def __aexit__(self, *_):
        for task in self.api.tasks:
            task.cancel()
        await asyncio.gather(*self.api.tasks, return_exceptions=True)
        await self.engine.close(1)
        await self.store.close()


def told(messages):
    if len(messages) < 2 or messages[-1]["more_body"]:
        return "cut"
    if any(name == b"Proxy-Status" for name, _ in messages[0]["headers"]):
        return json.loads(messages[1]["body"])["code"]
    return messages[0]["status"]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)
