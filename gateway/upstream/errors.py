"""The two ways to get no answer. Everything in the gateway rests on telling them apart."""

import httpx


class NotSent(httpx.ConnectError):
    """No byte of the request left this process."""


class MaybeSent(httpx.TransportError):
    """The request may have reached the upstream, and no whole response came back."""
