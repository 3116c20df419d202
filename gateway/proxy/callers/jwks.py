"""An issuer's published keys. PyJWT's client fetches them, on a thread, so that it never holds up the event loop."""

import asyncio
import contextlib
import logging
from json import JSONDecodeError
from math import inf
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import jwt

from gateway.aio.tasks import Tasks
from gateway.telemetry.log import event

_REFRESH_EVERY = 300.0
# Tokens with made-up key ids can cause at most one fetch in this time.
_MIN_GAP = 10.0
_FETCH_TIMEOUT = 5.0


class PublishedKey(NamedTuple):
    id: str | None
    key: Any
    algorithm: str | None  # if the issuer has tied the key to one


class KeySet:
    def __init__(self, url: str) -> None:
        # Its own cache would fetch inside a request, and would drop the keys while the issuer is down.
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_FETCH_TIMEOUT)
        self.keys: list[PublishedKey] = []  # a new list after each fetch
        self._tasks = Tasks()
        self._asked_at = -inf
        self._refreshing: asyncio.Task[None] | None = None
        self._fetching: asyncio.Task[None] | None = None
        self.trouble: str | None = "it has not answered yet"  # None once the last fetch has worked

    def start(self) -> None:
        self._refreshing = self._refreshing or self._tasks.keep(self._keep_fresh)

    def retire(self) -> None:
        """A fetch that is under way goes on, since requests may be waiting for it."""
        if self._refreshing:
            self._refreshing.cancel()

    async def find(self, key_id: object) -> list[PublishedKey]:
        """Waits only for an id that it has not seen, as just after the issuer has rotated its keys."""
        if not self._with_id(key_id):
            if self._fetching:
                await self._fetch_once()
            elif monotonic() > self._asked_at + _MIN_GAP:
                self._asked_at = monotonic()
                await self._fetch_once()
        return self._with_id(key_id)

    def _with_id(self, key_id: object) -> list[PublishedKey]:
        return [key for key in self.keys if key_id in (None, key.id)]

    async def _keep_fresh(self) -> None:
        while True:
            await self._fetch_once()
            await asyncio.sleep(_MIN_GAP if self.trouble else _REFRESH_EVERY)

    async def _fetch_once(self) -> None:
        """Joins the fetch that is under way, if there is one."""
        self._fetching = self._fetching or self._tasks.spawn(self._fetch())
        await asyncio.shield(self._fetching)

    async def _fetch(self) -> None:
        try:
            published = await asyncio.wait_for(asyncio.to_thread(self._client.fetch_data), _FETCH_TIMEOUT)
            self.keys, self.trouble = _signing_keys(published), None
        except Exception as error:  # whatever the issuer sends, the keys that we have stay in use
            self.trouble = "its answer is not JSON" if isinstance(error, JSONDecodeError) else str(error) or "timed out"
            message = f"Can't fetch the JWKS from {urlsplit(self._client.uri).hostname}: {self.trouble}"
            event("jwks_error", message, logging.ERROR)
        finally:
            self._fetching = None


def _signing_keys(published: dict[str, Any]) -> list[PublishedKey]:
    """PyJWT's own choice would keep symmetric keys, with which anyone could sign, and drop those that have no id."""
    if not isinstance(published.get("keys"), list):
        if "jwks_uri" in published:
            raise ValueError("its answer describes the issuer, and has the right URL under jwks_uri")
        raise ValueError("its answer has no list of keys")
    keys = []
    for entry in published["keys"]:
        with contextlib.suppress(jwt.PyJWTError):  # a kind of key that we don't know
            key = jwt.PyJWK(entry)
            if key.key_type != "oct" and key.public_key_use != "enc":
                keys.append(PublishedKey(key.key_id, key.key, entry.get("alg")))
    if not keys:
        raise ValueError("it has no usable key")
    return keys
