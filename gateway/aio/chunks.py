"""A body as the stream of its chunks."""

from collections.abc import AsyncIterator, Awaitable, Callable

from gateway.aio.spool import IN_MEMORY, Spool


async def chunks_of(
    spool: Spool,
    *,
    before_each: Callable[[], Awaitable[None]] | None = None,
    then: Callable[[], Awaitable[bytes | None]] | None = None,
) -> AsyncIterator[bytes]:
    """`then` gives what follows the spool's bytes, until it gives None."""
    for offset in range(0, spool.size, IN_MEMORY):
        chunk = await spool.read(offset, IN_MEMORY)
        if before_each:
            await before_each()
        yield chunk
    while then and (more := await then()) is not None:
        yield more
