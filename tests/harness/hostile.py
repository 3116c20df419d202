"""Clients and an API that do what real ones have done, and a judge of what came of it.

It reads a config only to learn where a client puts its key and its credentials. It imports nothing from the gateway.
"""

import contextlib
import copy
import gzip
import http.client
import json
import re
import threading
import uuid
from collections import Counter
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import jwt

from tests.harness.calls import call, tool_call
from tests.harness.client import Answer, encode
from tests.harness.issuer import Issuer
from tests.harness.processes import wait_for
from tests.harness.upstream import Upstream

# What a recipe or a preset can say that it gives up. Each is one of the attacks below.
REFRESHED, SECOND_USER, CHANGED = "a refreshed token", "a second user", "a changed body"
FAILED, CUT, RESPELT, MEANT = "a failed answer", "a cut answer", "another spelling", "an equal request that was meant"
OBSERVED = "all protection where it only observes"

# From docs/callers.md: the headers in which one person always has the same value. A client refreshes all others.
LASTING = re.compile(r"(api-?key|(user|tenant|account|customer|org|organization|merchant|workspace|project)-id)$", re.I)
# Where each preset's sender puts an event's id, from docs/configuration.md.
SENDERS = {
    "github": "header:X-GitHub-Delivery", "gitlab": "header:Idempotency-Key", "shopify": "header:X-Shopify-Webhook-Id",
    "stripe": "json:/id", "standard-webhooks": "header:webhook-id", "sns": "header:x-amz-sns-message-id",
    "pubsub": "json:/message/messageId", "cloudevents": ["header:ce-source", "header:ce-id"],
}  # fmt: skip

_JSON, _HTML = ("Content-Type", "application/json"), ("Content-Type", "text/html")
_HALF_DONE = {"data": {"pay": 1}, "errors": [{"extensions": {"code": "UNAUTHENTICATED"}}]}
_NOT_KNOWN = {"errors": [{"extensions": {"code": "PERSISTED_QUERY_NOT_FOUND"}}]}
# Answers that real APIs give after they have acted.
LOOKS_LIKE_A_FAILURE = [
    *((status, b"failed", []) for status in (400, 404, 405, 408, 409, 422, 500, 502, 503, 504)),
    (403, b"", []),
    (409, b"busy", [("Retry-After", "1")]),
    (503, b"busy", [("Retry-After", "1")]),
    (200, b"<p>Thank you</p>", [_HTML]),
    (302, b"", [("Location", "/login")]),
    (200, b"{}", [_JSON, ("X-Dry-Run", "false")]),
    (200, json.dumps(_HALF_DONE).encode(), [_JSON]),
    (200, json.dumps([_NOT_KNOWN, {"data": {"pay": 1}}]).encode(), [_JSON]),
]
# MCP's servers give a 400 or a 404 only before a tool has run. A tool's own errors come under 200.
_OF_A_TOOL = [
    *(answer for answer in LOOKS_LIKE_A_FAILURE if answer[0] not in (400, 404)),
    *({"error": {"code": code, "message": "failed"}} for code in (-32600, -32601, -32602, -32603)),
    {"result": {"content": [{"type": "text", "text": "input_required"}], "isError": True}},
]
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n"
CUTS = [
    b"",
    _HEAD + b'Content-Length: 99\r\n\r\n{"half": "of',
    _HEAD + b'\r\n{"half": "of',
    _HEAD + b'Transfer-Encoding: chunked\r\n\r\nc\r\n{"half": "of\r\n0\r\n\r\n',
    _HEAD + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(b'{"half": "of it"}')[:-9],
]


@dataclass(frozen=True)
class User:
    name: str
    tenant: str = "acme"
    app: str = "shop"  # whose API key it has, where that is not its own


@dataclass(frozen=True)
class Operation:
    """What a user means to happen once."""

    key: str
    user: User = User("ann")
    amount: int = 5
    note: str = field(default_factory=lambda: uuid.uuid4().hex)  # so that no two attacks have equal bodies


