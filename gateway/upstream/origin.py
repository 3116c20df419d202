"""One configured upstream: where to connect, and which Host to send."""

from urllib.parse import urlsplit

from gateway.config.certificates import client_context
from gateway.config.schema import UpstreamSettings
from gateway.upstream.transport import Transport


class Origin:
    def __init__(self, settings: UpstreamSettings) -> None:
        url = urlsplit(settings.url)
        name = (url.hostname or "").encode("idna")
        tls = client_context(settings.ca_file, settings.cert_file, settings.key_file) if settings.secure else None
        self.transport = Transport(name.decode(), url.port or (443 if tls else 80), tls, settings.keep_alive)
        self.authority = (b"[%b]" % name if b":" in name else name) + (b":%d" % url.port if url.port else b"")
        choice = settings.host_header or ("upstream" if tls else "preserve")
        # None keeps the client's.
        self.host = {"preserve": None, "upstream": self.authority}.get(choice.lower(), choice.encode())
