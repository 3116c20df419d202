"""The proxies behind the gateway that send a request again by themselves, as their responses give them away."""

import logging
import re

from gateway.telemetry.log import event

_SIGNS = {
    "Varnish": re.compile(rb"^(?:x-varnish:|via:[^\r]*varnish|server: varnish)", re.IGNORECASE | re.MULTILINE),
    "Caddy": re.compile(rb"^(?:via:[^\r]*caddy|server: caddy)", re.IGNORECASE | re.MULTILINE),
}
_LINES = {
    "Varnish": 'Add `sub vcl_backend_fetch { set bereq.http.Connection = "close"; }` to its VCL',
    "Caddy": "Add `keepalive off` to the `transport http` block of its `reverse_proxy`",
}


def advice_about(proxy: str) -> str:
    return (
        f"{proxy} sends a request with no body again if the API dies. {_LINES[proxy]}, and then state `empty_body`. "
        "Until then such a request may go out with an empty chunked body, which some APIs refuse"
    )


class ProxiesBehind:
    """Those of one upstream."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def look_at(self, lines: bytes) -> None:
        """Of each response's head, so nearly always it only searches for two words."""
        if b"arnish" in lines or b"addy" in lines:
            for name, sign in _SIGNS.items():
                if name not in self.names and sign.search(lines):
                    self.names.add(name)
                    event("proxy_resends", advice_about(name), logging.WARNING, proxy=name)
