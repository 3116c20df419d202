"""Messages between the main process and a worker, over a socket pair that only they hold."""

import asyncio
import pickle
import socket
from typing import Any


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=end))

    def send(self, *message: object) -> None:
        if not self._writer.is_closing():
            data = pickle.dumps(message)
            self._writer.write(len(data).to_bytes(4) + data)

    async def receive(self) -> tuple[Any, ...] | None:
        """None once the other side has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            message: tuple[Any, ...] = pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, OSError):
            return None
        return message

    def close(self) -> None:
        self._writer.close()
