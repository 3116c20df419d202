"""The key commands over HTTP."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, get_args

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from gateway.admin import bulk
from gateway.admin.filters import Filter, parse_filter
from gateway.admin.key_files import MAX_SIZE, response_in
from gateway.admin.records import MAX_RESOLUTION, Action, Audit, KeyAdmin
from gateway.admin.searching import Searches
from gateway.admin.views import Declined, View, view
from gateway.core.life import State
from gateway.telemetry.log import Log, event


class _AnyKey(PathConvertor):
    regex = "(?s:.+)"  # a key from a body may hold slashes and line breaks


register_url_convertor("key", _AnyKey())


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    key: str | None = None  # for keys that can't stand in a path, such as ".."
    id: str | None = None
    revision: str | None = None
    state: State | None = None
    status: str | None = None
    route: str | None = None
    path: str | None = None
    since: str | None = None
    until: str | None = None
    label: str | None = None  # it may be repeated
    caller: str | None = None
    after: str | None = None
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 100
    confirm: int | None = None
    replace: bool = False


def key_routes(keys: KeyAdmin, searches: Searches, log: Log) -> list[Route]:
    def auditor(request: Request) -> Audit:
        async def audit(message: str, fields: View) -> None:
            event("audit", message, by=f"admin port, from {request.client.host if request.client else '?'}", **fields)
            await log.write_out()

        return audit

    async def read(request: Request) -> Response:
        query = _query(request)
        if (key := request.path_params.get("key", query.key)) is not None:
            return JSONResponse({"records": await keys.show(key, query.id)})
        wanted = _filter(request)
        if query.after or wanted.state in (State.UNKNOWN, State.IN_FLIGHT):
            page = await keys.page(wanted, after=query.after or "start", limit=query.limit)
            paging = {"more": bool(page.following), "next": page.following, "total": page.total}
            return JSONResponse({"records": list(map(view, page.records)), **paging})
        records: list[View] = []
        async with contextlib.aclosing(keys.search(wanted)) as found:
            async for record in found:
                if len(records) == query.limit:
                    return JSONResponse({"records": records, "more": True})
                records.append(view(record))
        return JSONResponse({"records": records, "more": False})

    async def search(request: Request) -> Response:
        lines = searches.run(_filter(request), _query(request).limit)
        return StreamingResponse(lines, headers={"X-Accel-Buffering": "no"}, media_type="application/jsonl")

    async def change_one(action: Action, request: Request) -> Response:
        query, key = _query(request), request.query_params.get("key") or request.path_params["key"]
        # With room for base64 and escapes.
        response = response_in(await _body(request, 2 * MAX_RESOLUTION)) if action == "resolve" else None
        record = await keys.pick(action, key, record_id=query.id, seen=query.revision, replace=query.replace)
        result = await keys.change(action, record, response=response, audit=auditor(request))
        if action == "erase" and (warning := await keys.scrub()):
            result["warning"] = warning
        return JSONResponse(result)

    async def change_many(action: Action, request: Request) -> Response:
        query, wanted, lines = _query(request), _filter(request), await _body(request, MAX_SIZE)
        if query.key or query.id or (wanted != Filter() and (lines or action == "resolve")):
            raise Declined("invalid", "Send either filters or JSON lines; to resolve, send lines")
        by_lines = lines or action == "resolve"
        plan = await (
            bulk.plan_from_file(keys, action, lines, replacing=query.replace)
            if by_lines
            else bulk.plan_by_filter(keys, action, wanted)
        )
        if query.confirm is None:
            return JSONResponse(plan.summary())
        if query.confirm != len(plan.changes):
            raise Declined("conflict", f"That would change {len(plan.changes)} records, and not {query.confirm}")
        return StreamingResponse(_progress(keys, plan, auditor(request)), media_type="application/jsonl")

    async def marks(_: Request) -> Response:
        return JSONResponse({"marks": await keys.marks()})

    async def clear(request: Request) -> Response:
        await keys.clear_mark(_query(request).route or "", auditor(request))
        return JSONResponse({"cleared": True})

    actions = get_args(Action)
    return [
        Route("/fence", marks),
        Route("/fence/clear", clear, methods=["POST"]),
        Route("/search", search),
        Route("/keys", read),
        Route("/keys/{key:key}", read),
        *(Route(f"/keys/{{key:key}}/{name}", partial(change_one, name), methods=["POST"]) for name in actions),
        *(Route(f"/bulk/{name}", partial(change_many, name), methods=["POST"]) for name in actions),
    ]


async def _progress(keys: KeyAdmin, plan: bulk.Plan, audit: Audit) -> AsyncIterator[bytes]:
    async for changed in bulk.carry_out(keys, plan, audit):
        yield msgspec.json.encode({"changed": changed, "count": len(plan.changes)}) + b"\n"
    failure = {"error": "in_doubt" if plan.in_doubt else "store_unavailable", "detail": plan.failure}
    yield msgspec.json.encode(plan.result() | {"done": not plan.failure} | (failure if plan.failure else {})) + b"\n"


def _query(request: Request) -> _Query:
    try:
        return msgspec.convert(dict(request.query_params), _Query, strict=False)
    except msgspec.ValidationError as error:
        raise Declined("invalid", f"The query is not valid: {error}") from None


def _filter(request: Request) -> Filter:
    query, labels = _query(request), request.query_params.getlist("label")
    return parse_filter(
        state=query.state, route=query.route, status=query.status, path=query.path, since=query.since,
        until=query.until, labels=labels, caller=query.caller,
    )  # fmt: skip


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise Declined("invalid", f"This request's body may have at most {limit:,} bytes")
    return bytes(body)
