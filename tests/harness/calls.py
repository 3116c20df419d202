"""JSON-RPC and MCP on the wire, written by hand: a client's messages, and a server for tests/harness/upstream.py."""

import itertools
import json
import re

ANN, BOB = ({"Authorization": f"Bearer the-token-of-{name}"} for name in ("ann", "bob"))
ACCEPT = {"Accept": "application/json, text/event-stream"}
JSON = [("Content-Type", "application/json")]
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"

_ids = itertools.count(1)


def call(method="pay", params=None, id=None):
    return {"jsonrpc": "2.0", "id": next(_ids) if id is None else id, "method": method, "params": params or {}}


def tool_call(name="create_order", id=None, meta=None, **arguments):
    return call("tools/call", {"name": name, "arguments": arguments, **({"_meta": meta} if meta else {})}, id)


def cancellation(cancelled, reason):
    params = {"requestId": cancelled["id"], "reason": reason}
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(message, id=None):
    return (f"id: {id}\n" if id else "").encode() + f"event: message\ndata: {json.dumps(message)}\n\n".encode()


def messages_in(answer):
    if "event-stream" not in answer.header("Content-Type"):
        return [answer.json]
    return [json.loads(data) for data in re.findall(rb"(?m)^data: (.+)", answer.body)]


def result_of(answer):
    assert answer.status == 200, answer
    return messages_in(answer)[-1]["result"]


def texts(answer):
    return [item["text"] for item in result_of(answer)["content"]]


def refusal_in(answer):
    """The code of the gateway's own result, if it is one."""
    return result_of(answer).get("_meta", {}).get("oncegate/refusal", {}).get("code")


class Server:
    """Numbers its runs. An argument `hold` makes it wait for the upstream's gate, and `drop` makes it hang up."""

    def __init__(self, upstream, streams=False):
        self.upstream, self.streams = upstream, streams
        self.runs, self.notifications = [], []
        upstream.handler = self

    def __call__(self, exchange):
        message = json.loads(exchange.read() or "{}")
        if not isinstance(message, list) and "id" not in message:
            self.notifications.append(message)
            return exchange.respond(202)
        self.runs.append(message)
        result = {"content": [{"type": "text", "text": f"run {len(self.runs)}"}]}
        if isinstance(message, list):  # in any order, as the specification allows
            answer = [{"jsonrpc": "2.0", "id": one["id"], "result": one["method"]} for one in message if "id" in one]
            return exchange.respond(200, json.dumps(answer[::-1]).encode(), JSON)
        if self.streams:
            exchange.send(STREAM + chunk(event({"jsonrpc": "2.0", "method": "notifications/progress"})))
        arguments = message["params"].get("arguments", {})
        if arguments.get("hold"):
            self.upstream.gate.wait(120)
        if arguments.get("drop"):
            exchange.hang_up()
        answer = {"jsonrpc": "2.0", "id": message["id"], "result": result}
        if self.streams:
            return exchange.send(chunk(event(answer, id=len(self.runs))) + chunk(b""))
        return exchange.respond(200, json.dumps(answer).encode(), [*JSON, ("Mcp-Session-Id", "of-the-first")])
