"""What an operator can do with a key. The commands and the admin port both come here."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from msgspec import structs

from gateway.admin.filters import Filter
from gateway.admin.views import UNREADABLE, Declined, InDoubt, View, meta_of, response_view, revision, view
from gateway.config.schema import StoreSettings
from gateway.core.claims import new_token
from gateway.core.digest import key_digest
from gateway.core.http.headers import BODILESS, Headers, tokens, values_of
from gateway.core.identity.content import unzip
from gateway.core.identity.keys import header_key
from gateway.core.life import OPERATOR_MAY, Change, State
from gateway.core.records import FORMAT, REMOVE, TOKEN_OF, Record, StoredResponse, Update, encode
from gateway.core.settling import SuppliedResponse, given
from gateway.engine.settling.marks import NO_ECHO, RouteMarks
from gateway.engine.settling.settler import update_to_settle
from gateway.store.contract import Result, Store, StoreUnavailable, Unreadable, result_of
from gateway.store.encoding import Sealer

MAX_RESOLUTION = 8 * 1024 * 1024
_JSON_IN_UTF_16 = re.compile(rb"(\xff\xfe|\xfe\xff\0)(\s\0)*[{[]")
_BOM_OF_JSON = re.compile(rb"^\xef\xbb\xbf(?=\s*[{[])")
_QUOTES = "'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb \u00a0"

Action = Literal["release", "resolve", "erase"]
Audit = Callable[[str, View], Awaitable[None]]  # it returns once the line is safe


class Page(NamedTuple):
    records: list[Record]
    total: int
    following: str | None  # what to give as `after` for the next page


@dataclass
class Progress:
    examined: int = 0  # records


class KeyAdmin:
    def __init__(self, store: Store, settings: StoreSettings) -> None:
        self._store = store
        self._namespace = settings.namespace
        self._sealer = Sealer(settings.encryption_keys)
        self._marks = RouteMarks(store, settings.namespace)

    async def search(self, wanted: Filter, progress: Progress | None = None) -> AsyncGenerator[Record, None]:
        """In no order."""
        lapsed, counted = [], progress or Progress()

        def may_skip(record: Record) -> bool:
            skipped = not wanted.matches(record)
            counted.examined += skipped
            return skipped

        async for record in self._store.scan(self._namespace, wanted.state, None if wanted == Filter() else may_skip):
            counted.examined += 1
            if record.grace:
                lapsed.append(record)
            elif wanted.matches(record):
                yield record
        for record in await self._after_grace(lapsed):
            if wanted.matches(record):
                yield record

    async def page(self, wanted: Filter, *, after: str, limit: int, progress: Progress | None = None) -> Page:
        """Oldest first. Each page looks at every record in the state, and keeps only its own."""
        if not re.fullmatch(r"start|[0-9]{15}-[0-9a-f]{48}", after):
            raise Declined("invalid", "`after` is the word start, or what the page before has given")
        total, kept = 0, list[Record]()
        async for record in self.search(wanted, progress):
            total += 1
            if after == "start" or _place(record) > after:
                kept.append(record)
                if len(kept) > 2 * limit + 1:
                    kept = sorted(kept, key=_place)[: limit + 1]
        kept.sort(key=_place)
        return Page(kept[:limit], total, _place(kept[limit - 1]) if len(kept) > limit else None)

    async def show(self, key: str, record_id: str | None) -> list[View]:
        """The stored response comes too, if one record is meant."""
        records = await self._find(key, record_id)
        views = [view(record) for record in records]
        current = [record for record in records if record.state is not State.RELEASED]
        if (
            len(current) == 1
            and current[0].state is State.COMPLETED
            and (whole := await self._store.load(current[0].ref))
        ):
            shown = views[records.index(current[0])]
            try:
                shown["response"] = response_view(self._sealer.open(whole))
            except Unreadable as error:
                shown["response_error"] = str(error)
        return views

    async def pick(
        self, action: Action, key: str, *, record_id: str | None, seen: str | None = None, replace: bool = False
    ) -> Record:
        """The one record that a change would apply to. `seen` is the revision that the decision was about."""
        found = await self._find(key, record_id)
        record, *others = [one for one in found if one.state is not State.RELEASED] or found[-1:]
        if others:
            message = f"{len(others) + 1} records have this key, for different callers or paths. Pick one by its id"
            raise Declined("ambiguous", message, [record, *others])
        if seen not in (None, revision(record)):
            raise Declined("conflict", "The record has changed since it was listed. Look again", [record])
        if obstacle := obstacle_to(action, record, replace):
            raise Declined("conflict", obstacle, [record])
        return record

    async def change(self, action: Action, record: Record, *, response: SuppliedResponse | None, audit: Audit) -> View:
        """Raises InDoubt; or, if nothing has changed, Declined or StoreUnavailable. Call `scrub` after erasing."""
        if response and record.state is State.COMPLETED:
            await self._check_correction(record, response)
        if action == "erase":
            update = update_to_erase(record, self._sealer)
        elif meta_of(record) is UNREADABLE:
            update = REMOVE
        else:
            update = update_to_settle(record, response, by="operator", sealer=self._sealer)
        write = partial(self._store.overrule, record, update)
        before = view(record)
        change = {
            "action": action, "key": before["key"], "id": before["id"], "route": before["route"],
            "was": before["state"], "status": response.status if response else None,
        }  # fmt: skip
        if not await _audited(change, write, audit):
            raise Declined("conflict", "The record has changed just now; its owner may have turned up. Look again")
        return change | {"result": Result.DONE}

    async def _check_correction(self, record: Record, response: SuppliedResponse) -> None:
        found = None if response.body or response.status in BODILESS else await self._store.load(record.ref)
        if found and self._sealer.open(found).body:
            raise Declined("invalid", "A correction replaces the whole response, so give its body and headers again")

    async def scrub(self) -> str | None:
        """What is left to say, if the store's own files may still have what was erased."""
        try:
            await self._store.scrub()
        except StoreUnavailable as error:
            return str(error)
        return None

    async def marks(self) -> list[View]:
        views = map(view, (await self._marks.find()).values())
        shown = ("route", "since", "method", "path", "request_id")
        return [{name: one[name] for name in shown} | {"cause": one["labels"].get("cause", NO_ECHO)} for one in views]

    async def clear_mark(self, route: str, audit: Audit) -> None:
        mark = (await self._marks.find()).get(route)
        if mark is None:
            raise Declined("not_found", "No route of this name is marked")
        if not await _audited({"action": "clear", "route": route}, partial(self._marks.clear, mark), audit):
            raise Declined("conflict", "The mark has been set again just now")

    async def _find(self, key: str, record_id: str | None) -> list[Record]:
        for spelling in _spellings(key):
            found = await self._store.find(self._namespace, key_digest(spelling))
            found = [record for record in found if record_id in (None, record.ref.id.hex())]
            found = [*(r for r in found if not r.grace), *await self._after_grace([r for r in found if r.grace])]
            if found:
                return sorted(found, key=lambda record: record.created)
        raise Declined(
            "not_found",
            f"No record has this key{' and id' if record_id else ''} in the namespace {self._namespace!r}. That "
            "doesn't prove that it never ran: it may have expired, or come on an unprotected route",
        )

    async def _after_grace(self, lapsed: list[Record]) -> list[Record]:
        """An owner whose lease has lapsed gets its half lease to turn up, before anyone is told that it has gone."""
        if lapsed:
            await asyncio.sleep(max(record.grace for record in lapsed) / 1000 + 0.01)
        return [found for record in lapsed if (found := await self._store.load(record.ref))]


