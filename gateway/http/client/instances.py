"""The instances behind one of an upstream's URLs: one for each address of its name, each with its health."""

import asyncio
import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable
from functools import partial
from math import inf
from time import monotonic

import httpx

from gateway.aio.tasks import Tasks
from gateway.config.upstream_schema import UpstreamSettings, UpstreamUrl
from gateway.http.client.pool import Address, Pool, Tls
from gateway.http.client.proxies import ProxiesBehind
from gateway.http.client.transport import fetch
from gateway.telemetry.log import event
from gateway.telemetry.metrics import InstanceState, Silence

_RESOLVE_EVERY = 5.0
# Busy traffic starts a look-up as soon as one is due. After this much longer, requests wait for it.
_STALE_AFTER = 1.0
# Not longer, so that an API stays in reach while the resolver hangs.
_WAIT_FOR_RESOLVER = 2.0
_PROBE_EVERY = 0.5
_PROBE_TIMEOUT = 2.0
_MAX_HEALTH_BODY = 1024 * 1024


class Instance(Pool):
    authority = b""  # its own name, as a Host
    failing = False  # its last health check failed
    watcher: asyncio.Task[None] | None = None

    @property
    def up(self) -> bool:
        return not self.refusing and not self.failing

    @property
    def trouble(self) -> str:
        if self.refusing:
            return f"refuses connections: {self.tls_trouble}" if self.tls_trouble else "refuses connections"
        return "fails its health check" if self.failing else ""

    @property
    def watched(self) -> bool:
        return self.watcher is not None and not self.watcher.done()

    async def accepts(self, seconds: float) -> bool:
        try:
            (await self.connect(seconds)).close()
        except OSError:
            return False
        return True


class InstanceGroup:
    def __init__(
        self,
        url: UpstreamUrl,
        settings: UpstreamSettings,
        tls: ssl.SSLContext | None,
        on_return: Callable[[], None],
        proxies: ProxiesBehind,
    ) -> None:
        """`on_return` is called when an instance that has refused a connection accepts one."""
        self._on_return, self._proxies = on_return, proxies
        self.url = url
        self._settings = settings
        self._tls = Tls(tls, url.host, shows_certificate=bool(settings.cert_file)) if tls else None
        self._tasks = Tasks()
        self._resolving: asyncio.Task[None] | None = None
        self._watching = False
        self.instances: list[Instance] = []
        self.trouble = ""  # why its name has no address
        self.fresh_until = -inf
        self._awaited_until = -inf  # how long requests wait for the look-up that is under way
        self.is_named = url.port is not None and not _is_address(url.host)
        if not self.is_named:
            self._set_addresses([Address(url.host, url.port)])
            self.fresh_until = inf

    def inherit(self, before: "InstanceGroup") -> None:
        """For a reload. The connections are new, since the certificates may be."""
        earlier = before.instances  # read once, since this runs on another thread
        self._set_addresses([instance.address for instance in earlier])
        self.fresh_until = before.fresh_until
        for instance, old in zip(self.instances, earlier, strict=True):
            instance.refusing, instance.failing = old.refusing, old.failing and self._settings.health is not None
            instance.has_accepted = old.has_accepted

    def start(self) -> None:
        self._watching = True
        for instance in self.instances:
            self._watch_if_needed(instance)
        if self._settings.health and self.is_named:
            self._tasks.keep(self._keep_resolving)

    def close(self) -> None:
        """Running requests can finish, and so can a look-up of the name that they wait for."""
        self._watching = False
        for instance in self.instances:
            _retire(instance)

    def states(self) -> dict[str, InstanceState]:
        """A name such as localhost has an IPv6 address on which nothing may ever have listened. That is no instance."""
        if self.trouble and not self.instances:
            return {self.url.authority.decode(): InstanceState("has no address", 0, Silence(False, {}))}
        families = {":" in one.address.host for one in self.instances if one.has_accepted}
        return {
            one.name: InstanceState(one.trouble, one.running, one.silence())
            for one in self.instances
            if not families or (":" in one.address.host) in families
        }

    async def check(self) -> None:
        """Finds out now which instances accept connections, though no request may come."""
        if self.is_named and monotonic() > self.fresh_until:
            await asyncio.wait([self.resolve()])
        await asyncio.gather(*(one.accepts(_PROBE_TIMEOUT) for one in self.instances if not one.watched))

    def resolve(self) -> asyncio.Task[None]:
        """Looks the name up again, unless that is under way. After a failure the known addresses stay."""
        if self._resolving is None or self._resolving.done():
            now = monotonic()
            self._awaited_until = now + _WAIT_FOR_RESOLVER if now > self.fresh_until + _STALE_AFTER else -inf
            self._resolving = self._tasks.spawn(self._resolve())
        return self._resolving

    async def wait_if_stale(self, deadline: float) -> None:
        """After a quiet time, the known addresses may be someone else's."""
        if self._resolving and (seconds := min(self._awaited_until, deadline) - monotonic()) > 0:
            await asyncio.wait([self._resolving], timeout=seconds)

    async def _resolve(self) -> None:
        host, port = self.url.host, self.url.port
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:  # the second, for a name that IDNA refuses
            self.trouble = f"can't resolve {host}: {error}"
        else:
            self._set_addresses(list(dict.fromkeys(Address(str(entry[4][0]), port) for entry in found)))
        self.fresh_until = monotonic() + _RESOLVE_EVERY

    async def _keep_resolving(self) -> None:
        while self._watching:
            await self.resolve()
            await asyncio.sleep(_RESOLVE_EVERY)

    def _set_addresses(self, addresses: list[Address]) -> None:
        known = {instance.address: instance for instance in self.instances}
        self.instances = [
            known.pop(address)
            if address in known
            else Instance(address, tls=self._tls, keep_alive=self._settings.keep_alive, proxies=self._proxies)
            for address in addresses
        ]
        for instance in known.values():
            _retire(instance)
        for instance in self.instances:
            instance.authority, instance.on_refusal = self.url.authority, partial(self._watch_if_needed, instance)
            instance.on_return = self._on_return
            self._watch_if_needed(instance)

    def _watch_if_needed(self, instance: Instance) -> None:
        """Checks on an instance for as long as it refuses connections, or for good if there is a health check."""
        needed = instance in self.instances and (instance.refusing or self._settings.health)
        if self._watching and needed and not instance.watched:
            instance.watcher = self._tasks.keep(partial(self._watch, instance))

    async def _watch(self, instance: Instance) -> None:
        health, was_up = self._settings.health, True
        while True:
            if health:
                instance.failing = not await self._is_healthy(instance, health.path, max(health.every, 1))
            if instance.up != was_up:
                was_up = instance.up
                if was_up:
                    event("peer_up", f"The upstream at {instance.address} is back")
                else:
                    event("peer_down", f"The upstream at {instance.address} {instance.trouble}", logging.WARNING)
            if not health and instance.up:
                return
            await asyncio.sleep(health.every if health else _PROBE_EVERY)
            if not health and instance.refusing:
                await instance.accepts(_PROBE_TIMEOUT)

    async def _is_healthy(self, instance: Instance, path: str, seconds: float) -> bool:
        headers = [(b"Host", self._settings.fixed_host or instance.authority), (b"User-Agent", b"oncegate-health")]
        request = httpx.Request("GET", self.url.prefix + path, headers=headers)
        try:
            return (await fetch(instance, request, seconds=seconds, limit=_MAX_HEALTH_BODY)).status < 400
        except httpx.HTTPError:
            return False


def _retire(instance: Instance) -> None:
    if instance.watcher:
        instance.watcher.cancel()
    instance.close()


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
