"""An issuer's published keys, kept fresh in the background."""

import asyncio
import logging
from math import inf
from time import monotonic
from urllib.parse import urlsplit

import httpx
import jwt

from gateway.aio.tasks import Tasks
from gateway.config.certificates import client_context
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
        self._fetching = self._tasks.spawn(self._fetch())
        self._tasks.spawn(self._keep_fresh())
        self.healthy = False

    async def find(self, key_id: object) -> list[jwt.PyJWK]:
        """Waits only for an id that it has not seen, as just after the issuer has rotated its keys."""
        if keys := self._with_id(key_id):
            return keys
        if self._fetching.done() and monotonic() > self._asked_at + _MIN_GAP:
            self._asked_at = monotonic()
            self._fetching = self._tasks.spawn(self._fetch())
        await asyncio.shield(self._fetching)
        return self._with_id(key_id)

    def _with_id(self, key_id: object) -> list[jwt.PyJWK]:
        return [key for key in self._keys if key_id in (None, key.key_id)]

    async def _keep_fresh(self) -> None:
        while True:
            await self._fetching
            await asyncio.sleep(_REFRESH_EVERY if self.healthy else _MIN_GAP)
            self._fetching = self._tasks.spawn(self._fetch())

    async def _fetch(self) -> None:
        try:
            client = httpx.AsyncClient(verify=client_context(None, None, None), trust_env=False)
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

    async def close(self) -> None:
        await self._tasks.cancel()
