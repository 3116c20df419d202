"""Keeps a gateway from beginning an empty namespace by mistake, which would forget every key."""

from gateway.config.schema import DEFAULT_NAMESPACE, StoreSettings
from gateway.core.life import State
from gateway.store.contract import Store, StoreRefused


class NamespaceGuard:
    def __init__(self, store: Store, settings: StoreSettings) -> None:
        self._store = store
        self._namespace = settings.namespace
        self.passed = settings.new_namespace or settings.namespace == DEFAULT_NAMESPACE

    async def check(self) -> None:
        """Raises StoreRefused. No key may be claimed, and no beat written, until it has passed."""
        if self.passed:
            return
        store, own = self._store, self._namespace
        if not await store.has_beats(own):
            if await self._has_records(DEFAULT_NAMESPACE) and not await self._has_records(own):
                raise StoreRefused(
                    f"The namespace {own!r} is empty, while this store has keys in {DEFAULT_NAMESPACE!r}, the default. "
                    "If they are this API's, their retries would run again: set store.namespace to "
                    f"{DEFAULT_NAMESPACE}. If they are another API's or another environment's, set "
                    "store.new_namespace: true."
                )
            await store.vitals(own)  # so that no other process has to search the store
        self.passed = True

    async def _has_records(self, namespace: str) -> bool:
        async for record in self._store.scan(namespace, None):
            if record.state is not State.RELEASED:
                return True
        return False
