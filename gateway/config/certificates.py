"""Reads certificates and keys. Checking a config and running it both come through here."""

import ssl
from functools import cache
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_public_key


@cache
def _system_context() -> ssl.SSLContext:
    return ssl.create_default_context()  # slow, and many routes may want it


def client_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext:
    if not ca_file and not cert_file:
        return _system_context()
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError:
        raise ValueError(f"{ca_file} holds no PEM certificate") from None
    if cert_file:
        _load_pair(context, cert_file, key_file)
    return context


def server_context(cert_file: Path, key_file: Path | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    _load_pair(context, cert_file, key_file)
    return context


def renew(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    server_context(cert_file, key_file)  # first on a spare, since a pair that fails half-way spoils the context
    _load_pair(context, cert_file, key_file)


def _load_pair(context: ssl.SSLContext, cert_file: Path, key_file: Path | None) -> None:
    try:
        context.load_cert_chain(cert_file, key_file, password="")  # or OpenSSL would ask the terminal
    except OSError:
        raise ValueError(
            f"{cert_file} must hold a PEM certificate, and {key_file or 'also'} its private key with no passphrase"
        ) from None


def public_key(path: Path) -> Any:
    try:
        data = path.read_bytes()
        return (
            x509.load_pem_x509_certificate(data).public_key() if b"CERTIFICATE" in data else load_pem_public_key(data)
        )
    except (OSError, ValueError, UnsupportedAlgorithm):
        raise ValueError(f"{path} holds no PEM public key or certificate") from None
