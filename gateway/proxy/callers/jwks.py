"""An issuer's published keys, kept fresh in the background."""

import asyncio
import logging
from math import inf
from time import monotonic
from urllib.parse import urlsplit

import httpx
import jwt

from gateway.aio.tasks import Tasks
from gateway.http.client.transport import Transport
from gateway.http.client.upstream import Upstream
from gateway.telemetry.log import event

_REFRESH_EVERY = 300.0
# Tokens with made-up key ids can cause at most one fetch in this time.
_MIN_GAP = 10.0
_FETCH_TIMEOUT = 5.0


class KeySet:
    def __init__(self, url: str) -> None:
        self._url = url
        self._keys: list[jwt.PyJWK] = []
        self._tasks = Tasks()
        self._asked_at = -inf
        self._fetching: asyncio.Task[None] | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self.healthy = False

    def start(self) -> None:
        self._refreshing = self._refreshing or self._tasks.spawn(self._keep_fresh())

    def retire(self) -> None:
        """A fetch that is under way goes on, since requests may be waiting for it."""
        if self._refreshing:
            self._refreshing.cancel()

    async def find(self, key_id: object) -> list[jwt.PyJWK]:
        """Waits only for an id that it has not seen, as just after the issuer has rotated its keys."""
        if keys := self._with_id(key_id):
            return keys
        if self._fetching:
            await self._fetch_once()
        elif monotonic() > self._asked_at + _MIN_GAP:
            self._asked_at = monotonic()
            await self._fetch_once()
        return self._with_id(key_id)

    def _with_id(self, key_id: object) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _keep_fresh(self) -> None:
        while True:
            await self._fetch_once()
            await asyncio.sleep(_REFRESH_EVERY if self.healthy else _MIN_GAP)

    async def _fetch_once(self) -> None:
        """Joins the fetch that is under way, if there is one."""
        self._fetching = self._fetching or self._tasks.spawn(self._fetch())
        await asyncio.shield(self._fetching)

    async def _fetch(self) -> None:
        try:
            client = httpx.AsyncClient(transport=Transport(Upstream.serving(self._url)), trust_env=False)
            async with client, asyncio.timeout(_FETCH_TIMEOUT):
                response = await client.get(self._url)
            if response.status_code != 200:
                raise ValueError(f"status {response.status_code}")
            keys = jwt.PyJWKSet.from_dict(response.json()).keys
        except Exception as error:  # whatever the issuer sends, the keys that we have stay in use
            self.healthy = False
            message = f"Can't fetch the JWKS from {urlsplit(self._url).hostname}: {str(error) or 'timed out'}"
            event("jwks_error", message, logging.ERROR)
        else:
            # A published symmetric key would let anyone sign.
            self._keys = [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]
            self.healthy = True
        finally:
            self._fetching = None