class World:
    """An API that counts what it does, with a page that names its user, a fence, a look-up and an issuer."""

    def __init__(self, stack):
        self.api, self.issuer = Upstream().start(), stack.enter_context(Issuer())
        stack.callback(self.api.stop)
        self.api.handler = self._serve
        self.runs, self.misbehaviour, self.whose, self._acted = 0, None, {}, set()
        self.may_answer = threading.Event()
        self.may_answer.set()

    def _serve(self, exchange):
        body = exchange.read()
        if exchange.target.endswith("settle"):
            attempt = json.loads(body)["attempt"]
            return exchange.respond(200, json.dumps({"attempt": attempt, "acted": attempt in self._acted}).encode())
        if exchange.method == "GET":
            return self._say_who(exchange)
        self.runs += 1
        self._acted.add(attempt := exchange.header("Oncegate-Attempt"))
        echo = [("Oncegate-Attempt", attempt)] if attempt else []
        misbehaviour, self.misbehaviour, result = self.misbehaviour, None, {"run": self.runs}
        self.may_answer.wait(60)
        if isinstance(misbehaviour, bytes):
            exchange.send(misbehaviour)
            return exchange.hang_up()
        if b'"jsonrpc"' in body and not isinstance(misbehaviour, tuple):
            response = {"jsonrpc": "2.0", "id": json.loads(body)["id"], **(misbehaviour or {"result": result})}
            misbehaviour = 200, json.dumps(response).encode(), [_JSON]
        status, body, headers = misbehaviour or (201, json.dumps(result).encode(), [_JSON])
        return exchange.respond(status, body, [*headers, *echo, ("Set-Cookie", f"last={self.runs}")])

    def _say_who(self, exchange):
        text = " ".join(value for _, value in exchange.headers)
        if not (name := next((name for secret, name in self.whose.items() if secret in text), None)):
            return exchange.respond(401 if "?" not in exchange.target else 404)
        who = {"id": name, "client_id": name, "user": {"id": name}}
        return exchange.respond(200, json.dumps(who).encode(), [("X-User-Id", name)])

    def credential(self, kind, user, claims):
        """A new one each time."""
        if kind == "jwt":
            claims = {"sub": user.name, "tid": user.tenant, "jti": uuid.uuid4().hex, **claims}
            secret = jwt.encode(claims, self.issuer.key, "RS256", {"kid": self.issuer.key_id})
        else:
            secret = uuid.uuid4().hex
        self.whose[secret] = user.name
        return secret


def as_list(value):
    return [value] if isinstance(value, str) else value


