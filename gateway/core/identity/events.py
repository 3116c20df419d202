"""A CloudEvent's data. Some senders give one id to many events, which only their data tells apart."""

import binascii
import contextlib
from dataclasses import replace
from hashlib import sha256

from gateway.core.http.request import Request
from gateway.core.identity import documents
from gateway.core.identity.content import Content, Ignored


def data_digest(request: Request, content: Content, ignore: Ignored) -> bytes:
    """The same for the data in a body of its own, and in an envelope, whose other members may change on the way."""
    if b"ce-id" in request.fields:
        if not content.body:
            return _without_data([b"".join(request.fields.get(name, ())) for name in (b"ce-type", b"ce-subject")])
        return sha256(content.canonical_json(replace(ignore, spelling=True)) or content.body).digest()
    try:
        envelope = content.json()[0]
        documents.remove(envelope, ignore.json)
        data = documents.lookup(envelope, ("data",))
        if data is None:
            if not (data := documents.lookup(envelope, ("data_base64",))):
                return _without_data(
                    [str(documents.lookup(envelope, (name,)) or "").encode() for name in ("type", "subject")]
                )
            with contextlib.suppress(binascii.Error, TypeError):
                return sha256(binascii.a2b_base64(data)).digest()
        plain = data.encode() if isinstance(data, str) else documents.canonical(data, (), by_value=True)
        return sha256(plain).digest()
    except ValueError:
        return sha256(content.body).digest()


def _without_data(type_and_subject: list[bytes]) -> bytes:
    """Then these two are all that the event says."""
    return sha256(b"\0".join(type_and_subject)).digest()
