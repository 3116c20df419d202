"""The key commands over HTTP."""

import contextlib
from collections.abc import Callable
from typing import Annotated

import msgspec
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from gateway.admin.records import MAX_RESOLUTION, Declined, KeyAdmin, View, resolution
from gateway.core.life import State
from gateway.core.settling import Described
from gateway.telemetry.log import event


class _AnyKey(PathConvertor):
    regex = "(?s:.+)"  # a key from a body may hold slashes and line breaks


register_url_convertor("key", _AnyKey())


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    key: str | None = None  # for keys that can't stand in a path, such as ".."
    id: str | None = None
    state: State | None = None
    status: int | None = None
    route: str | None = None
    label: str | None = None  # it may be repeated
    limit: Annotated[int, msgspec.Meta(ge=1, le=10_000)] = 100


class _Answer(Described, forbid_unknown_fields=True):
    pass


def key_routes(keys: KeyAdmin) -> list[Route]:
    async def read(request: Request) -> JSONResponse:
        query = _query(request)
        if (key := request.path_params.get("key", query.key)) is not None:
            return JSONResponse({"records": await keys.show(key, query.id)})
        records: list[View] = []
        labels = request.query_params.getlist("label")
        search = keys.search(query.state, status=query.status, route=query.route, labels=labels)
        async with contextlib.aclosing(search) as found:
            async for record in found:
                if len(records) == query.limit:
                    return JSONResponse({"records": records, "more": True})
                records.append(record)
        return JSONResponse({"records": records, "more": False})

    async def release(request: Request) -> JSONResponse:
        record = await keys.pick(request.path_params["key"], _query(request).id, resolving=False)
        return JSONResponse(await keys.change(record, None, _auditor(request)))

    async def resolve(request: Request) -> JSONResponse:
        try:
            status, headers, body = msgspec.json.decode(await _body(request), type=_Answer).response()
        except (msgspec.DecodeError, ValueError) as error:
            raise Declined(
                "invalid", f'Send {{"status": 201, "headers": ["Name: value"], "body": "..."}}: {error}'
            ) from None
        response = resolution(status, headers, body or b"")
        record = await keys.pick(request.path_params["key"], _query(request).id, resolving=True)
        return JSONResponse(await keys.change(record, response, _auditor(request)))

    async def marks(_: Request) -> JSONResponse:
        return JSONResponse({"marks": await keys.marks()})

    async def clear(request: Request) -> JSONResponse:
        await keys.clear_mark(_query(request).route or "", _auditor(request))
        return JSONResponse({"cleared": True})

    return [
        Route("/fence", marks),
        Route("/fence/clear", clear, methods=["POST"]),
        Route("/keys", read),
        Route("/keys/{key:key}", read),
        Route("/keys/{key:key}/release", release, methods=["POST"]),
        Route("/keys/{key:key}/resolve", resolve, methods=["POST"]),
    ]


def _query(request: Request) -> _Query:
    try:
        return msgspec.convert(dict(request.query_params), _Query, strict=False)
    except msgspec.ValidationError as error:
        raise Declined("invalid", f"The query is not valid: {error}") from None


async def _body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > 2 * MAX_RESOLUTION:  # room for base64 and escapes
            raise Declined("invalid", f"The body may have at most {MAX_RESOLUTION:,} bytes")
    return body


def _auditor(request: Request) -> Callable[[str, View], None]:
    by = f"admin port, from {request.client.host if request.client else 'nowhere'}"
    return lambda message, fields: event("audit", message, by=by, **fields)
