"""Partitions between processes, on the loopback of a network namespace of their own. Needs root.

A process is known by its group id when it connects, and by its ports when it is connected to.
"""

import itertools
import os
import subprocess
import sys

from tests.harness.processes import program

_INSIDE = "CHAOS_OWN_NETWORK"


def isolated(*arguments):
    """The command that runs Python with `arguments` in a new namespace."""
    script = f'{program("ip")} link set lo up && {_INSIDE}=$(readlink /proc/self/ns/net) exec "$@"'
    return [program("unshare"), "--net", "sh", "-c", script, "sh", sys.executable, *map(str, arguments)]


def is_isolated():
    return _INSIDE in os.environ and os.environ[_INSIDE] == os.readlink("/proc/self/ns/net")


def _nft(*lines):
    assert is_isolated(), "these rules must never touch the machine's own network"
    subprocess.run([program("nft"), "-f", "-"], input="\n".join(lines), text=True, check=True)


class Network:
    def __init__(self, processes):
        """Before they start."""
        for group, process in enumerate(processes, 50_000):
            process.group = group
        _nft(
            "flush ruleset",
            "add table inet chaos",
            "add chain inet chaos out { type filter hook output priority 0; }",
            "add chain inet chaos in { type filter hook input priority 0; }",
            *(f"add rule inet chaos out ct state new meta skgid {p.group} ct mark set {p.group}" for p in processes),
        )

    def drop(self, senders, receivers):
        """Packets vanish on their way from one side to the other. Nobody is told."""
        rules = []
        for sender, receiver in itertools.product(senders, receivers):
            rules += [f"ct mark {sender.group} ct direction original tcp dport {port}" for port in receiver.ports]
            rules += [f"ct mark {receiver.group} ct direction reply tcp sport {port}" for port in sender.ports]
        _nft(*(f"add rule inet chaos in {rule} drop" for rule in rules))

    def split(self, side, others):
        self.drop(side, others)
        self.drop(others, side)

    def heal(self):
        _nft("flush chain inet chaos in")
