"""`oncegate check`, `schema` and `explain`: what the gateway makes of a config and a request, by its own code."""

import json
from collections.abc import Iterator
from math import inf
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import (
    Config,
    Data,
    HeaderLines,
    Method,
    Target,
    Upstream,
    body_from,
    fail,
    print_pairs,
    request_from,
)
from gateway.config.loading import Sources
from gateway.config.routing import Plan, plans
from gateway.config.schema import json_schema
from gateway.config.showing import printable, show
from gateway.config.values import suggest
from gateway.core.admission import Pass, Refuse, admit, refuse_target
from gateway.core.callers.names import Kind
from gateway.core.callers.rule import Caller, FieldName, places
from gateway.core.decide import Progress, decide
from gateway.core.errors.rendering import render
from gateway.core.facts import facts_of
from gateway.core.http.headers import to_lines
from gateway.core.http.request import Head, Request
from gateway.core.identity.fingerprint import Identity
from gateway.core.life import State
from gateway.core.problems import KINDS, Problem
from gateway.core.records import FORMAT, DecodedRecord, Receiver, Record, Ref, StoredResponse
from gateway.core.repeats import Note, overlap_of
from gateway.core.routing.matching import Matcher
from gateway.core.rules import Rules


def check(
    file: Annotated[Path | None, typer.Argument(metavar="[FILE]", help="The same as --config.")] = None,
    config: Config = None,
    upstream: Upstream = None,
) -> None:
    """Report every mistake in a config file. It connects to nothing."""
    if (config := file or config) is None:
        fail("name the file to check: --config FILE", 2)
    sources = Sources(config, {"--upstream": upstream})
    routes = len((settings := sources.load()).routes)
    print(printable(f"{config}: OK, with {routes} route{'' if routes == 1 else 's'}"))
    for plan in plans(settings):
        rules = plan.rules
        if rules.mode == "enforce" and rules.identity.default_caller and "content" in rules.identity.key.kinds:
            note = "has no `caller`, so a retry with a refreshed token and no key of its own runs again"
            print(
                printable(
                    f"The route {rules.route!r} {note}. If tokens are refreshed, state `caller.jwt` or `caller.auth`."
                )
            )
    if unnamed := sources.unnamed_store(settings):  # it may be started elsewhere, or with --store
        print(printable(f"Started from here as it is, `oncegate run` would say: {unnamed}"))


def schema() -> None:
    """Print the config file's JSON Schema, for editors."""
    print(json.dumps(json_schema(), indent=2))


_COMPARED = {"credentials": "compared", "auth": "sent to caller.auth.url"}
_UNCHECKED = {
    "jwt": ", if its token is valid (not checked here)",
    "auth": ", if the API knows the caller (not asked here)",
}
_SITUATIONS = {
    "If the key is new": None,
    "If it is running": State.IN_FLIGHT,
    "If it is completed": State.COMPLETED,
    "If it is unknown": State.UNKNOWN,
}


def explain(
    method: Method,
    target: Target,
    config: Config = None,
    header: HeaderLines = None,
    data: Data = None,
    upstream: Upstream = None,
    error: Annotated[
        str | None, typer.Option(metavar="CODE", help="Show this error as the route would send it.")
    ] = None,
) -> None:
    """Show the route that a request matches, its effective settings and its key."""
    *routes, fallback = plans(Sources(config, {"--upstream": upstream}).load())
    body = body_from(data)
    request = request_from(method, target, header, has_body=data is not None)

    plan = Matcher([(plan.pattern, plan) for plan in routes], fallback).match(request)
    if error is not None:
        _show_error(error, plan, request)
        return
    route = plan.rules.route + (" (no route matches)" if plan is fallback else "")
    print_pairs([("Route", route), ("Upstream", plan.upstream.shown), *_result(plan, request, body)])
    if fields := _fields(plan, request):
        print("\nFields")
        print_pairs(fields, "  ")
    print("\nSettings")
    print_pairs([(name, show(name, value)) for name, value in plan.settings], "  ")


def _show_error(code: str, plan: Plan, request: Request) -> None:
    if code not in KINDS:
        fail(f"{code!r} is not an error code{suggest(code, KINDS) or '; there are ' + ', '.join(KINDS)}", 2)
    original = {"outcome_unknown": 502, "response_not_stored": 201}.get(code)
    problem = Problem(code, "(What happened, and what to do.)", original_status=original)
    head = Head(method=request.method, target=request.target, headers=request.headers)
    status, headers, body = render(problem, head, request_id=request.id, rules=plan.rules)
    text = b"HTTP/1.1 %d\n%b\n%b" % (status, to_lines(headers), body)
    print(*(printable(line.decode(errors="replace")) for line in text.splitlines()), sep="\n")