async def _audited(change: View, write: Callable[[], Awaitable[bool]], audit: Audit) -> bool:
    """The first line comes before the write, so that no change is without one, whatever becomes of this process."""
    what = f"{change['action']} a {'key' if 'key' in change else 'mark'}"
    await audit(f"An operator is about to {what}", change | {"result": "trying"})
    result, failure = await result_of(write())
    await audit(f"An operator tried to {what}: {result.replace('_', ' ')}", change | {"result": result})
    if result is Result.IN_DOUBT:
        raise InDoubt(change, str(failure))
    if failure:
        raise failure
    return result is Result.DONE


def update_to_erase(record: Record, sealer: Sealer) -> Update:
    meta = structs.replace(meta_of(record), labels={}, erased=True)
    if record.state is State.COMPLETED:
        nothing = sealer.seal(StoredResponse(record.status, b"", None), record.ref, record.fingerprint)
        return Update(Change.ERASE, payload=nothing, meta=encode(meta))
    if meta.fenced and record.version < FORMAT:  # an older gateway would ask the fence about the new token
        return Update(Change.ERASE, meta=encode(meta))
    # An owner that was only frozen must not store the response after all.
    meta.erased_token = meta.erased_token or record.token
    return Update(Change.ERASE, token=new_token(), meta=encode(meta))


def obstacle_to(action: Action, record: Record, replace: bool = False) -> str | None:
    if action != "release" and meta_of(record) is UNREADABLE:
        return "The record is damaged, or from a newer Oncegate. It can only be released"
    if (Change.COMPLETE if action == "resolve" else Change(action)) in OPERATOR_MAY[record.state]:
        return None
    if record.state is State.IN_FLIGHT:
        return "The key is in flight: its owner is alive, and still renews its lease"
    if record.state is State.RELEASED:
        return "The key has been released already, so its next request runs"
    if record.token != TOKEN_OF["operator"] or meta_of(record).erased:
        return "The key has a stored response already. Only an unknown key can be resolved"
    return None if replace else "The key has been resolved already. To correct its response, add `replace`"


def resolution(status: int, headers: Headers, body: bytes) -> SuppliedResponse:
    if len(body) > MAX_RESOLUTION:
        raise Declined("invalid", f"The body may have at most {MAX_RESOLUTION:,} bytes")
    if _JSON_IN_UTF_16.match(body):
        raise Declined("invalid", "The body is JSON in UTF-16, which clients can't read. Save it as UTF-8")
    if body and (codings := sorted(tokens(values_of(headers, b"content-encoding")) - {b"identity", b""})):
        _refuse_unless_encoded(body, codings)
    try:
        return given(status, headers, _BOM_OF_JSON.sub(b"", body))
    except ValueError as error:
        raise Declined("invalid", str(error)) from None


def _refuse_unless_encoded(body: bytes, codings: list[bytes]) -> None:
    """Compressed bytes are hardly ever text."""
    is_text = body.decode(errors="replace").encode() == body
    if is_text or (codings in ([b"gzip"], [b"x-gzip"]) and unzip(body, 16 * MAX_RESOLUTION) is None):
        coding = b", ".join(codings).decode(errors="replace")
        raise Declined(
            "invalid", f"The body is not in {coding}, so no client could read it. Leave out Content-Encoding"
        )


def _place(record: Record) -> str:
    return f"{int(record.created):015}-{record.ref.key[:8].hex()}{record.ref.id.hex()}"


def _spellings(key: str) -> list[str]:
    """As it was given; then without what a paste from a chat or a ticket adds; then as it is read from a header."""
    bare = "".join(char for char in key if unicodedata.category(char) != "Cf").strip()
    return list(dict.fromkeys([key, key.strip(), bare, header_key(bare.encode(errors="replace")), bare.strip(_QUOTES)]))
