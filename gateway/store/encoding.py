"""A record's description and its response, from and to their bytes."""

import os
from collections.abc import Sequence
from hashlib import blake2b, sha256

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from zstandard import ZstdError

from gateway.core.http.headers import Headers, to_lines
from gateway.core.records import Meta, Receiver, Record, Ref, StoredResponse, encode
from gateway.store.compression import compressed, decompress
from gateway.store.contract import INLINE, Unreadable

# The bits of a payload's first byte. _LARGE: the response is larger than INLINE, though the payload may not be.
_SEALED, _COMPRESSED, _LARGE = 1, 2, 4
_KEY_ID, _SALT = 4, 16
_NONCE = bytes(12)  # fixed, because each seal has a key of its own

_decode_meta = msgspec.msgpack.Decoder(Meta).decode


class _Written(msgspec.Struct, array_like=True, gc=False):
    """A StoredResponse of any format."""

    status: int
    lines: bytes | Headers  # format 1 has pairs
    body: bytes | None
    delivered_to: Receiver | None = None


_decode_response = msgspec.msgpack.Decoder(_Written).decode


def decode_meta(data: bytes) -> Meta:
    try:
        return _decode_meta(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Unreadable(f"a record is damaged: {error}") from None


def is_small(payload: bytes | None) -> bool:
    """Whether each duplicate may have a copy of its own."""
    return payload is not None and not (payload and payload[0] & _LARGE)


class Sealer:
    """Encodes and compresses responses, and encrypts them if there are keys. The first key encrypts; all decrypt."""

    def __init__(self, keys: Sequence[bytes] = ()) -> None:
        self._keys = {sha256(b"oncegate key id" + key).digest()[:_KEY_ID]: key for key in keys}
        self._first = next(iter(self._keys), None)

    def seal(self, response: StoredResponse, ref: Ref, fingerprint: bytes) -> bytes:
        data, flags = encode(response), 0
        if smaller := compressed(data):
            data, flags = smaller, _COMPRESSED | (_LARGE if len(data) > INLINE else 0)
        if self._first is None:
            return flags.to_bytes() + data
        salt = os.urandom(_SALT)
        sealed = _cipher(self._keys[self._first], salt).encrypt(_NONCE, data, _binding(ref, fingerprint))
        return b"".join(((flags | _SEALED).to_bytes(), self._first, salt, sealed))

    def open(self, record: Record) -> StoredResponse:
        payload = record.payload
        if not payload or (flags := payload[0]) > _SEALED | _COMPRESSED | _LARGE:
            raise Unreadable("a response is in an unknown encoding")
        data = payload[1:]
        try:
            if flags & _SEALED:
                key = self._keys.get(data[:_KEY_ID])
                if key is None:
                    raise Unreadable("a response is sealed with a key that is not in store.encryption_keys")
                cipher = _cipher(key, data[_KEY_ID : _KEY_ID + _SALT])
                data = cipher.decrypt(
                    _NONCE, memoryview(data)[_KEY_ID + _SALT :], _binding(record.ref, record.fingerprint)
                )
            found = _decode_response(decompress(data) if flags & _COMPRESSED else data)
            lines = found.lines if isinstance(found.lines, bytes) else to_lines(found.lines)
            return StoredResponse(found.status, lines, found.body, found.delivered_to)
        except (InvalidTag, msgspec.DecodeError, ZstdError):
            raise Unreadable("a stored response is damaged, or belongs to another record") from None


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    # One AES-GCM key with random nonces is good for 2**32 messages, which a busy fleet seals in days.
    return AESGCM(blake2b(key=key, salt=salt, digest_size=32).digest())


def _binding(ref: Ref, fingerprint: bytes) -> bytes:
    return ref.key + ref.id + fingerprint + ref.namespace.encode()
