"""A process that claims each line's keys as soon as it reads them, and prints those that it won."""

import sys

from gateway.core.life import Verdict
from tests.harness.store import Driver

db = Driver(*sys.argv[1:])
for line in sys.stdin:
    keys = line.split()
    found = db.together("claim", [db.new(key=key) for key in keys])
    print(*(key for key, one in zip(keys, found, strict=True) if one.verdict is Verdict.CLAIMED), flush=True)
db.shut()
