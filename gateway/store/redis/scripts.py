"""The Lua scripts, one per transition, and the record header that they share with Python."""

import struct
from hashlib import sha1
from importlib.resources import files

import msgspec


class Header(msgspec.Struct, gc=False):
    """The start of a record, as `HEADER` in lua/common.lua."""

    version: int
    phase: int
    id: bytes
    fingerprint: bytes
    rule: bytes
    token: bytes
    created: float
    deadline: float
    unknown_ttl: float
    lease: int
    status: int
    meta_size: int


HEADER = struct.Struct(">BB16s16s8s12sdddIHH")


def split_record(data: bytes) -> tuple[Header, bytes, bytes]:
    """Its header, its description and its response."""
    header = Header(*HEADER.unpack_from(data))
    end = HEADER.size + header.meta_size
    return header, data[HEADER.size : end], data[end:]


def _source(name: str) -> bytes:
    return files(__package__).joinpath("lua", f"{name}.lua").read_bytes()


class Script:
    def __init__(self, name: str, when_full: bool = True) -> None:
        flags = b"#!lua flags=allow-oom\n" if when_full else b""
        self.source = flags + _source("common") + _source("writing") + _source(name)
        self.by_digest = b"EVALSHA", sha1(self.source, usedforsecurity=False).hexdigest().encode()


CLAIM = Script("claim", when_full=False)
RENEW = Script("renew")
COMPLETE = Script("complete")
RELEASE = Script("release")
ABANDON = Script("abandon")
OVERRULE = Script("overrule")
INSPECT = Script("inspect")
SWEEP = Script("sweep")
ERASE = Script("erase")
BEAT = Script("beat")
DISCARD = Script("discard")
