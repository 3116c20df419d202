"""The steps of admission that need I/O: reading the body, and finding out who the caller is."""

from gateway.core import answers
from gateway.core.admission import Pass, ReadBody, Refuse, admit_body, admit_size
from gateway.core.callers.rule import Caller
from gateway.core.former import former
from gateway.core.life import Former
from gateway.core.request import Request
from gateway.engine.keyed import KeyedRequest
from gateway.proxy.examining import Examiner
from gateway.proxy.routes import Route
from gateway.proxy.upload import Upload
from gateway.telemetry.trace import Trace


class Unidentified:
    """A request whose head has not ruled out that it is protected. Its methods raise Problem to refuse it."""

    __slots__ = ("_examiner", "_trace", "request", "route", "upload")

    def __init__(self, request: Request, route: Route, *, upload: Upload, examiner: Examiner, trace: Trace) -> None:
        self.request = request
        self.route = route
        self.upload = upload
        self._examiner = examiner
        self._trace = trace

    async def identify(self, step: ReadBody) -> KeyedRequest | None:
        """None if the request is to pass through."""
        # Where the head has the key, a caller who will be refused uploads nothing.
        caller = await self.route.callers.identify(self.request) if step.key else None
        await self.read()
        return await self.examine(step, caller)

    async def read(self) -> None:
        rules = self.route.rules
        try:
            size = await self.upload.read_up_to(rules.max_request_size, self._trace)
        except OSError:
            raise answers.overloaded("has no disk space for a large request") from None
        if refusal := admit_size(rules, size):
            raise refusal.problem

    async def examine(self, step: ReadBody, caller: Caller | None = None) -> KeyedRequest | None:
        request, route, body = self.request, self.route, self.upload.spool
        admission = await self._examiner.run(admit_body, route.rules, request, self.upload, key=step.key)
        if isinstance(admission, Pass):
            return None
        if isinstance(admission, Refuse):
            raise admission.problem
        self._trace.key = admission.identity.key
        return KeyedRequest(
            request=request,
            body=body,
            rules=route.rules,
            upstream=route.upstream,
            identity=admission.identity,
            caller=await route.callers.identify(request) if caller is None else caller,
            former=self._former,
            fences=route.fences,
            lookup_server=route.lookup_server,
            joined_key=route.rules.sameness.key.as_joined(request, admission.identity.key),
        )

    async def _former(self, caller: Caller, key: str | None) -> Former:
        return await self._examiner.run(former, self.route.rules, self.request, self.upload, caller=caller, key=key)
