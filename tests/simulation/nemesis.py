"""Chooses the faults. Each seed has its own mix of them, so that a rare one is not always drowned by the others."""

from tests.simulation.loop import NODE

# The chance of each fault at each opportunity, in the seeds that have it.
CHANCES = {
    "crash": 0.004, "freeze": 0.01, "cancel": 0.01, "exception": 0.01, "bug": 0.05, "lose request": 0.05,
    "lose reply": 0.05, "delay": 0.08, "repeat": 0.05, "outage": 0.01, "forget": 0.01, "refuse": 0.1, "hang up": 0.15,
    "stall": 0.15, "operator": 1, "fence down": 0.4, "restart": 0.15, "reload": 0.3, "erase": 0.3,
}  # fmt: skip
# The task of a loop under `Tasks.keep`, which only a gateway's end cancels.
_LASTING = "keep_going"


class Nemesis:
    def __init__(self, rng, note):
        self._rng, self.note = rng, note
        self.chances = {name: chance for name, chance in CHANCES.items() if rng.random() < 0.35}

    def calm_down(self):
        self.chances = {}

    def does(self, fault):
        return fault in self.chances and self._rng.random() < self.chances[fault]

    def may_stop(self, node):
        if not self.chances or node.dead or node.thaws_at > node.loop.now:
            return
        if self.does("crash"):
            self.note(f"{node} crashes")
            node.crash()
        elif self.does("freeze"):
            self.freeze(node)

    def freeze(self, node):
        seconds = self._rng.choice([0.3, 2.5, 4, 6])
        self.note(f"{node} freezes for {seconds}s")
        node.thaws_at = node.loop.now + seconds

    def breaks(self, coroutine):
        # Alone on the stack, that task has not begun, so there is no line for a bug to be in.
        if not self.does("exception") or coroutine.in_a_lock or _where(coroutine) == _LASTING:
            return False
        self.note(f"{NODE.get()} meets an exception in {_where(coroutine)}")
        return True

    def may_cancel(self, coroutine):
        if self.does("cancel") and getattr(coroutine.inner, "__name__", "compiled") != _LASTING:
            self.note(f"{NODE.get()} will cancel {_where(coroutine)}")
            coroutine.loop.call_later(self._rng.choice([0, 0, 0.001, 0.1]), coroutine.task.cancel)


def _where(coroutine):
    return " > ".join(code.co_name for code in coroutine.frames())
