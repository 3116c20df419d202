"""Looks an operation up in the API, with its own client's credentials."""

import httpx

from gateway.core.callers.on_behalf import own_headers
from gateway.core.settling import Given, LookupRule, NotActed, read_lookup_answer
from gateway.engine.fence import Unanswered
from gateway.engine.keyed import KeyedRequest
from gateway.http.client.transport import fetch

_TIMEOUT = 10.0


async def look_up(keyed: KeyedRequest, rule: LookupRule, url: str) -> Given | NotActed:
    request, server = keyed.request, keyed.lookup_server
    assert server
    headers = [
        (b"host", server.host_for(request.host_header)),
        *own_headers(request, keyed.rules.caller),
        (b"accept", b"application/json"),
        (b"cache-control", b"no-cache"),
    ]
    try:
        question = httpx.Request("GET", server.prefix + url, headers=headers)
        answer = await fetch(server, question, seconds=_TIMEOUT, limit=keyed.rules.max_described_size)
        return read_lookup_answer(answer.status, answer.body, rule)
    except (httpx.HTTPError, ValueError) as error:
        raise Unanswered(str(error)) from None
