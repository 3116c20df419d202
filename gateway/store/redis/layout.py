"""The names of records in Redis, and records from their bytes. lua/layout.lua describes both."""

import re
from binascii import hexlify
from typing import Any

from gateway.core.life import LAPSED, RUNNING, State, state_of
from gateway.core.records import Record, Ref
from gateway.store.contract import (
    unreadable_record,
)
from gateway.store.redis.scripts import HEADER

RECORD_NAME = re.compile(rb".*:\{([0-9a-f]{2})\}([0-9a-f]{30})(?::([0-9a-f]{32}))?")
NO_ID = bytes(16)  # of a key's first record, if that can't be read
UNFINISHED_SETS = (b":running4", b":lapsed4", b":running3", b":lapsed3", b":running2", b":running", b":lapsed")


def bucket_name(namespace: str, number: int) -> bytes:
    return b"%b:{%02x}" % (namespace.encode(), number)


def first_name(ref: Ref) -> bytes:
    return b"%b:{%02x}%b" % (ref.namespace.encode(), ref.key[0], hexlify(ref.key[1:]))


def record_in(ref: Ref, now: float, data: bytes, expires: int | None = None) -> Record:
    version, phase, own_id, fingerprint, id_scheme, token, created, deadline, _, _, status, size = HEADER.unpack_from(
        data
    )
    state = state_of(phase, deadline, now)
    since = created if state is State.IN_FLIGHT else deadline
    return Record(
        ref=Ref(ref.namespace, ref.key, own_id),
        version=version,
        state=state,
        fingerprint=fingerprint,
        id_scheme=id_scheme,
        token=token,
        created=created,
        since=since,
        status=status,
        meta=data[HEADER.size : HEADER.size + size],
        payload=data[HEADER.size + size :] or None,
        expires=None if phase == RUNNING else expires,
        age=now - since,
        grace=max(deadline - now, 0) if phase == LAPSED else 0,
    )


def records_in(ref: Ref, reply: list[Any]) -> list[Record]:
    """Of the time, and an entry or an unreadable record's name for each."""
    records = []
    for entry in reply[1:]:
        if isinstance(entry, bytes):
            match = RECORD_NAME.fullmatch(entry)
            own_id = bytes.fromhex(match[3].decode()) if match and match[3] else NO_ID
            records.append(unreadable_record(Ref(ref.namespace, ref.key, own_id)))
        else:
            records.append(record_in(ref, reply[0], *entry))
    return records
