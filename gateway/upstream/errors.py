"""The two ways to get no answer. Everything in the gateway rests on telling them apart."""

import httpx


class NotSent(httpx.ConnectError):
    """No byte of the request left this process."""


class Stale(NotSent):
    """The connection ended before the request was written. Another may do."""


class TooLate(NotSent):
    """The caller's time to send had passed."""


class MaybeSent(httpx.TransportError):
    """The request may have reached the upstream, and no whole response came back."""