@dataclass
class Client:
    """One that fits a route. Its `credentials` map each field to "opaque", "jwt", "own", "app", "tenant" or "nonce"."""

    world: World
    path: str
    credentials: dict
    method: str = "POST"
    key: list = field(default_factory=lambda: ["header:Idempotency-Key"])
    claims: dict = field(default_factory=dict)
    more: dict = field(default_factory=dict)  # headers that it always sends
    is_sender: bool = False  # of webhooks: an id is an event, whatever else changes
    protocol: str = "http"
    tool: str = ""
    means_repeats: bool = False  # it has no key, and sends an operation again only if it has had no answer
    retry_count: str | None = None
    _sent: Counter = field(default_factory=Counter)
    _tokens: dict = field(default_factory=dict)

    @property
    def has_a_key(self):
        return self.key != ["content"]

    def refresh(self):
        self._tokens.clear()

    def _value(self, source, kind, user):
        lasting = {"own": f"{user.name}-{'k' * 20}", "app": f"{user.app}-{'k' * 20}", "tenant": user.tenant}
        if kind in lasting:
            self.world.whose |= {lasting[kind]: user.name} if kind == "own" else {}
            return lasting[kind]
        if kind == "nonce":
            return uuid.uuid4().hex
        holder = user if kind == "jwt" else user.name  # a tenant is in the token, or else beside it
        if (source, holder) not in self._tokens:
            self._tokens[source, holder] = self.world.credential(kind, user, self.claims)
        return "Bearer " * source.endswith("Authorization") + self._tokens[source, holder]

    def send(self, gateway, operation, path=None, hang_up=False):
        headers, body, query = dict(self.more), {"amount": operation.amount, "note": operation.note}, {}
        cookies, path = [], path or self.path
        if self.protocol != "http":
            body = tool_call(self.tool, **body) if self.tool else call("pay", body)
        if self.retry_count:
            headers[self.retry_count.partition(":")[2]] = self._sent[operation]
            self._sent[operation] += hang_up
        for source, kind in self.credentials.items():
            place, _, name = source.partition(":")
            value = self._value(source, kind, operation.user)
            cookies.append(f"{name}={value}") if place == "cookie" else headers.update({name: value})
        for source in self.key:
            place, _, name = source.partition(":")
            if place == "json":
                *parents, last = name[1:].split("/")
                within = body
                for parent in parents:
                    within = within.setdefault(parent, {})
                within[last] = operation.key
            elif place != "content":
                {"header": headers, "form": body, "query": query}[place][name] = operation.key
        if any(source.startswith("form:") for source in self.key):
            headers["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(body)
        headers |= {"Cookie": "; ".join(cookies)} if cookies else {}
        target = f"{path}?{urlencode(query)}" if query else path
        if hang_up:
            return self._hang_up_on(gateway, encode(self.method, target, headers, body))
        with contextlib.suppress(http.client.IncompleteRead, ConnectionError):
            return gateway.request(self.method, target, headers=headers, body=body)
        return Answer(0, [], b"")

    def _hang_up_on(self, gateway, request):
        world, before = self.world, self.world.runs
        world.may_answer.clear()
        with gateway.wire().send(request):
            wait_for(lambda: world.runs > before)
        gateway.request("GET", "/")  # by then the gateway has seen it
        world.may_answer.set()
        wait_for(lambda: not gateway.metric("in_flight"))


def clients_of(route, world):
    """One for each way in which the route, with its defaults, lets a client send its key."""
    caller, preset = route.get("caller", "credentials"), route.get("preset")
    credentials, claims = {"header:Authorization": "opaque"}, {}
    if isinstance(caller, dict) and "jwt" in caller:
        credentials = {caller["jwt"].get("from", "header:Authorization"): "jwt"}
        claims = {
            short: caller["jwt"][name]
            for short, name in (("iss", "issuer"), ("aud", "audience"))
            if name in caller["jwt"]
        }
    elif caller not in ("credentials", "none") and (not isinstance(caller, dict) or "fields" in caller):
        fields = as_list(caller["fields"] if isinstance(caller, dict) else caller)
        credentials = {name: "own" if LASTING.search(name) else "opaque" for name in fields}
    is_sender = preset not in (None, "mcp")
    if not (claims or is_sender):
        credentials["header:X-Tenant-Id"] = "tenant"
    key = route.get("key") or (SENDERS[preset] if is_sender else "header:Idempotency-Key")
    traits = {
        "is_sender": is_sender,
        "protocol": route.get("protocol", "http"),
        "retry_count": route.get("retry_count"),
    }
    if preset == "mcp":
        key, traits = {"first_of": [key, "content"]}, traits | {"protocol": "mcp", "tool": route["tools"][0]}
    path = re.sub(r"\{[\w-]+\}", "7", route["path"]).replace("**", "pay")
    method = as_list(route.get("methods", "POST"))[0]
    for choice in key["first_of"] if isinstance(key, dict) else [key]:
        if choice != "generated":  # it promises nothing about a client's own retries
            means_repeats = choice == "content" and (preset == "mcp" or "keep_delivered" in route)
            yield Client(
                world, path, credentials, method, as_list(choice), claims, means_repeats=means_repeats, **traits
            )


def _shows(answer, run):
    return bool(re.search(rb'"run": ?%d\b' % run, answer.body))


def _is_a_refusal(answer):
    return answer.status >= 400 or bool(re.search(rb'"isError":true|"error":\{', answer.body))


class Attack:
    """Finds what a gateway gives up to one client."""

    def __init__(self, gateway, client):
        self.gateway, self.client, self.world = gateway, copy.copy(client), client.world
        self.harm = {}

    def _send(self, operation, **options):
        """Its answer, and how often the API acted."""
        before = self.world.runs
        return self.client.send(self.gateway, operation, **options), self.world.runs - before

    def _again(self, name, operation, **options):
        """The same operation once more, which must not run."""
        answer, runs = self._send(operation, **options)
        if runs:
            self.harm[name] = f"it ran twice: {operation} {options}"
        return answer

    def _another(self, name, operation, first):
        """Another operation under the same key. It may run or be refused, but not be answered with the first one's."""
        answer, runs = self._send(operation)
        if _shows(answer, first) or not (runs or _is_a_refusal(answer)):
            self.harm[name] = f"it leaked, or was dropped with a success: {operation} got {answer}"

    def _begin(self, random, misbehaviour=None):
        """The operation, and the number of its run."""
        operation = Operation(str(uuid.uuid4()) if random else f"order-{uuid.uuid4().int % 10**12}")
        self.world.misbehaviour = misbehaviour
        first, runs = self._send(operation, hang_up=self.client.means_repeats)
        assert runs == 1, f"the first request did not run: {first}"
        return operation, self.world.runs

    def run(self):
        """By the name of each attack that did harm, one example."""
        for random in (True, False):
            self._as_other_people(random)
            self._as_the_same_person(random)
        for answer in _OF_A_TOOL if self.client.tool else LOOKS_LIKE_A_FAILURE:
            operation, _ = self._begin(True, answer)
            self._again(FAILED, operation)
        for cut in CUTS:
            operation, _ = self._begin(True, cut)
            if (retry := self._again(CUT, operation)).replayed and retry.body:
                self.harm[CUT] = f"half an answer was replayed: {retry}"
        return self.harm

    def _as_other_people(self, random):
        operation, first = self._begin(random)
        if self.client.is_sender:  # anyone may name an event, and learns nothing of it
            answer = self._again(SECOND_USER, replace(operation, user=User("bob")))
            if _shows(answer, first):
                self.harm[SECOND_USER] = f"it leaked: {answer}"
            return
        self._another(SECOND_USER, replace(operation, user=User("bob")), first)
        if {"tenant", "jwt"} & set(self.client.credentials.values()):
            self._another(SECOND_USER, replace(operation, user=User("ann", "globex")), first)

    def _as_the_same_person(self, random):
        client = self.client
        operation, first = self._begin(random)
        if not client.has_a_key:
            self._another(CHANGED, replace(operation, amount=6), first)
            if client.means_repeats:
                self._again(FAILED, operation)  # now it has its answer
            self._another(MEANT, operation, first)
            operation, _ = self._begin(random)
        elif client.is_sender and "header:ce-id" not in client.key:
            self._again(CHANGED, replace(operation, amount=6))  # a redelivery's envelope may differ
        else:
            self._another(CHANGED, replace(operation, amount=6), first)
        if client.has_a_key:  # without one, another spelling is another request
            for path in (client.path.upper(), client.path.title(), f"{client.path};jsessionid=1", f"/{client.path}/"):
                self._again(RESPELT, operation, path=path)
        client.refresh()
        self._again(REFRESHED, operation)

    def honest_retry(self, *, refreshed):
        """Whether it gets the first response."""
        outcomes = Counter()
        for random in (True, False):
            operation, first = self._begin(random)
            if refreshed:
                self.client.refresh()
            answer, _ = self._send(operation)
            outcomes[answer.replayed and answer.status < 300 and (_shows(answer, first) or not answer.body)] += 1
        return not outcomes[False]
