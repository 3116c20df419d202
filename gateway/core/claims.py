"""From the decision to run a request to the claim that the store is asked for."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from gateway.core.decide import Decision
from gateway.core.digest import digest
from gateway.core.facts import Facts
from gateway.core.records import Claim, DecodedRecord, Meta, Ref, encode, leaving_history


def new_token() -> bytes:
    """Each attempt has its own, since a fence may have shut the last one out for good."""
    return os.urandom(12)


def claim_for(facts: Facts, run: Decision, records: Sequence[DecodedRecord], *, namespace: str, lease: int) -> Claim:
    """`records` are those that `decide` saw."""
    claim = Claim(
        ref=Ref(namespace, facts.key_digest, facts.search.record_id),
        fingerprint=facts.search.fingerprint,
        id_scheme=facts.search.id_scheme,
        token=new_token(),
        lease=lease,
        unknown_ttl=int(facts.unknown_ttl * 1000),
        meta=encode(facts.meta),
        searches=facts.searches,
        needs_age=bool(facts.meta.listener),
    )
    return _beside(records, claim, facts.meta, run) if records else claim


def _beside(records: Sequence[DecodedRecord], claim: Claim, meta: Meta, run: Decision) -> Claim:
    """The new record replaces those that were released or are taken over, and carries on their history."""
    earlier = [*run.history, run.takes_over] if run.takes_over else run.history
    if with_history := [one for one in earlier if one.meta.history]:
        latest = max(with_history, key=lambda one: one.record.since)
        meta = replace(meta, history=latest.meta.history)
        claim = replace(claim, release_update=leaving_history(meta, latest.record.expires or 0))
    if run.overlaps:
        meta = replace(meta, overlapped=True)
    if run.takes_over:  # the first request is the one that may have acted
        meta = replace(meta, request_id=run.takes_over.meta.request_id)
        claim = replace(claim, takes_over=run.takes_over.record)
    seen, replaces = [one.record for one in records], [one.record for one in earlier]
    if any(record.ref == claim.ref and record not in replaces for record in seen):
        # That record is of the 307 which the request has followed, and it stays.
        claim = replace(claim, ref=replace(claim.ref, id=digest(claim.ref.id, claim.token)))
    return replace(claim, meta=encode(meta), expected=seen, replaces=replaces)