def _result(plan: Plan, request: Request, body: bytes) -> list[tuple[str, object]]:
    try:
        refuse_target(request, plan.rules)
    except Problem as problem:
        return [("Result", f"refused: {problem.code}"), ("Reason", problem.detail)]
    observing = plan.rules.mode == "observe"
    admission = admit(plan.rules, request, body)
    if isinstance(admission, Pass):
        if admission.call and admission.call.cancels and admission.call.cancels.timed_out and not observing:
            return [("Result", "held back: it cancels a call that has timed out, which runs on for its retry")]
        return [("Result", f"passes through: {admission.reason}")]
    if isinstance(admission, Refuse):
        refused = "forwarded, and counted as would_reject" if observing else "refused"
        return [("Result", f"{refused}: {admission.problem.code}"), ("Reason", admission.problem.detail)]
    result = "forwarded, and counted" if observing else "protected"
    if admission.identity.generated:
        return [("Key", "generated"), ("Result", "sent again if the fence says that it did not act; never replayed")]
    lookup = admission.identity.lookup or "none: a value is missing, or a change needs settle.match"
    return [
        ("Key", admission.identity.key),
        (
            "Key kind",
            "content" if admission.identity.from_content else "random" if admission.identity.random else "plain",
        ),
        ("Fingerprint", admission.identity.fingerprint.hex()),
        *((f"Label {name}", value) for name, value in admission.identity.labels.items()),
        *([("Look-up", lookup)] if plan.rules.identity.lookup else []),
        ("Caller rule", "stable" if plan.rules.caller.stable else "not stable"),
        ("Result", result + _UNCHECKED.get(plan.rules.caller.kind, "")),
        *_decisions(plan.rules, request, admission.identity),
    ]


def _decisions(rules: Rules, request: Request, identity: Identity) -> Iterator[tuple[str, object]]:
    """What becomes of this request when its key is new, and when it repeats itself."""
    caller = Caller(None, {}) if rules.caller.kind in _UNCHECKED else rules.caller.identify(request)
    facts = facts_of(request, rules, identity, caller)
    listener = facts.meta.listener
    situations: dict[str, tuple[State | None, Receiver | None]] = {
        when: (state, None) for when, state in _SITUATIONS.items()
    }
    situations |= {"If its result was delivered": (State.COMPLETED, Receiver(listener, 0))} if listener else {}
    for when, (state, delivered_to) in situations.items():
        search = facts.search
        record = Record(
            ref=Ref("", facts.key_digest, search.record_id),
            version=FORMAT,
            state=state or State.RELEASED,
            fingerprint=search.fingerprint,
            id_scheme=search.id_scheme,
            token=b"first",
            created=0,
            since=0,
            status=0,
            meta=b"",
            age=inf,
        )
        records = [DecodedRecord(record, facts.meta, StoredResponse(200, b"", b"", delivered_to))] if state else []
        decision = decide(
            facts,
            Progress(can_wait=rules.wait > 0, notes=dict.fromkeys((listener, overlap_of(listener)), Note.NONE)),
            records,
            has_fence=bool,
        )
        step = decision.problem.code if decision.problem else decision.step.name.lower()
        yield when, f"{step}, because {decision.reason}"


def _fields(plan: Plan, request: Request) -> list[tuple[str, object]]:
    """What the route's caller rule makes of each header and cookie."""
    rule = plan.rules.caller
    lines: list[tuple[str, object]] = []
    for name in (FieldName(place, name) for place, values in places(request) for name in values):
        kind = rule.kind_of(name)
        if name == ("header", b"cookie") and name not in rule.fields:
            continue
        if kind is Kind.SELECTING or name in plan.rules.identity.include:
            meaning = "part of the request"
        elif rule.kind in _COMPARED:
            meaning = "harmless" if kind is Kind.HARMLESS else _COMPARED[rule.kind]
        else:
            used = name == rule.token if rule.kind == "jwt" else name in rule.fields
            steering = rule.kind != "none" and name.label in rule.named(None, {}, request).fields
            meaning = "names the caller" if used else "compared" if steering else "not looked at"
        lines.append((str(name), meaning))
    return lines
