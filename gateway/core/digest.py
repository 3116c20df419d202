"""Digests as records hold them. Changing one forgets every stored key."""

from hashlib import sha256

import msgspec

_encode = msgspec.msgpack.Encoder().encode


def digest(*parts: object) -> bytes:
    """128 bits of SHA-256 over a framed encoding, so that no part can run into the next."""
    return sha256(_encode(parts)).digest()[:16]


def key_digest(key: str) -> bytes:
    """Where a key's records are filed. Operators find them by this alone."""
    return sha256(key.encode(errors="surrogateescape")).digest()[:16]
