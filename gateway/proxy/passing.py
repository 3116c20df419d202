"""Unprotected requests: streamed both ways, and never near the store."""

import logging
from time import monotonic

from gateway.engine import answers
from gateway.engine.call import Call
from gateway.engine.relay import stream
from gateway.proxy.upload import ClientLeft, Upload
from gateway.telemetry.log import event
from gateway.upstream.connection import Framing
from gateway.upstream.errors import MaybeSent, NotSent
from gateway.upstream.reply import Reply

_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_FRAMING_HEADERS = {"length": None, "chunked": [(b"Transfer-Encoding", b"chunked")], "tunnel": _UPGRADE}


async def pass_through(call: Call, upload: Upload, observed: list[Reply] | None = None) -> None:
    """An observer gets the reply in `observed`, and hears its head even if the client leaves."""
    client = call.client
    started = monotonic()
    reply: Reply | None = None

    def on_start(live: Reply) -> None:
        nonlocal reply
        reply = live
        if observed is None:
            client.on_leave = live.abort
        else:
            observed[:] = [live]

    try:
        framing: Framing = "tunnel" if client.websocket else "chunked" if call.request.chunked else "length"
        body = upload.chunks() if client.websocket else await upload.to_forward()
        head = call.upstream_head(_FRAMING_HEADERS[framing])
        reply = await call.origin.transport.exchange(head, body, framing, call.rules.timeout, on_start)
        if not reply.status:
            raise answers.unprotected("upstream_timeout", call.method)
        call.outcome = "passed"
        client.on_leave = reply.abort
        await call.start(reply.status, reply.headers + _UPGRADE if reply.status == 101 else reply.headers)
        await stream(call, reply)
    except NotSent as error:
        event("upstream_error", str(error), logging.WARNING, request_id=call.request_id)
        raise answers.unreachable() from None
    except MaybeSent as error:
        if client.gone or call.status == 101:
            raise ClientLeft from None
        event("upstream_error", f"No whole response: {error}", logging.WARNING, request_id=call.request_id)
        raise answers.unprotected("outcome_unknown", call.method) from None
    finally:
        client.on_leave = None
        call.upstream = monotonic() - started
        if reply:
            reply.abort()
