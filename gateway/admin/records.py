"""What an operator can do with a key. The commands and the admin port both come here."""

import asyncio
import base64
from collections.abc import AsyncGenerator, Callable
from typing import Any

from gateway.config.schema import StoreSettings
from gateway.core.digest import key_digest
from gateway.core.headers import Headers
from gateway.core.life import State
from gateway.core.settling import SETTLED_BY, Given, given
from gateway.engine.settling.marks import Marks
from gateway.engine.settling.settler import completion_for
from gateway.store.contract import Record, Store, Unreadable
from gateway.store.encoding import Meta, Response, Sealer, decode_meta
from gateway.telemetry.log import timestamp

View = dict[str, Any]

MAX_RESOLUTION = 8 * 1024 * 1024


class Declined(Exception):
    """Nothing was changed. `code` is not_found, ambiguous, conflict or invalid."""

    def __init__(self, code: str, message: str, records: list[Record] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.records = [view(record) for record in records or ()]

    def document(self) -> View:
        return {"error": self.code, "detail": str(self), "records": self.records}


class KeyAdmin:
    def __init__(self, store: Store, settings: StoreSettings) -> None:
        self._store = store
        self._namespace = settings.namespace
        self._sealer = Sealer(settings.encryption_keys)
        self._marks = Marks(store, settings.namespace)

    async def search(
        self, state: State | None, *, status: int | None, route: str | None, labels: list[str]
    ) -> AsyncGenerator[View, None]:
        if not all("=" in label for label in labels):
            raise Declined("invalid", "Write a label as name=value")
        pairs = {label.partition("=")[::2] for label in labels}

        def wanted(record: Record) -> bool:
            return (
                state in (None, record.state)
                and status in (None, record.status)
                and (route is None or _meta(record).route == route)
                and (not pairs or pairs <= _meta(record).labels.items())
            )

        lapsed = []
        async for record in self._store.scan(self._namespace, state):
            if record.grace:
                lapsed.append(record)
            elif wanted(record):
                yield view(record)
        for record in await self._after_grace(lapsed):
            if wanted(record):
                yield view(record)

    async def show(self, key: str, record_id: str | None) -> list[View]:
        """The stored response comes too, if one record is meant."""
        records = await self._find(key, record_id)
        views = [view(record) for record in records]
        if (
            len(records) == 1
            and records[0].state is State.COMPLETED
            and (found := await self._store.load(records[0].ref))
        ):
            try:
                views[0]["response"] = _response_view(self._sealer.open(found[1], found[0].ref, found[0].fingerprint))
            except Unreadable as error:
                views[0]["response_error"] = str(error)
        return views

    async def pick(self, key: str, record_id: str | None, resolving: bool) -> Record:
        """The one record that a change would apply to."""
        record, *others = await self._find(key, record_id)
        if others:
            message = f"{len(others) + 1} records have this key, for different callers or paths. Pick one by its id"
            raise Declined("ambiguous", message, [record, *others])
        if record.state is State.IN_FLIGHT:
            raise Declined("conflict", "The key is in flight: its owner is alive, and still renews its lease", [record])
        if resolving and _meta(record) is _UNREADABLE:
            raise Declined("conflict", "The record is damaged, or from a newer Oncegate. It can only be released")
        if resolving and record.state is State.COMPLETED:
            raise Declined(
                "conflict", "The key has a stored response already. Only an unknown key can be resolved", [record]
            )
        return record

    async def change(self, record: Record, response: Given | None, audit: Callable[[str, View], None]) -> View:
        """Resolves the record with `response`, or releases it. Either way its old owner's token stops working."""
        completion = response and completion_for(record, response, by="operator", sealer=self._sealer)
        if not await self._store.overrule(record, completion):
            raise Declined("conflict", "The record has changed just now; its owner may have turned up. Look again")
        before = view(record)
        result = {
            "action": "resolve" if response else "release", "key": before["key"], "id": before["id"],
            "route": before["route"], "was": before["state"], "status": response.status if response else None,
        }  # fmt: skip
        audit(f"An operator {result['action']}d a key", result)
        return result

    async def marks(self) -> list[View]:
        views = map(view, (await self._marks.find()).values())
        return [{name: one[name] for name in ("route", "since", "method", "path", "request_id")} for one in views]

    async def clear_mark(self, route: str, audit: Callable[[str, View], None]) -> None:
        mark = (await self._marks.find()).get(route)
        if mark is None:
            raise Declined("not_found", "No route of this name is marked")
        if not await self._marks.clear(mark):
            raise Declined("conflict", "The mark has been set again just now")
        audit("An operator cleared a route's mark", {"action": "clear", "route": route})

    async def _find(self, key: str, record_id: str | None) -> list[Record]:
        records = await self._store.find(self._namespace, key_digest(key))
        records = [record for record in records if record_id in (None, record.ref.id.hex())]
        records = [*(r for r in records if not r.grace), *await self._after_grace([r for r in records if r.grace])]
        if not records:
            raise Declined(
                "not_found",
                f"No record has this key{' and id' if record_id else ''} in the namespace {self._namespace!r}. "
                "Its request never came, was released (it did not run), was not protected, or has expired",
            )
        return sorted(records, key=lambda record: record.created)

    async def _after_grace(self, lapsed: list[Record]) -> list[Record]:
        """An owner whose lease has lapsed gets its half lease to turn up, before anyone is told that it has gone."""
        if lapsed:
            await asyncio.sleep(max(record.grace for record in lapsed) / 1000 + 0.01)
        return [found[0] for record in lapsed if (found := await self._store.load(record.ref))]


def resolution(status: int, headers: Headers, body: bytes) -> Given:
    if len(body) > MAX_RESOLUTION:
        raise Declined("invalid", f"The body may have at most {MAX_RESOLUTION:,} bytes")
    try:
        return given(status, headers, body)
    except ValueError as error:
        raise Declined("invalid", str(error)) from None


_UNREADABLE = Meta(key="(unreadable)", route="", method="", path="", request_id="", ttl=0)


def _meta(record: Record) -> Meta:
    try:
        return decode_meta(record.meta)
    except Unreadable:
        return _UNREADABLE


def view(record: Record) -> View:
    meta = _meta(record)
    return {
        "key": meta.key,
        "id": record.ref.id.hex(),
        "state": "unreadable" if meta is _UNREADABLE else record.state.value,
        "status": record.status or None,
        "original_status": record.status or None if record.state is State.UNKNOWN else None,
        "route": meta.route,
        "method": meta.method,
        "path": meta.path,
        "request_id": meta.request_id,
        "created": timestamp(int(record.created)),
        "since": timestamp(int(record.created if record.state is State.IN_FLIGHT else record.since)),
        "expires": timestamp(int(record.expires)) if record.expires else None,
        "resolved_by_operator": SETTLED_BY.get(record.token) == "operator",
        "settled_by": SETTLED_BY.get(record.token),
        "attempt": record.token.hex() if meta.fenced and record.token not in SETTLED_BY else None,
        "labels": meta.labels,
    }


def _response_view(response: Response) -> View:
    headers = [[name.decode("latin-1"), value.decode("latin-1")] for name, value in response.headers]
    shown: View = {"status": response.status, "headers": headers, "stored": response.body is not None}
    if response.body is not None:
        try:
            shown["body"] = response.body.decode()
        except UnicodeError:
            shown["body_base64"] = base64.b64encode(response.body).decode()
    return shown
