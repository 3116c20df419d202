"""The store contract on Redis. `lua/layout.lua` describes the layout."""

from binascii import hexlify
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from gateway.aio.tasks import gather_all
from gateway.config.store_url import RedisUrl
from gateway.core.life import RUNNING, Change, State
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
)
from gateway.store.redis import scanning, scripts
from gateway.store.redis.cluster import ClusterTopology
from gateway.store.redis.fitness import Accepted
from gateway.store.redis.layout import (
    NO_ID,
    RECORD_NAME,
    UNFINISHED_SETS,
    bucket_name,
    first_name,
    record_in,
    records_in,
)
from gateway.store.redis.pipeline import ErrorReply, pack_command
from gateway.store.redis.primary import Durability, Primary
from gateway.store.redis.scripts import HEADER, Script
from gateway.store.redis.sentinel import SentinelTopology
from gateway.store.redis.topology import BUCKETS, Topology

_TOPOLOGIES = {"standalone": Topology, "sentinel": SentinelTopology, "cluster": ClusterTopology}
_REDIRECTS = ("MOVED", "ASK", "READONLY")
_NOT_APPLIED = (*_REDIRECTS, "TRYAGAIN", "CLUSTERDOWN", "OOM")


def _always(_: object) -> bool:
    return True


def _packed(searches: tuple[Search, ...]) -> bytes:
    packed = b""
    for search in searches:
        packed += b"%c%b%b%b" % (search.version, search.record_id, search.fingerprint, search.id_scheme)
    return packed


def _claim_result(ref: Ref, reply: Any) -> ClaimResult:
    if reply == 1:
        return GRANTED
    return ClaimResult(False, [record_in(ref, 0, reply)] if isinstance(reply, bytes) else records_in(ref, reply))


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
        topology, key, name = self._topology, ref.key, name or first_name(ref)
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
                if code not in _REDIRECTS or moves == 2:
                    raise
                redirect, moves = refusal, moves + 1
            await topology.refresh()
            if topology.primaries[key[0]] is primary:
                raise redirect

    async def read(self, ref: Ref, searches: tuple[Search, ...]) -> list[Record]:
        return records_in(ref, await self._eval(scripts.CLAIM, ref, _packed(searches)))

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

    async def update(self, ref: Ref, token: bytes, update: Update) -> bool:
        # If a renewal or an abandonment is lost in a failover, the lease still ends as unknown.
        replicated = _always if update.change in (Change.COMPLETE, Change.RELEASE) else None
        arguments, large = (ref.id, token, *_arguments(update)), len(update.payload) > INLINE
        return bool(await self._eval(scripts.UPDATE, ref, *arguments, replicated=replicated, large=large))

    async def withdraw(self, claim: Claim, update: Update) -> bool:
        arguments = claim.ref.id, claim.token, *_arguments(update, b"%d" % WITHDRAWN_FOR)
        return bool(await self._eval(scripts.UPDATE, claim.ref, *arguments, replicated=_always))

    async def overrule(self, seen: Record, update: Update) -> bool:
        ref = seen.ref
        if not seen.version:
            name = first_name(ref) + (b"" if ref.id == NO_ID else b":" + ref.id.hex().encode())
            removes = update.change is Change.RELEASE
            return removes and bool(await self._eval(scripts.DISCARD, ref, replicated=bool, name=name))
        arguments, large = (ref.id, seen.revision, *_arguments(update)), len(update.payload) > INLINE
        return bool(await self._eval(scripts.OVERRULE, ref, *arguments, replicated=bool, large=large))

    async def load(self, ref: Ref) -> Record | None:
        return next(iter(records_in(ref, await self._eval(scripts.INSPECT, ref, b"load", ref.id, large=True))), None)

    async def find(self, namespace: str, key: bytes) -> list[Record]:
        ref = Ref(namespace, key, b"")
        return records_in(ref, await self._eval(scripts.INSPECT, ref, b"find"))

    def scan(self, namespace: str, state: State | None, may_skip: MaySkip | None = None) -> AsyncIterator[Record]:
        return scanning.scan(self._topology, partial(self._named, namespace), namespace, state, may_skip)

    async def _named(self, namespace: str, name: bytes) -> list[Record]:
        if not (match := RECORD_NAME.fullmatch(name)):
            return []
        ref = Ref(namespace, bytes.fromhex((match[1] + match[2]).decode()), b"")
        return records_in(ref, await self._eval(scripts.INSPECT, ref, b"one", name=name))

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
        names = (bucket_name(namespace, bucket) + suffix for bucket in buckets for suffix in UNFINISHED_SETS)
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
            if await primary.link.command(b"EXISTS", bucket_name(namespace, bucket) + b":beat"):
                return True
        return False

    async def vitals(self, namespace: str) -> Vitals:
        bucket_of = await self._beat_buckets()
        evicted = {primary.link.where: primary.evicted for primary in bucket_of if primary.evicted is not None}
        beats: dict[int, int] = {}
        for primary, bucket in bucket_of.items():
            if refusal := await primary.refusal():
                return Vitals(refusal, beats, evicted)
            ref, name = Ref(namespace, bytes([bucket]), b""), bucket_name(namespace, bucket) + b":beat"
            beats[bucket] = await self._eval(scripts.BEAT, ref, name=name, replicated=_always)
        return Vitals("Redis is full" if (self.fullness or 0) >= 1 else None, beats, evicted)
