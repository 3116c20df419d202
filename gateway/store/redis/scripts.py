"""The Lua scripts, and the record header that they share with Python."""

import struct
from hashlib import sha1
from importlib.resources import files

# As in lua/layout.lua: version, phase, id, fingerprint, id scheme, token, created, deadline, unknown_ttl, lease,
# status, and the size of the description.
HEADER = struct.Struct(">BB16s16s8s12sdddIHH")
_HELPERS = ("reading", "writing")


class Script:
    def __init__(self, *parts: str, when_full: bool = True) -> None:
        sources = (files(__package__).joinpath("lua", f"{name}.lua").read_bytes() for name in ("layout", *parts))
        self.source = b"#!lua flags=allow-oom\n" * when_full + b"".join(sources)
        digest = sha1(self.source, usedforsecurity=False).hexdigest().encode()
        # By the number of arguments. With hiredis' own packing, a new key would cost a twentieth more.
        start = b"$7\r\nEVALSHA\r\n$40\r\n%b\r\n$1\r\n1\r\n" % digest
        self._templates = [b"*%d\r\n" % (count + 4) + start + b"$%d\r\n%b\r\n" * (count + 1) for count in range(11)]

    def command(self, key: bytes, arguments: tuple[bytes, ...]) -> bytes:
        values: list[int | bytes] = [len(key), key]
        for argument in arguments:
            values += len(argument), argument
        return self._templates[len(arguments)] % tuple(values)


CLAIM = Script("claim_usual", *_HELPERS, "claim", when_full=False)
CONFIRM = Script("confirm")
UPDATE = Script("update_usual", *_HELPERS, "update")
OVERRULE = Script(*_HELPERS, "overrule")
INSPECT = Script(*_HELPERS, "inspect")
SWEEP = Script(*_HELPERS, "sweep")
BEAT = Script("beat")
DISCARD = Script("reading", "discard")
