"""Changes to many keys: first a plan, whose size the operator sees, and then the changes to just those records."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gateway.admin.filters import Filter
from gateway.admin.key_files import Entry, entries_in
from gateway.admin.records import Action, Audit, KeyAdmin, obstacle_to
from gateway.admin.views import Declined, InDoubt, View, meta_of
from gateway.aio.tasks import gather_all
from gateway.core.life import State
from gateway.core.records import Record, Ref
from gateway.core.settling import SuppliedResponse
from gateway.store.contract import StoreUnavailable

_AT_ONCE = 50


class Change(NamedTuple):
    record: Record
    response: SuppliedResponse | None = None


@dataclass
class Plan:
    """It also keeps count while it is carried out, so that it is right at every moment."""

    action: Action
    changes: list[Change] = field(default_factory=list)
    skipped: list[View] = field(default_factory=list)  # each with its key and the reason
    in_doubt: dict[Ref, View] = field(default_factory=dict)  # likewise
    changed: int = 0
    tried: int = 0
    failure: str | None = None  # of the store, after which nothing more is tried

    def summary(self) -> View:
        return {
            "count": len(self.changes),
            "completed": sum(change.record.state is State.COMPLETED for change in self.changes),
            "routes": dict(Counter(meta_of(change.record).route for change in self.changes).most_common()),
            "skipped": self.skipped,
        }

    def result(self) -> View:
        """`skipped` and `not_tried` are unchanged."""
        left = {"in_doubt": [*self.in_doubt.values()], "not_tried": len(self.changes) - self.tried}
        return {"changed": self.changed, "count": len(self.changes), "skipped": self.skipped, **left}


async def plan_by_filter(keys: KeyAdmin, action: Action, wanted: Filter) -> Plan:
    if wanted == Filter():
        raise Declined("invalid", "Name a key, or give at least one filter")
    if action == "release" and wanted.state is None:  # a completed key would run again, so that must be asked for
        wanted = replace(wanted, state=State.UNKNOWN)
    plan = Plan(action)
    async for record in keys.search(wanted):
        if obstacle := obstacle_to(action, record):
            plan.skipped.append(_about(record, obstacle))
        else:
            plan.changes.append(Change(record))
    return plan


async def plan_from_file(keys: KeyAdmin, action: Action, data: bytes, *, replacing: bool = False) -> Plan:
    """A mistake in any line changes nothing."""
    plan, entries, lines = Plan(action), entries_in(data, action), dict[Ref, int]()

    async def pick(entry: Entry) -> Record | Declined:
        try:
            return await keys.pick(action, entry.key, record_id=entry.id, seen=entry.revision, replace=replacing)
        except Declined as declined:
            return declined

    for start in range(0, len(entries), _AT_ONCE):
        some = entries[start : start + _AT_ONCE]
        for entry, record in zip(some, await gather_all(map(pick, some)), strict=True):
            if isinstance(record, Declined):
                plan.skipped.append({"key": entry.key, "reason": str(record)})
            elif action == "release" and record.state is State.COMPLETED:
                plan.skipped.append(_about(record, "It has completed, so it would run a second time"))
            elif record.ref in lines:
                raise Declined("invalid", f"Lines {lines[record.ref]} and {entry.line} are about the same record")
            elif action == "release" and entry.status not in (None, record.status):
                raise Declined("invalid", f"Line {entry.line}: it has a status of its own. Did you mean `resolve`?")
            elif entry.response and not entry.has_body and entry.response.status == record.status >= 400:
                why = f'{record.status} is what left the key unknown. Give the "status" and "body" that retries get'
                raise Declined("invalid", f"Line {entry.line}: {why}")
            else:
                lines[record.ref] = entry.line
                plan.changes.append(Change(record, entry.response))
    return plan


async def carry_out(keys: KeyAdmin, plan: Plan, audit: Audit) -> AsyncIterator[int]:
    """Yields how many it has changed so far."""

    async def make(change: Change) -> None:
        record = change.record
        plan.tried += 1
        plan.in_doubt[record.ref] = _about(record, "It was being changed when the command was stopped")
        try:
            await keys.change(plan.action, record, response=change.response, audit=audit)
            plan.changed += 1
        except InDoubt as doubt:
            plan.in_doubt[record.ref]["reason"] = plan.failure = str(doubt)
            return
        except Declined as declined:
            plan.skipped.append(_about(record, str(declined)))
        except StoreUnavailable as error:
            plan.failure = str(error)
            plan.skipped.append(_about(record, f"The store failed: {error}"))
        del plan.in_doubt[record.ref]

    while plan.tried < len(plan.changes) and not plan.failure:
        await gather_all(map(make, plan.changes[plan.tried : plan.tried + _AT_ONCE]))
        yield plan.changed
    if plan.action == "erase" and plan.changed:
        plan.failure = await keys.scrub() or plan.failure


def _about(record: Record, reason: str) -> View:
    return {"key": meta_of(record).key, "id": record.ref.id.hex(), "reason": reason}
