"""The store contract on Redis. `lua/layout.lua` describes the layout."""

import asyncio
import random
import re
from binascii import hexlify
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from gateway.aio.tasks import gather_all
from gateway.config.store_url import RedisUrl
from gateway.core.life import COMPLETED, LAPSED, RUNNING, Change, State, state_of
from gateway.core.records import FORMAT, Claim, Record, Ref, Search, Update
from gateway.store.contract import (
    GRANTED,
    INLINE,
    WITHDRAWN_FOR,
    Census,
    ClaimResult,
    MaySkip,
    Store,
    StoreUnavailable,
    Unreadable,
    Vitals,
    unreadable_record,
)
from gateway.store.redis import scripts
from gateway.store.redis.cluster import ClusterTopology
from gateway.store.redis.fitness import Accepted
from gateway.store.redis.pipeline import ErrorReply, pack_command
from gateway.store.redis.primary import Durability, Primary
from gateway.store.redis.scripts import HEADER, Script
from gateway.store.redis.sentinel import SentinelTopology
from gateway.store.redis.topology import BUCKETS, Topology

_TOPOLOGIES = {"standalone": Topology, "sentinel": SentinelTopology, "cluster": ClusterTopology}
_RECORD_NAME = re.compile(rb".*:\{([0-9a-f]{2})\}([0-9a-f]{30})(?::([0-9a-f]{32}))?")
_NO_ID = bytes(16)  # of a key's first record, if that can't be read
_REDIRECTS = ("MOVED", "ASK", "READONLY")
_NOT_APPLIED = (*_REDIRECTS, "TRYAGAIN", "CLUSTERDOWN", "OOM")
_PAGE = b"1000"
# SCAN gives a name twice only if Redis shrinks its table, and then one of the last that it gave.
_PAGES_REMEMBERED = 4
# Nearly always enough for a record's header and description.
_START = b"767"
_COMPLETED = bytes((FORMAT, COMPLETED))
_UNFINISHED = (b":running4", b":lapsed4", b":running3", b":lapsed3", b":running2", b":running", b":lapsed")


def _always(_: object) -> bool:
    return True


def _bucket(namespace: str, number: int) -> bytes:
    return b"%b:{%02x}" % (namespace.encode(), number)


def _first_name(ref: Ref) -> bytes:
    return b"%b:{%02x}%b" % (ref.namespace.encode(), ref.key[0], hexlify(ref.key[1:]))


def _record(ref: Ref, now: float, data: bytes, expires: int | None = None) -> Record:
    version, phase, own_id, fingerprint, id_scheme, token, created, deadline, _, _, status, size = HEADER.unpack_from(
        data
    )
    state = state_of(phase, deadline, now)
    since = created if state is State.IN_FLIGHT else deadline
    return Record(
        ref=Ref(ref.namespace, ref.key, own_id),
        version=version,
        state=state,
        fingerprint=fingerprint,
        id_scheme=id_scheme,
        token=token,
        created=created,
        since=since,
        status=status,
        meta=data[HEADER.size : HEADER.size + size],
        payload=data[HEADER.size + size :] or None,
        expires=None if phase == RUNNING else expires,
        age=now - since,
        grace=max(deadline - now, 0) if phase == LAPSED else 0,
    )


def _records(ref: Ref, reply: list[Any]) -> list[Record]:
    """Of the time, and an entry or an unreadable record's name for each."""
    records = []
    for entry in reply[1:]:
        if isinstance(entry, bytes):
            match = _RECORD_NAME.fullmatch(entry)
            own_id = bytes.fromhex(match[3].decode()) if match and match[3] else _NO_ID
            records.append(unreadable_record(Ref(ref.namespace, ref.key, own_id)))
        else:
            records.append(_record(ref, reply[0], *entry))
    return records


def _is_skipped(namespace: str, start: object, may_skip: MaySkip) -> bool:
    """Only if the start of the record is enough to tell. After an error, the script is tried."""
    if not isinstance(start, bytes) or len(start) < HEADER.size or start[:2] != _COMPLETED:
        return False
    whole = HEADER.size + HEADER.unpack_from(start)[-1] <= len(start)
    return whole and may_skip(_record(Ref(namespace, b"", b""), 0, start))


