"""One store in memory, which runs the real operations on rows, and each gateway's unreliable link to it."""

from collections import defaultdict

from msgspec.structs import replace

from gateway.core.life import UNFINISHED, State
from gateway.core.records import Ref
from gateway.store.contract import StoreUnavailable
from gateway.store.encoding import decode_meta
from gateway.store.rows import KeyRows, RowStore
from tests.simulation.loop import NODE, Injected

TIMEOUT = 0.5


class Records:
    def __init__(self, loop):
        self._loop = loop
        self._rows = defaultdict(dict)
        self.down_until = 0
        self.leasing_until = 0  # a claim or a renewal that lands late keeps its key in flight for one more lease
        self.has_forgotten = False
        self.marked_at = {}  # by route

    def apply(self, ref, run):
        rows = self._rows[ref.namespace, ref.key]
        view = KeyRows(ref.namespace, [replace(row) for row in rows.values()], int(self._loop.now * 1000))
        result = run(view)
        for slot in view.gone:
            rows.pop(slot, None)
        if view.first_moved_to:
            rows[view.first_moved_to] = replace(rows.pop(b""), slot=view.first_moved_to)
        rows |= view.written
        if ref.namespace.endswith("~marks"):
            for row in view.written.values():
                if row.id:
                    self.marked_at.setdefault(decode_meta(row.meta).route, self._loop.now)
        return result

    def unsettled(self, state=None):
        refs = [
            Ref(namespace, key, row.id)
            for (namespace, key), rows in self._rows.items()
            for row in rows.values()
            if row.phase in UNFINISHED
        ]
        found = (self.apply(ref, lambda rows, ref=ref: rows.load(ref)) for ref in refs)
        return [record for record in found if record and state in (None, record.state)]

    def forget(self):
        self._rows.clear()
        self.has_forgotten = True


class Link(RowStore):
    def __init__(self, world):
        self._world = world
        self._broken = set()  # operations on a key that always fail

    def _submit(self, operation, *, large=False):
        world, ref = self._world, operation.ref
        what = operation.update.change if operation.update else operation.run.__qualname__.split(".")[1]
        if world.nemesis.does("bug") and what in ("complete", "release", "abandon", "withdraw"):
            self._broken.add((what, ref.key))
        if (what, ref.key) in self._broken and not world.mended:
            raise Injected
        name = world.key_names.get(ref.key, "")
        return self._call(f"{NODE.get()} {what} {name}", lambda: world.records.apply(ref, operation.run))

    def _call(self, what, run):
        world = self._world
        loop, nemesis, rng, records = world.loop, world.nemesis, world.rng, world.records
        future = loop.create_future()

        def answer(result):
            if not future.done():
                timeout.cancel()
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)

        def on_its_way(seconds):
            if " renew " in what or " claim " in what:
                records.leasing_until = max(records.leasing_until, loop.now + seconds + 0.01)
            return seconds

        def delay():
            return on_its_way(rng.choice([0.1, 0.6, 3]) if nemesis.does("delay") else rng.random() / 500)

        def arrive():
            if nemesis.does("forget"):
                world.note("the store forgets everything")
                records.forget()
            result = run()
            if what:
                world.note(what, result)
            if nemesis.does("repeat"):
                loop.later(
                    on_its_way(rng.choice([0.001, 0.5, 3])), lambda: what and world.note(f"{what}, repeated", run())
                )
            if nemesis.does("lose reply"):
                world.note(f"the reply to {what} is lost")
            else:
                loop.later(delay(), answer, result)

        timeout = loop.later(TIMEOUT, lambda: answer(StoreUnavailable("no answer")))
        if nemesis.does("outage"):
            records.down_until = loop.now + rng.choice([0.5, 2, 5])
            world.note(f"the store is down for {records.down_until - loop.now:.1f}s")
        if loop.now < records.down_until:
            loop.later(0.001, answer, StoreUnavailable("refused", maybe_applied=False))
        elif not nemesis.does("lose request"):
            loop.later(delay(), arrive)
        return future

    async def _pages(self, namespace, *, unfinished):
        yield await self._call("", lambda: self._world.records.unsettled(State.UNKNOWN))

    open = close = find = sweep = vitals = None  # the engine calls none of these
