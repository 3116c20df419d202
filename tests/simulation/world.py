"""One run: gateways with the real engine, clients and an operator, first under faults and then in calm."""

import asyncio
import contextlib
import contextvars
import json
import logging
import random
from dataclasses import dataclass
from unittest import mock
from uuid import UUID

from gateway.admin.records import update_to_erase
from gateway.aio.spool import Spool
from gateway.aio.tasks import Tasks, wake
from gateway.core.admission import Pass, admit
from gateway.core.digest import key_digest
from gateway.core.errors import messages
from gateway.core.facts import facts_of
from gateway.core.http.request import Head, Peer, parse_request
from gateway.core.life import State
from gateway.core.problems import Problem
from gateway.core.repeats import Note
from gateway.core.settling import FenceRule, given
from gateway.engine.engine import Engine, NoStore
from gateway.engine.keyed import KeyedRequest
from gateway.engine.metered_store import MeteredStore
from gateway.engine.settling.asking import Fences
from gateway.engine.settling.background import BackgroundSettler
from gateway.engine.settling.marks import RouteMarks
from gateway.engine.settling.settler import Settler, update_to_settle
from gateway.engine.sink import ResponseSink
from gateway.http.client.exchange import NOBODY
from gateway.proxy.passing import Forwarding
from gateway.proxy.route_table import Route
from gateway.proxy.upload import ClientLeft, Upload
from gateway.store.contract import ClaimResult, StoreUnavailable
from gateway.store.encoding import Sealer, decode_meta
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.trace import Trace
from tests.simulation.agents import Agents
from tests.simulation.api import Api
from tests.simulation.configs import CONFIGS, ROUTES, configured
from tests.simulation.loop import NODE, Loop, virtual_clock
from tests.simulation.nemesis import Nemesis
from tests.simulation.store import Link, Records

# Seconds of calm in which everything has to come to rest.
PATIENCE = 90
METRICS = Metrics()


@dataclass(eq=False)
class Request:
    """One try of a client's. To the engine, it is a Client."""

    id: str
    key: str
    caller: str
    body: str
    config: str
    at: float
    final: bool  # made in the calm
    over: asyncio.Future
    status: int | None = None
    headers: dict = None
    answer: bytes = b""
    whole: bool = False
    more: dict = None  # headers
    call: object = None  # an agent's
    is_noted = gone = False
    on_leave = head = None
    owner = NOBODY

    @property
    def code(self):
        return json.loads(self.answer)["code"] if self.whole and b"Proxy-Status" in self.headers else None

    def small_body(self):
        return b""

    def inform(self, *_):
        pass

    def respond(self, *_):
        return False

    async def send(self, message):
        if not self.gone and "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        elif not self.gone:
            self.answer += bytes(message["body"])
            self.whole = not message["more_body"]
            if self.whole:
                wake(self.over)

    def leave(self):
        self.gone = True
        if self.on_leave:
            self.on_leave()


class Gateway:
    def __init__(self, world, name):
        self.world, self.loop, self.name = world, world.loop, name
        self.dead, self.thaws_at = False, 0
        self.config = world.rng.choice(world.configs)
        self.running = {}
        self.context = contextvars.Context()
        self.context.run(self._start)

    def __str__(self):
        return self.name

    def _start(self):
        NODE.set(self)
        world = self.world
        storage = MeteredStore(Link(world), Sealer(), METRICS)
        self.engine = Engine(storage, world.settings, METRICS, max_in_flight=100)
        self.upstream = world.api.seen_from_here()
        self.fences = Fences()
        for rules in world.rules.values():
            if isinstance(rules.settle, FenceRule):
                self.fences.add(rules.settle, rules, server=world.api, prefix="")
        settler = Settler(storage, RouteMarks(storage.store, "oncegate"), METRICS)
        self._background = BackgroundSettler(storage.store, settler, "oncegate")
        Tasks().keep(self._settle_in_background)

    async def _settle_in_background(self):
        while True:
            await asyncio.sleep(self.world.rng.uniform(0.5, 3))
            with contextlib.suppress(StoreUnavailable):
                await self._background.go_round(self.fences, {})

    def crash(self):
        self.dead = True
        for request in self.running:
            wake(request.over)
        self.loop.later(0.5, self.world.replace, self)

    def accept(self, request):
        self.running[request] = None
        serving = self.context.run(lambda: self.loop.create_task(self._serve(request)))
        serving.add_done_callback(lambda _: (self.running.pop(request), wake(request.over)), context=self.context)

    async def _serve(self, client):
        """As proxy/app.py does, once a request has been admitted."""
        route, body = client.key.partition("-")[0], client.body.encode()
        fields = {"Host": "a", "Authorization": client.caller, "X-Request-Id": client.id, "X-Operation": client.key}
        fields |= {"X-User": client.caller}
        fields |= client.more or ({} if route == "keyless" else {"Idempotency-Key": client.key})
        if client.call:  # a frozen gateway's patience begins when it thaws
            client.call.sent = self.loop.now
        headers = [(name.encode(), value.encode()) for name, value in fields.items()]
        client.head = Head(method="GET" if route == "read" else "POST", target=f"/{route}".encode(), headers=headers)
        request, rules = parse_request(client.head, Peer(b"", b"http", False), ""), self.world.rules_of(client)
        trace = Trace(route, client.id, None, self.loop.now)
        sink, admitted = ResponseSink(client, trace), admit(rules, request, body)
        try:
            if isinstance(admitted, Pass) and admitted.call:
                listener = admitted.call.cancels.listener
                client.is_noted = await self.engine.notes.write("oncegate", listener, Note.GAVE_UP, rules.note_ttl)
                return
            if isinstance(admitted, Pass):
                way, upload = Route(rules, self.upstream, None, self.fences, None, []), Upload(request, client, None)
                await Forwarding(request, way, upload=upload, sink=sink, trace=trace).run(self.engine.outage_queue)
                return
            sink.call = admitted.identity.call
            keyed = KeyedRequest(
                facts=facts_of(request, rules, admitted.identity, rules.caller.identify(request)),
                body=Spool(body),
                namespace="oncegate",
                upstream=self.upstream,
                fences=self.fences,
                lookup_server=self.world.api,
                older_facts=None,
                sink=sink,
                trace=trace,
            )
            await self.engine.protect(keyed)
        except ClientLeft:
            pass
        except Problem as problem:
            await sink.refuse(problem)
        except (NoStore, StoreUnavailable):
            await sink.refuse(messages.store_unavailable())
        except asyncio.CancelledError:
            await sink.refuse(sink.if_stopped or messages.stopping())
            raise


