"""Changing keys from a terminal: say what will follow, ask, and then do it."""

import asyncio
import json
import sys
from collections import Counter
from functools import partial
from time import monotonic
from typing import NamedTuple

from gateway.admin import bulk
from gateway.admin.filters import Filter
from gateway.admin.key_files import MAX_SIZE, caution_about
from gateway.admin.records import Action, KeyAdmin
from gateway.admin.views import InDoubt, meta_of, view
from gateway.cli.common import fail, read_file
from gateway.cli.records import print_record
from gateway.cli.session import IN_DOUBT, audit, confirm
from gateway.config.showing import printable
from gateway.core.life import State
from gateway.core.settling import SuppliedResponse
from gateway.store.contract import Result

_FOLLOWS = {
    "release": "a retry will run",
    "resolve": "retries get the response that you give",
    "erase": "the response and the labels are gone for good, and no retry runs",
}


class Manner(NamedTuple):
    yes: bool
    as_json: bool
    replace: bool = False


async def one(
    keys: KeyAdmin,
    action: Action,
    key: str,
    *,
    record_id: str | None,
    response: SuppliedResponse | None,
    manner: Manner,
) -> None:
    record = await keys.pick(action, key, record_id=record_id, replace=manner.replace)
    follows = f"retries get {response.status}" if response else _FOLLOWS[action]
    follows += " a second time" * (action == "release" and record.state is State.COMPLETED)
    if response and (caution := caution_about(response)):
        _say(f"The response has {caution}.")
    if not manner.yes:
        print_record(view(record), sys.stderr)
        size = f", with {len(response.body or b''):,} bytes" if response else ""
        confirm(f"{action.title()} it? Then {follows}{size}.")
    try:
        result = await keys.change(action, record, response=response, audit=audit)
    except asyncio.CancelledError:
        raise InDoubt({"action": action, "key": key, "route": meta_of(record).route}, "it was interrupted") from None
    print(json.dumps(result, indent=2) if manner.as_json else printable(f"{action.title()}d {key}: {follows}."))
    if action == "erase" and (warning := await keys.scrub()):
        fail(warning)


async def many(keys: KeyAdmin, action: Action, which: Filter | str, *, manner: Manner) -> None:
    """`which` is a filter, or the name of a file."""
    if isinstance(which, Filter):
        plan = await bulk.plan_by_filter(keys, action, which)
    else:
        plan = await bulk.plan_from_file(keys, action, read_file(which, MAX_SIZE), replacing=manner.replace)
    _describe(plan)
    if plan.changes and not manner.yes:
        confirm("Go on?")
    shown_at = monotonic()
    try:
        async for changed in bulk.carry_out(keys, plan, partial(audit, quietly=True)):
            if monotonic() > shown_at + 1:
                shown_at = monotonic()
                _say(f"{changed:,} of {len(plan.changes):,}")
    except asyncio.CancelledError:
        plan.failure = "it was interrupted"
    result = plan.result()
    if plan.changes:
        ending = Result.IN_DOUBT if plan.in_doubt else Result.DONE if plan.changed else Result.REFUSED
        await audit(f"An operator {action}d many keys", {"action": action, "count": plan.changed, "result": ending})
    if manner.as_json:
        print(json.dumps({"action": action, **result}, indent=2))
    else:
        for label, name in (("Skipped", "skipped"), ("In doubt:", "in_doubt")):
            for one in result[name]:
                print(printable(f"{label} {one['key']}: {one['reason'].replace('`replace`', '--replace')}."))
        print(f"{action.title()}d {plan.changed:,} records.")
    left = f" {result['not_tried']:,} were not tried." * bool(result["not_tried"])
    if plan.in_doubt:
        fail(f"{len(plan.in_doubt):,} records are in doubt: look at them once the store is back.{left}", IN_DOUBT)
    if plan.failure:
        fail(f"stopped: {plan.failure}.{left}")
    if plan.skipped:
        fail(f"{len(plan.skipped):,} records were skipped")


def _describe(plan: bulk.Plan) -> None:
    summary, action = plan.summary(), plan.action
    routes = ", ".join(f"{count:,} of {route}" for route, count in summary["routes"].items())
    _say(
        printable(f"{summary['count']:,} records to {action}{f' ({routes})' * bool(routes)}. Then {_FOLLOWS[action]}.")
    )
    if summary["completed"] and action != "erase":
        fate = "will run a second time" if action == "release" else "their responses will be replaced"
        _say(f"{summary['completed']:,} of them have completed, and {fate}.")
    cautions = Counter(caution_about(change.response) for change in plan.changes if change.response)
    for caution, count in cautions.items():
        if caution:
            _say(f"{count:,} of the responses have {caution}.")
    if plan.skipped:
        _say(f"{len(plan.skipped):,} more can't be {action}d.")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
