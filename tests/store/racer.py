"""A process that claims each line's keys as soon as it reads them, and prints those that it won."""

import sys

from tests.harness.store import Driver

db = Driver(*sys.argv[1:])
for line in sys.stdin:
    keys = line.split()
    found = db.claim_all([db.new(key=key) for key in keys])
    print(*(key for key, one in zip(keys, found, strict=True) if one.granted), flush=True)
db.shut()
