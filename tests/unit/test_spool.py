"""A body reads the same, however it came and wherever its bytes are."""

import asyncio
import random

import pytest

from gateway.aio.spool import IN_MEMORY, Spool


@pytest.mark.parametrize("seed", range(8))
def test_every_read_gives_what_was_appended(seed):
    async def check():
        rng, spool, whole = random.Random(seed), Spool(), b""
        while len(whole) < 3 * IN_MEMORY:
            chunk = rng.randbytes(rng.choice([0, 1, 300, 9000, 9000, 40_000]))
            await spool.append(chunk)
            whole += chunk
            offset, limit = max(len(whole) - rng.randrange(70_000), 0), rng.randrange(1, 50_000)
            assert await spool.read(offset, limit) == whole[offset : offset + limit]
        await spool.append(b"end")
        assert await spool.read() == whole + b"end" == bytes(spool.view())

    asyncio.run(check())