class World(logging.Handler):
    def __init__(self, seed):
        super().__init__(logging.ERROR)
        self.rng = random.Random(seed)
        random.seed(seed)  # the fence's pauses
        self.nemesis = Nemesis(self.rng, self.note)
        self.faults = list(self.nemesis.chances)
        self.loop = Loop(self.nemesis)
        self.wait = self.rng.choice(["0s", "1s", "6s", "6s"])
        self.configs = self.rng.choice([["default"], ["default", "stable"], self.rng.sample(list(CONFIGS), 3)])
        self.settings, self.rules = configured(self.wait, "default")
        self.erased = {}  # when, by execution
        self.records, self.api, self.agents = Records(self.loop), Api(self), Agents(self)
        self.history, self.requests, self.key_names = [], [], {}
        self.faulty = True
        self.mended = False  # a bug in a write outlasts the other faults, until everything has come to rest
        self.left = []  # what had not come to rest

    def note(self, what, result=None):
        self.history.append((self.loop.now, what, result))

    def rules_of(self, request):
        return configured(self.wait, request.config)[1][request.key.partition("-")[0]]

    def request_of(self, execution):
        return self.requests[int(execution.request[1:])]

    def acted_for(self, key, caller, body):
        """The request with these that the API has carried out."""
        acted = (self.request_of(execution) for execution in self.api.executions if execution.acted)
        return next((one for one in acted if (one.key, one.caller, one.body) == (key, caller, body)), None)

    def story(self):
        def shown(result):
            if isinstance(result, ClaimResult):
                return "granted" if result.granted else shown(result.records)
            if isinstance(result, list):
                return f"finds {', '.join(record.state for record in result) or 'nothing'}"
            return result if isinstance(result, bool) else ""

        return [f"{when - 1000:7.3f} {what} {shown(result)}".rstrip() for when, what, result in self.history]

    def emit(self, record):
        if record.exc_info:
            self.loop.errors.append(record.exc_info[1])

    def run(self):
        logger = logging.getLogger("gateway")
        before = logger.handlers, logger.propagate, logger.level
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.ERROR)
        try:
            with virtual_clock(self.loop), mock.patch("uuid.uuid4", self._uuid):
                self.loop.run(self._main())
        finally:
            logger.handlers, logger.propagate = before[:2]
            logger.setLevel(before[2])
        return self

    def _uuid(self):
        return UUID(int=self.rng.getrandbits(128))

    def replace(self, gateway):
        self.gateways[self.gateways.index(gateway)] = Gateway(self, f"{gateway}'")

    async def _main(self):
        rng = self.rng
        self.gateways = [Gateway(self, f"g{number}") for number in range(rng.randint(2, 3))]
        keys = [f"{rng.choice([*ROUTES, 'fenced', 'fenced'])}-{number}" for number in range(rng.randint(1, 3))]
        self.key_names = {key_digest(key): key for key in keys}
        others = [
            [],
            [],
            [("ann", "pay")],
            [("ann", "pay")] * 2,
            [("eve", "pay")],
            [("eve", "more")],
            [("ann", "more")],
        ]
        clients = [self._client(key, *who) for key in keys for who in [("ann", "pay"), *rng.choice(others)]]
        if self.nemesis.does("operator"):
            self.loop.later(1, self._operate)
        if any(key.startswith("lying") for key in keys):
            clients.append(self._client("lying-another", "ann", "pay"))
        await asyncio.gather(*clients, *(self.agents.keep_calling(*who) for who in self.agents.sessions))

        self.faulty = False
        self.nemesis.calm_down()
        self.note("the faults end")
        if await self._come_to_rest():
            self.mended = True
            for key, caller, body in dict.fromkeys((one.key, one.caller, one.body) for one in self.requests):
                for _ in range(3):  # the first may have to settle a look-up's key
                    if (await self._request(key, caller, body)).code not in ("outcome_pending", "store_unavailable"):
                        break
                    await asyncio.sleep(2)
            await self.agents.repeat_in_the_calm()
            await self._come_to_rest()

    async def _come_to_rest(self):
        give_up = self.loop.now + PATIENCE
        while self.loop.now < give_up:
            self.left = list(self._restless())
            if not self.left:
                return True
            await asyncio.sleep(0.5)
        return False

    def _restless(self):
        for gateway in self.gateways:
            if gateway.dead or gateway.running or gateway.thaws_at > self.loop.now:
                yield "no lease is left", f"{gateway} is still at work"
            elif gateway.engine.leases.to_renew or not gateway.engine.leases.idle:
                yield "no lease is left", f"{gateway} still has a lease or a write"
            elif gateway.upstream.outage.since:
                yield "every outage ends", f"{gateway} still takes the API for down"
        for record in self.records.unsettled():
            meta = decode_meta(record.meta)
            if record.state is State.IN_FLIGHT:
                yield "no lease is left", f"{meta.key} is in flight"
            elif meta.fenced and meta.route != "lying":
                yield "every fenced key settles", f"{meta.key} is unknown"
        down_until = max(self.records.down_until, self.records.leasing_until, self.api.down_until)
        if self.loop.now < down_until or any(execution.running for execution in self.api.executions):
            yield "no lease is left", "the world is not calm"

    async def _client(self, key, caller, body):
        for _ in range(self.rng.randint(1, 4)):
            await asyncio.sleep(self.rng.choice([0, 0.002, 0.1, 1, 3.5]))
            if (await self._request(key, caller, body)).status == 201 and self.rng.random() < 0.7:
                return

    def new_request(self, *what):
        return Request(*what, self.loop.now, not self.faulty, self.loop.create_future())

    async def _request(self, key, caller, body):
        gateway = self.rng.choice(self.gateways)
        if self.nemesis.does("reload"):
            gateway.config = self.rng.choice(self.configs)
        if not self.faulty and (first := self.acted_for(key, caller, body)):  # it need be replayed only under that one
            gateway.config = first.config
        request = self.new_request(f"r{len(self.requests)}", key, caller, body, gateway.config)
        self.requests.append(request)
        self.note(f"{caller} sends {request.id} ({key}, {body}) to {gateway}, under the config {gateway.config!r}")
        if not gateway.dead:
            gateway.accept(request)
            await asyncio.wait([request.over], timeout=self.rng.random() if self.nemesis.does("hang up") else 30)
            self.loop.call_soon(request.leave, context=gateway.context)
        self.note(f"{request.id} gets {request.status} {request.code or request.answer.decode()}")
        return request

    def _operate(self):
        """Lists the unknown keys, checks each in the API, and takes a while to say what it has found."""
        for record in self.records.unsettled(State.UNKNOWN):
            meta, later = decode_meta(record.meta), self.rng.choice([0.01, 1, 3])
            if meta.route not in ROUTES:  # an agent's call or a note, which nobody settles
                continue
            executions = [execution for execution in self.api.executions if execution.sent_key == meta.key]
            acted = [execution for execution in executions if execution.acted]
            own = [one for one in acted if one.request == meta.request_id]
            if self.nemesis.does("erase"):
                self.loop.later(later, self._overrule, meta, record, update_to_erase(record, Sealer()))
            elif not any(one.running for one in executions) and (own or not acted) and not meta.erased:
                response = given(201, [], own[0].body.encode()) if own else None
                update = update_to_settle(record, response, by="operator", sealer=Sealer())
                self.loop.later(later, self._overrule, meta, record, update)
        if self.faulty:
            self.loop.later(1, self._operate)

    def _overrule(self, meta, record, update):
        done = self.records.apply(record.ref, lambda rows: rows.overrule(record, update))
        self.note(f"the operator says {update.change} of {meta.key}", done)
        if done and update.change == "erase":
            self.erased |= {one.id: self.loop.now for one in self.api.executions if one.request == meta.request_id}
