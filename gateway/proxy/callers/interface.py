"""What the proxy asks of a route's `caller` rule."""

from typing import Protocol

from gateway.core.request import Request
from gateway.core.rules import Rules


class Callers(Protocol):
    async def identify(self, request: Request) -> object:
        """What tells this request's caller from others. Raises Problem if that can't be known."""


class FieldCallers:
    """The rules that only read the request's own headers and cookies."""

    def __init__(self, rules: Rules) -> None:
        self._rule = rules.caller
        self._key_headers = rules.sameness.key.headers

    async def identify(self, request: Request) -> object:
        return self._rule.identify(request, self._key_headers)
