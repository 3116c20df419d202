"""Real servers that die halfway through a response with no length, whose end then looks like any other."""

import contextlib
import http.client

import pytest

from tests.harness.apps import Gunicorn, Php
from tests.harness.processes import wait_for
from tests.harness.proxies import Nginx

GZIP = "gzip on; gzip_types application/json; gzip_proxied any; gzip_min_length 0;"


@pytest.mark.parametrize("items", [1, 50_000])
@pytest.mark.parametrize("server", ["nginx", "nginx with gzip", "php", "php with display_errors"])
def test_half_a_document_is_never_replayed(launch, start, tmp_path, server, items):
    if server.startswith("php"):
        api = start(Php("tests/apps/dying_api.php", tmp_path, f"display_errors={int('errors' in server)}"))
    else:
        api = start(Nginx(tmp_path, start(Gunicorn("tests.apps.dying_api:app", tmp_path)), GZIP * ("gzip" in server)))
    gateway, headers = launch(upstream=api.url), {"Accept-Encoding": "gzip"}

    whole = gateway.post(f"/whole?{items}", "whole", headers=headers)
    assert (whole.status, whole.header("Content-Encoding")) == (200, "gzip" if "gzip" in server else None)
    assert gateway.post(f"/whole?{items}", "whole", headers=headers).is_replay_of(whole)

    with contextlib.suppress(http.client.IncompleteRead):
        assert gateway.post(f"/half?{items}", headers=headers).code == "outcome_unknown"
    assert gateway.post(f"/half?{items}", headers=headers).code == "outcome_unknown"
    assert "stops in the middle" in wait_for(lambda: gateway.events("outcome_unknown"))[0]["message"]
