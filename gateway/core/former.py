"""A request as format 1 saw it. This is worked out only when a claim meets a record of that format."""

from gateway.core import format1
from gateway.core.callers.rule import Caller
from gateway.core.content import Content
from gateway.core.digest import digest
from gateway.core.documents import Body
from gateway.core.life import Former
from gateway.core.request import Request, site
from gateway.core.rules import Rules


def former(rules: Rules, request: Request, body: Body, *, caller: Caller, key: str | None = None) -> Former:
    """`key` replaces a key that format 1 read in another way."""
    rule, content = rules.sameness, Content(request, body)
    parts = [key] if key else rule.key.find(request, content) or []
    compared = format1.compared(request, content, rule.ignore) if rule.compare or "" in parts else None
    parts = [part or digest(compared).hex() for part in parts]
    scope = (parts, rule.key.signature, request.method, site(request.host), request.segments) if rule.scoped else parts
    name = format1.credentials(request, rule.key) if rules.caller.kind == "credentials" else caller.name
    return Former(digest(scope, rules.caller.digest, name), digest(scope, compared if rule.compare else None))
