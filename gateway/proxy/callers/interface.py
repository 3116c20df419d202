"""What the proxy asks of a route's `caller` rule."""

from typing import Protocol

from gateway.core.callers.rule import Caller, CallerRule
from gateway.core.request import Request


class Callers(Protocol):
    async def identify(self, request: Request) -> Caller:
        """What tells this request's caller from others. Raises Problem if that can't be known."""


class FieldCallers:
    """The rules that only read the request's own headers and cookies."""

    def __init__(self, rule: CallerRule) -> None:
        self._rule = rule

    async def identify(self, request: Request) -> Caller:
        return self._rule.identify(request)
