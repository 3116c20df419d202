"""The Model Context Protocol over Streamable HTTP. Only calls of the named tools are protected."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from gateway.core.calls import Call, Cancellation, Compared, Retold
from gateway.core.digest import digest
from gateway.core.errors.messages import time_of
from gateway.core.http.request import Request
from gateway.core.identity import documents
from gateway.core.life import Outcome
from gateway.core.problems import Problem
from gateway.core.protocols import event_streams, words_for_models
from gateway.core.protocols.json_rpc import (
    JsonRpc,
    JsonRpcCall,
    Members,
    messages_in,
    refuse_other_readings,
    responses_in,
)
from gateway.core.records import StoredResponse

SESSION = b"mcp-session-id"
_TOOL_CALL, _CANCELLED = "tools/call", "notifications/cancelled"
_PARAMS = frozenset(("name", "arguments", "_meta"))
_MAX_NAME = 128
# From this revision on, every result says of which type it is.
_TYPED_RESULTS = b"2026-07-28"
# The rounds in which a server asks for input are all one call.
_OF_A_ROUND = ("requestState", "inputResponses")
# These members of `_meta` are new in each call. Claude Code, Codex and VS Code add the last three.
_OF_AN_ATTEMPT = frozenset((
    "progressToken", "traceparent", "tracestate", "baggage", "sentry-trace",
    "claudecode/toolUseId", "x-codex-turn-metadata", "vscode.requestId",
))  # fmt: skip
# Others may be too. In the key they would let a retry run again, so they can only get it refused.
_PERHAPS_OF_AN_ATTEMPT = re.compile(r"(call|use|request|turn|message|invocation|span)[-_.]?id|trace|time|nonce", re.I)
_TIMED_OUT = re.compile(r"time[ds]?[ -]?out|deadline", re.IGNORECASE)
_decode_members = msgspec.json.Decoder(Members).decode


@dataclass(frozen=True)
class Mcp(JsonRpc):
    tools: tuple[str, ...]  # shell-style patterns

    reads_everything = True

    @cached_property
    def _names(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.tools)), re.IGNORECASE)

    def read(self, request: Request, message: Any, client: Callable[[], object]) -> Call:
        messages = messages_in(message)
        call = McpCall(messages, is_batch=message is messages)
        revision = request.fields.get(b"mcp-protocol-version", [b""])[0].strip()
        call.types_results = revision >= _TYPED_RESULTS
        tools = [_tool_of(one) for one in messages if one.get("method", "").casefold() == _TOOL_CALL]
        call.calls_a_tool = bool(tools) and not call.is_batch
        if tool := next((name for name in tools if self._names.match(name.strip())), None):
            call.is_protected, call.tool = True, tool[:_MAX_NAME]
            if call.is_batch or call.ids in ((), (b"null",)):
                why = "must be called alone, and not in a batch" if call.is_batch else "must be called with an id"
                call.problem = Problem("bad_request", f"The tool {call.tool!a} {why}. Nothing was run.")
            else:
                call.listener, call.has_a_new_id = _listener(request, client, call.ids[0]), SESSION in request.fields
                call.takes_a_stream = any(event_streams.MEDIA_TYPE in one for one in request.fields.get(b"accept", ()))
        elif not call.is_batch and message.get("method") == _CANCELLED:
            call.cancels = _cancellation(request, client, message.get("params"))
        return call

    def compared(self, message: Any) -> Compared:
        params = message["params"]
        for name in _OF_A_ROUND:
            params.pop(name, None)
        params["arguments"], meta = params.get("arguments") or {}, params.pop("_meta", None)
        if not isinstance(meta, dict):
            return Compared(params, params)
        kept = {name: value for name, value in meta.items() if name not in _OF_AN_ATTEMPT}
        sure = {name: value for name, value in kept.items() if not _PERHAPS_OF_AN_ATTEMPT.search(name)}
        in_key = params | {"_meta": sure} if sure else params
        return Compared(in_key, in_key if len(sure) == len(kept) else params | {"_meta": kept})


def _tool_of(message: dict[str, Any]) -> str:
    params = message.get("params")
    if isinstance(params, dict):
        refuse_other_readings(params, _PARAMS)
        if isinstance(name := params.get("name"), str) and name:
            return name.encode(errors="replace").decode()
    raise ValueError("a tool call has `params`, with the tool's `name`")


def _listener(request: Request, client: Callable[[], object], call_id: bytes) -> bytes:
    """Ids start again in each session. Without sessions, only its credentials tell a client from others."""
    return digest(request.fields.get(SESSION) or client(), call_id)


def _cancellation(request: Request, client: Callable[[], object], params: Any) -> Cancellation | None:
    if not isinstance(params, dict) or not isinstance(params.get("requestId"), str | int | msgspec.Raw):
        return None
    listener, reason = _listener(request, client, documents.encode(params["requestId"])), params.get("reason")
    timed_out = isinstance(reason, str) and bool(_TIMED_OUT.search(reason))
    return Cancellation(listener, timed_out, is_certain=SESSION in request.fields)


class McpCall(JsonRpcCall):
    is_protected = calls_a_tool = types_results = False
    # Some clients give up after 5 s by default, and a result needs a moment to reach them.
    patience, twin_window = 4.5, 2.0
    # The retry may belong to another session.
    not_replayed = JsonRpcCall.not_replayed | {SESSION}

    def outcome_of(self, response: Members) -> Outcome:
        """A server that asks for input has not acted yet, and is called again with it."""
        result = response.get("result")
        asks = result and b"input_required" in bytes(result) and _members(result).get("resultType")
        return Outcome.NOT_ACTED if asks and bytes(asks) == b'"input_required"' else Outcome.ACTED

    def is_a_promise(self, lines: bytes, body: bytes) -> bool:
        return b'"taskId"' in body and any(_task_of(_members(one.get("result"))) for one in responses_in(lines, body))

    def retell(self, response: StoredResponse, about: Retold, *, as_event: bool) -> StoredResponse:
        retold = super().retell(response, about, as_event=as_event)
        if retold is response:  # as an operator may give it, with no JSON-RPC around it
            text = {"type": "text", "text": (response.body or b"").decode(errors="replace")}
            result = {"content": [text], "isError": response.status >= 400}
            body = documents.encode({"jsonrpc": "2.0", "id": 0, "result": result})
            wrapped = StoredResponse(200, b"Content-Type: application/json\r\n", body)
            return super().retell(wrapped, about, as_event=as_event)
        return StoredResponse(200, retold.lines, retold.body)  # any other status can end a client's session

    def retold(self, response: Members, about: Retold) -> dict[str, Any]:
        notice = words_for_models.about_a_replay(about) if about.from_content else None
        if "result" not in response:
            error: dict[str, Any] = _members(response["error"])
            if notice and bytes(error.get("message", b""))[:1] == b'"':
                error["message"] = msgspec.Raw(msgspec.json.encode(f"{notice} ")[:-1] + bytes(error["message"])[1:])
            return response | {"error": error} if error else response
        result: dict[str, Any] = _members(response["result"])
        if about.was_likely_read and (task := _task_of(result)):
            result = {
                "content": [{"type": "text", "text": words_for_models.about_a_task(about, task)}],
                "isError": True,
            }
        elif notice and bytes(result.get("content", b""))[:1] == b"[":
            items = msgspec.json.decode(result["content"], type=list[msgspec.Raw])
            result["content"] = [{"type": "text", "text": notice}, *items]
            # Many apps show a model only the structured result, unless it is an error. Clients of this revision hang
            # up when they give up, so this call is nearly sure to be meant, and must not look as if it had run.
            if about.was_likely_read and self.types_results and "structuredContent" in result:
                result["isError"] = True
        said = {"ranAt": time_of(about.ran_at), "runsAgain": about.runs_again_in is not None}
        result["_meta"] = _members(result.get("_meta")) | {"oncegate/replay": said}
        return response | {"result": self._typed(result)}

    def refused(self, problem: Problem, request_id: str) -> dict[str, Any]:
        """As a tool's result, because a model sees those, and often not errors."""
        if not self.calls_a_tool:
            return super().refused(problem, request_id)
        text, ran = words_for_models.about_a_refusal(problem)
        said = {"code": problem.code, "ran": ran, "retry": problem.retry, "requestId": request_id}
        said |= {"heldUntil": time_of(problem.held_until)} if problem.held_until else {}
        result = {"content": [{"type": "text", "text": text}], "isError": True, "_meta": {"oncegate/refusal": said}}
        return {"result": self._typed(result)}

    def _typed(self, result: dict[str, Any]) -> dict[str, Any]:
        return result | {"resultType": "complete"} if self.types_results and "resultType" not in result else result


def _task_of(result: Members) -> str:
    """Its id as JSON, if the result is a task's handle. The revision 2025-11-25 has it one level down."""
    task = result.get("taskId") or _members(result.get("task")).get("taskId")
    return bytes(task).decode(errors="replace") if task and "content" not in result else ""


def _members(value: msgspec.Raw | None) -> Members:
    """Empty unless it is an object."""
    return _decode_members(value) if value and bytes(value)[:1] == b"{" else {}
