"""Walks through the names of a namespace's records, a page at a time."""

import asyncio
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable

from gateway.aio.tasks import gather_all
from gateway.core.life import COMPLETED, State
from gateway.core.records import FORMAT, Record, Ref
from gateway.store.contract import (
    MaySkip,
)
from gateway.store.redis.layout import (
    RECORD_NAME,
    UNFINISHED_SETS,
    bucket_name,
    record_in,
)
from gateway.store.redis.pipeline import pack_command
from gateway.store.redis.scripts import HEADER
from gateway.store.redis.topology import BUCKETS, Topology

_PAGE = b"1000"
# SCAN gives a name twice only if Redis shrinks its table, and then one of the last that it gave.
_PAGES_REMEMBERED = 4
# Nearly always enough for a record's header and description.
_START = b"767"
_COMPLETED = bytes((FORMAT, COMPLETED))


async def scan(
    topology: Topology,
    read: Callable[[bytes], Awaitable[list[Record]]],
    namespace: str,
    state: State | None,
    may_skip: MaySkip | None,
) -> AsyncIterator[Record]:
    await topology.refresh()
    if state in (State.IN_FLIGHT, State.UNKNOWN):
        # In an order of its own, so that gateways which all settle keys don't all take the same ones.
        walks = [_unfinished(topology, namespace, bucket) for bucket in random.sample(range(BUCKETS), BUCKETS)]
    else:
        walks = [_all_names(topology, namespace, may_skip)]
    for walk in walks:
        recent: deque[set[bytes]] = deque(maxlen=_PAGES_REMEMBERED)
        async for names in walk:
            new = set(names)
            for page in recent:
                new -= page
            recent.append(new)
            for records in await gather_all(map(read, new)):
                for record in records:
                    yield record


async def _all_names(topology: Topology, namespace: str, may_skip: MaySkip | None) -> AsyncIterator[list[bytes]]:
    for link in {primary.link for primary in topology.primaries}:
        cursor = None
        while cursor != b"0":
            pattern = namespace.encode() + b":{??}*"
            cursor, names = await link.command(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", _PAGE)
            if may_skip:  # a script for each record would cost Redis ten times as much
                names = [name for name in names if RECORD_NAME.fullmatch(name)]
                starts = [link.submit((pack_command((b"GETRANGE", name, b"0", _START)), None)) for name in names]
                pairs = zip(names, await asyncio.gather(*starts, return_exceptions=True), strict=True)
                names = [name for name, start in pairs if not _is_skipped(namespace, start, may_skip)]
            yield names


async def _unfinished(topology: Topology, namespace: str, bucket: int) -> AsyncIterator[list[bytes]]:
    link = topology.primaries[bucket].link
    cursors = {bucket_name(namespace, bucket) + suffix: b"0" for suffix in UNFINISHED_SETS}
    while cursors:
        pages = await gather_all([link.command(b"ZSCAN", name, at, b"COUNT", _PAGE) for name, at in cursors.items()])
        cursors = {name: at for name, (at, _) in zip(cursors, pages, strict=True) if at != b"0"}
        yield [name for _, entries in pages for name in entries[::2]]


def _is_skipped(namespace: str, start: object, may_skip: MaySkip) -> bool:
    """Only if the start of the record is enough to tell. After an error, the script is tried."""
    if not isinstance(start, bytes) or len(start) < HEADER.size or start[:2] != _COMPLETED:
        return False
    whole = HEADER.size + HEADER.unpack_from(start)[-1] <= len(start)
    return whole and may_skip(record_in(Ref(namespace, b"", b""), 0, start))
