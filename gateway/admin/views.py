"""Records as operators see them, and the refusal of what they ask."""

import base64
from typing import Any

from gateway.core.digest import digest
from gateway.core.http.headers import no_content, values_of
from gateway.core.identity.content import unzip
from gateway.core.life import State
from gateway.core.records import SETTLED_BY, Meta, Record, StoredResponse
from gateway.store.contract import Unreadable
from gateway.store.encoding import decode_meta
from gateway.telemetry.log import timestamp

View = dict[str, Any]

UNREADABLE = Meta(key="(unreadable)", route="", method="", path="", request_id="", ttl=0)
_MAX_UNZIPPED = 8 * 1024 * 1024


class Declined(Exception):
    """Nothing was changed. `code` is not_found, ambiguous, conflict or invalid."""

    def __init__(self, code: str, message: str, records: list[Record] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.records = [view(record) for record in records or ()]

    def document(self) -> View:
        return {"error": self.code, "detail": str(self), "records": self.records}


class InDoubt(Exception):
    """A change may have been written, or may still be."""

    def __init__(self, change: View, reason: str) -> None:
        verb = f"{change['action'].removesuffix('e')}ed"
        super().__init__(f"It may or may not have been {verb}, since the store did not confirm that: {reason}")
        self.change = change

    def document(self) -> View:
        return {"error": "in_doubt", "detail": str(self), **self.change}


def meta_of(record: Record) -> Meta:
    try:
        return decode_meta(record.meta)
    except Unreadable:
        return UNREADABLE


def revision(record: Record) -> str:
    """It changes with each attempt and each state, so a decision about one can't be applied to another."""
    since = None if record.state is State.IN_FLIGHT else int(record.since)
    return digest(record.token, record.state.value, since)[:6].hex()


def view(record: Record) -> View:
    meta = meta_of(record)
    return {
        "key": meta.key,
        "id": record.ref.id.hex(),
        "revision": revision(record),
        "state": "unreadable" if meta is UNREADABLE else record.state.value,
        "status": record.status or None,
        "original_status": record.status or None if record.state is State.UNKNOWN else None,
        "route": meta.route,
        "method": meta.method,
        "path": meta.path,
        "caller": meta.caller.hex() or None,
        "request_id": meta.request_id,
        "created": timestamp(int(record.created)),
        "since": timestamp(int(record.since)),
        "expires": timestamp(int(record.expires)) if record.expires else None,
        "resolved_by_operator": SETTLED_BY.get(record.token) == "operator",
        "settled_by": SETTLED_BY.get(record.token),
        "attempt": (meta.erased_token or record.token).hex()
        if meta.fenced and record.token not in SETTLED_BY
        else None,
        "settles": "fence" if meta.fenced else "lookup" if meta.lookup_digest else None,
        "labels": meta.labels,
        "erased": meta.erased,
        "history": [
            {
                "released": timestamp(one.at),
                "by": one.by,
                "was": one.was,
                "status": one.status or None,
                "request_id": one.request_id,
            }
            for one in meta.history
        ],
    }


def response_view(response: StoredResponse) -> View:
    headers = response.headers
    texts = [[part.decode(errors="backslashreplace") for part in header] for header in headers]
    shown: View = {"status": response.status, "headers": texts, "stored": response.body is not None}
    if response.body is None:
        return shown
    shown["status_only"] = not response.body and headers == no_content(response.status)
    try:
        shown["body"] = response.body.decode()
    except UnicodeError:
        shown["body_base64"] = base64.b64encode(response.body).decode()
        if values_of(headers, b"content-encoding") and (plain := unzip(response.body, _MAX_UNZIPPED)):
            shown["unzipped_body"] = plain.decode(errors="replace")
    return shown