def _packed(searches: tuple[Search, ...]) -> bytes:
    packed = b""
    for search in searches:
        packed += b"%c%b%b%b" % (search.version, search.record_id, search.fingerprint, search.id_scheme)
    return packed


def _claim_result(ref: Ref, reply: Any) -> ClaimResult:
    if reply == 1:
        return GRANTED
    return ClaimResult(False, [_record(ref, 0, reply)] if isinstance(reply, bytes) else _records(ref, reply))


def _arguments(update: Update, *more: bytes) -> tuple[bytes, ...]:
    usual = update.change.encode(), b"%d" % update.status, update.payload, b"%d" % update.ttl
    if update.keep_until or update.token or update.meta or more:
        return *usual, b"%d" % update.keep_until, update.token, update.meta, *more
    return usual


class RedisStore(Store):
    def __init__(self, url: RedisUrl, timeout: float, *, accepted: Accepted, min_replicas: int | None) -> None:
        """`min_replicas` is None for auto."""
        least = int(url.mode != "standalone") if min_replicas is None else min_replicas
        self._durability = Durability(accepted, least, min_replicas is None)
        self._topology = _TOPOLOGIES[url.mode](url, timeout, self._durability)
        self._in_slots = url.mode == "cluster"

    @property
    def lost_connections(self) -> int:
        return self._durability.lost_connections

    @property
    def fullness(self) -> float | None:
        return self._topology.fullness

    @property
    def missing_replicas(self) -> int:
        return self._topology.missing_replicas

    @property
    def unchecked(self) -> list[str]:
        return [doubt for primary in dict.fromkeys(self._topology.primaries) for doubt in primary.unchecked]

    def part_of(self, ref: Ref) -> Primary | None:
        primaries = self._topology.primaries
        return primaries[ref.key[0]] if primaries else None

    async def open(self) -> None:
        await self._topology.open()

    async def close(self) -> None:
        await self._topology.close()

    async def _eval(
        self,
        script: Script,
        ref: Ref,
        *arguments: bytes,
        replicated: Callable[[Any], bool] | None = None,
        name: bytes = b"",
        large: bool = False,
        claim: Claim | None = None,
    ) -> Any:
        """Runs a script on the records of `ref`'s key, and again only if Redis says that it did not run.

        `replicated` says of its reply whether to wait for the replicas. For a `claim`, it gives a ClaimResult.
        """
        topology, key, name = self._topology, ref.key, name or _first_name(ref)
        command = script.command(name, arguments)
        moves = 0
        while True:
            if not topology.primaries:
                await topology.refresh()
            primary = topology.primaries[key[0]]
            try:
                reply = await primary.link_for(write=replicated is not None, large=large).submit((command, replicated))
                if claim and reply == 1 and self._durability.min_replicas:
                    await self._confirm(claim)
                return _claim_result(ref, reply) if claim else reply
            except ErrorReply as refusal:
                code = refusal.code
                if code == "NOSCRIPT":
                    command = pack_command((b"EVAL", script.source, b"1", name, *arguments))
                    continue
                if "UNREADABLE" in str(refusal) or "WRONGTYPE" in str(refusal):
                    raise Unreadable("a record is damaged, or from a newer Oncegate") from None
                if code == "READONLY":
                    primary.reconnect()
                refusal.maybe_applied = code not in _NOT_APPLIED
                # An ASK is not followed to its target: half of a key's records may have moved.
                if code in _REDIRECTS and moves < 2:
                    moves += 1
                    await topology.refresh()
                    if topology.primaries[key[0]] is not primary:
                        continue
                raise

    async def read(self, ref: Ref, searches: tuple[Search, ...]) -> list[Record]:
        return _records(ref, await self._eval(scripts.CLAIM, ref, _packed(searches)))

    def claim(self, claim: Claim) -> Awaitable[ClaimResult]:
        primaries = self._topology.primaries
        if primaries and (primary := primaries[claim.ref.key[0]]).doubtful:
            return self._claim_if_fit(claim, primary)
        return self._claim(claim)

    def _claim(self, claim: Claim) -> Awaitable[ClaimResult]:
        ref, unknown = claim.ref, claim.takes_over
        created, status = (unknown.created, unknown.status) if unknown else (0, 0)
        header = HEADER.pack(
            FORMAT, RUNNING, ref.id, claim.fingerprint, claim.id_scheme, claim.token, created, 0, claim.unknown_ttl,
            claim.lease, status, len(claim.meta),
        )  # fmt: skip
        arguments = [_packed(claim.searches), header + claim.meta]
        if claim.expected or claim.needs_age:
            arguments += (
                b"".join(one.revision for one in claim.expected),
                b"".join(one.ref.id for one in claim.replaces),
            )
        return self._eval(scripts.CLAIM, ref, *arguments, claim=claim)

    async def _claim_if_fit(self, claim: Claim, primary: Primary) -> ClaimResult:
        """A Redis that must take no new key can still give replays."""
        try:
            if refusal := await primary.refusal():
                if not claim.expected and (found := await self.read(claim.ref, claim.searches)):
                    return ClaimResult(False, found)
                raise StoreUnavailable(refusal)
        except StoreUnavailable as error:
            error.maybe_applied = False
            raise
        return await self._claim(claim)

    async def _confirm(self, claim: Claim) -> None:
        """WAIT counts only its own connection's writes, so the record is written once more on that one."""
        try:
            if not await self._eval(scripts.CONFIRM, claim.ref, hexlify(claim.ref.id), claim.token, replicated=bool):
                raise StoreUnavailable("Redis lost a key before its replicas had it")
        except StoreUnavailable as error:
            raise StoreUnavailable(str(error)) from None  # whatever became of this, the claim may stand

    def update(self, ref: Ref, token: bytes, update: Update) -> Awaitable[bool]:
        # If a renewal or an abandonment is lost in a failover, the lease still ends as unknown.
        replicated = _always if update.change in (Change.COMPLETE, Change.RELEASE) else None
        arguments, large = (ref.id, token, *_arguments(update)), len(update.payload) > INLINE
        return self._eval(scripts.UPDATE, ref, *arguments, replicated=replicated, large=large)

    async def withdraw(self, claim: Claim, update: Update) -> bool:
        arguments = claim.ref.id, claim.token, *_arguments(update, b"%d" % WITHDRAWN_FOR)
        return bool(await self._eval(scripts.UPDATE, claim.ref, *arguments, replicated=_always))

    async def overrule(self, seen: Record, update: Update) -> bool:
        ref = seen.ref
        if not seen.version:
            name = _first_name(ref) + (b"" if ref.id == _NO_ID else b":" + ref.id.hex().encode())
            removes = update.change is Change.RELEASE
            return removes and bool(await self._eval(scripts.DISCARD, ref, replicated=bool, name=name))
        arguments, large = (ref.id, seen.revision, *_arguments(update)), len(update.payload) > INLINE
        return bool(await self._eval(scripts.OVERRULE, ref, *arguments, replicated=bool, large=large))

    async def load(self, ref: Ref) -> Record | None:
        return next(iter(_records(ref, await self._eval(scripts.INSPECT, ref, b"load", ref.id, large=True))), None)

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        ref = Ref(namespace, key, b"")
        return _records(ref, await self._eval(scripts.INSPECT, ref, b"find"))

    async def scan(self, namespace: str, state: State | None, may_skip: MaySkip | None = None) -> AsyncIterator[Record]:
        await self._topology.refresh()
        if state in (State.IN_FLIGHT, State.UNKNOWN):
            # In an order of its own, so that gateways which all settle keys don't all take the same ones.
            walks = [self._unfinished(namespace, bucket) for bucket in random.sample(range(BUCKETS), BUCKETS)]
        else:
            walks = [self._all_names(namespace, may_skip)]
        for walk in walks:
            recent: deque[set[bytes]] = deque(maxlen=_PAGES_REMEMBERED)
            async for names in walk:
                new = set(names)
                for page in recent:
                    new -= page
                recent.append(new)
                for records in await gather_all(self._named(namespace, name) for name in new):
                    for record in records:
                        yield record

    async def _named(self, namespace: str, name: bytes) -> list[Record]:
        if not (match := _RECORD_NAME.fullmatch(name)):
            return []
        ref = Ref(namespace, bytes.fromhex((match[1] + match[2]).decode()), b"")
        return _records(ref, await self._eval(scripts.INSPECT, ref, b"one", name=name))

    async def _all_names(self, namespace: str, may_skip: MaySkip | None) -> AsyncIterator[list[bytes]]:
        for link in {primary.link for primary in self._topology.primaries}:
            cursor = None
            while cursor != b"0":
                pattern = namespace.encode() + b":{??}*"
                cursor, names = await link.command(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", _PAGE)
                if may_skip:  # a script for each record would cost Redis ten times as much
                    names = [name for name in names if _RECORD_NAME.fullmatch(name)]
                    starts = [link.submit((pack_command((b"GETRANGE", name, b"0", _START)), None)) for name in names]
                    pairs = zip(names, await asyncio.gather(*starts, return_exceptions=True), strict=True)
                    names = [name for name, start in pairs if not _is_skipped(namespace, start, may_skip)]
                yield names

    async def _unfinished(self, namespace: str, bucket: int) -> AsyncIterator[list[bytes]]:
        link = self._topology.primaries[bucket].link
        cursors = {_bucket(namespace, bucket) + suffix: b"0" for suffix in _UNFINISHED}
        while cursors:
            pages = await gather_all(
                [link.command(b"ZSCAN", name, at, b"COUNT", _PAGE) for name, at in cursors.items()]
            )
            cursors = {name: at for name, (at, _) in zip(cursors, pages, strict=True) if at != b"0"}
            yield [name for _, entries in pages for name in entries[::2]]

    async def sweep(self, namespace: str) -> Census:
        if not self._topology.primaries:
            await self._topology.refresh()
        counts: list[list[int]] = []
        if self._in_slots or await self._has_unfinished(namespace, range(BUCKETS)):
            for start in range(0, BUCKETS, 32):  # in slices, so that requests get their turn
                counts += await gather_all([self._sweep(namespace, bucket) for bucket in range(start, start + 32)])
        return Census(sum(count for count, _ in counts), max((age for _, age in counts), default=0))

    async def _sweep(self, namespace: str, bucket: int) -> list[int]:
        if not await self._has_unfinished(namespace, range(bucket, bucket + 1)):
            return [0, 0]
        return list(await self._eval(scripts.SWEEP, Ref(namespace, bytes([bucket]), b"")))

    async def _has_unfinished(self, namespace: str, buckets: range) -> bool:
        """Far cheaper than a script. After a refusal the script runs, which knows what to do about one."""
        names = (_bucket(namespace, bucket) + suffix for bucket in buckets for suffix in _UNFINISHED)
        try:
            return bool(await self._topology.primaries[buckets[0]].link.command(b"EXISTS", *names))
        except ErrorReply:
            return True

    async def _beat_buckets(self) -> dict[Primary, int]:
        if not self._topology.primaries:
            await self._topology.refresh()
        return {primary: bucket for bucket, primary in enumerate(self._topology.primaries)}

    async def has_beats(self, namespace: str) -> bool:
        for primary, bucket in (await self._beat_buckets()).items():
            if await primary.link.command(b"EXISTS", _bucket(namespace, bucket) + b":beat"):
                return True
        return False

    async def vitals(self, namespace: str) -> Vitals:
        bucket_of = await self._beat_buckets()
        evicted = {primary.link.where: primary.evicted for primary in bucket_of if primary.evicted is not None}
        beats: dict[int, int] = {}
        for primary, bucket in bucket_of.items():
            if refusal := await primary.refusal():
                return Vitals(refusal, beats, evicted)
            ref, name = Ref(namespace, bytes([bucket]), b""), _bucket(namespace, bucket) + b":beat"
            beats[bucket] = await self._eval(scripts.BEAT, ref, name=name, replicated=_always)
        return Vitals("Redis is full" if (self.fullness or 0) >= 1 else None, beats, evicted)
