"""One configured upstream: where to connect, and which Host to send."""

from urllib.parse import urlsplit

from gateway.config.certificates import client_context
from gateway.config.schema import UpstreamSettings
from gateway.core.forwarding import forwarded_headers, with_host
from gateway.core.headers import Headers, serialize
from gateway.core.request import Request
from gateway.http.client.pool import Pool


class Upstream:
    def __init__(self, settings: UpstreamSettings) -> None:
        url = urlsplit(settings.url)
        name = (url.hostname or "").encode("idna")
        tls = client_context(settings.ca_file, settings.cert_file, settings.key_file) if settings.secure else None
        pool = Pool(name.decode(), url.port or (443 if tls else 80), tls=tls, keep_alive=settings.keep_alive)
        self.send, self.close = pool.send, pool.close
        self._authority = (b"[%b]" % name if b":" in name else name) + (b":%d" % url.port if url.port else b"")
        choice = settings.host_header or ("upstream" if tls else "preserve")
        # None keeps the client's.
        self._host = {"preserve": None, "upstream": self._authority}.get(choice.lower(), choice.encode())

    @classmethod
    def serving(cls, url: str) -> "Upstream":
        """The server of a whole URL. It gets its own name as Host."""
        parts = urlsplit(url)
        return cls(UpstreamSettings(url=f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", host_header="upstream"))

    def host_for(self, request: Request) -> bytes:
        return self._host or request.fields.get(b"host", [self._authority])[0]

    def head_for(self, request: Request, extra: Headers | None = None) -> bytes:
        headers = forwarded_headers(request)
        if self._host or b"host" not in request.fields:
            headers = with_host(headers, self.host_for(request))
        if extra:
            headers += extra
        return serialize(b"%b %b HTTP/1.1" % (request.method.encode(), request.target), headers)
