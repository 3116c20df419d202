"""A client that follows a redirect with its request must come back to the gateway, or nothing protects that request."""

from typing import NamedTuple
from urllib.parse import urlsplit

from gateway.core.http.headers import Headers
from gateway.core.http.request import Request

WITHHELD = b"Oncegate-Withheld-Location"
_USUAL_PORT = {"http": ":80", "https": ":443"}


def origin_of(scheme: str, authority: str) -> str:
    host = authority.rpartition("@")[2].lower().removesuffix(":")
    return f"{scheme}://{host.removesuffix(_USUAL_PORT.get(scheme, ''))}"


def repeats_the_request(status: int, method: str) -> bool:
    """After a 301 or a 302, clients turn only a POST into a GET."""
    return status in (307, 308) or (status in (301, 302) and method != "POST")


class Redirects(NamedTuple):
    """Of one upstream."""

    origins: frozenset[str]  # under which the API knows itself
    scheme: str
    prefix: str
    is_foreign: bool  # it is someone else's API, so none of its other hosts has a gateway of ours

    def to_the_gateway(self, headers: Headers, request: Request) -> Headers:
        return [self._location(one, request) if one[0].lower() == b"location" else one for one in headers]

    def _location(self, header: tuple[bytes, bytes], request: Request) -> tuple[bytes, bytes]:
        name, value = header
        try:
            url = urlsplit(value.decode("latin-1"), self.scheme)
            if origin_of(url.scheme, url.netloc) in self.origins:
                path = url.path.removeprefix(self.prefix) or "/"
                # A client would take the rest of "//host" or "/\host" for a host.
                if not f"{url.path}/".startswith(f"{self.prefix}/") or path[1:2] in ("/", "\\"):
                    return WITHHELD, value
                return name, url._replace(scheme="", netloc="", path=path).geturl().encode("latin-1")
            stays = url.netloc.encode("latin-1").lower() in (b"", request.host_header.lower())
        except ValueError:
            stays = False
        return (WITHHELD, value) if self.is_foreign and not stays else header
