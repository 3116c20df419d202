"""The MCP harness, client to server, with no gateway between."""

import time

import pytest

from tests.harness.mcp import ELICITED, SAMPLED, SDKS, ConformanceServer, McpClient, McpServer, conformance
from tests.harness.processes import wait_for

TOOLS = ["create_order", "look_up", "send_slowly", "send_summary", "send_survey"]


@pytest.mark.parametrize("client_sdk", SDKS)
@pytest.mark.parametrize("server_sdk", SDKS)
def test_a_pair(start, tmp_path, server_sdk, client_sdk):
    server = start(McpServer(server_sdk, tmp_path))
    with McpClient(client_sdk, server.url, tmp_path) as client:
        assert sorted(client.tools()) == TOOLS
        held = client.begin("create_order", {"item": "tea", "hold": True}, progress=True)
        wait_for(lambda: server.journal() == ["start tea"])
        result = client.call("create_order", {"item": "jam"})
        assert (result["texts"], result["structured"]) == (["order 1: jam"], {"number": 1, "item": "jam"})
        server.release()
        assert (held.result()["texts"], held.result()["progress"]) == (["order 2: tea"], [1, 2])
        assert client.call("send_survey", {"question": "Colour?"})["texts"] == [ELICITED]
        assert client.call("send_summary", {"text": "At length"})["texts"] == [SAMPLED]
        assert client.call("look_up", {"item": "tea"})["texts"] == ["found tea"]
        assert server.journal()[-3:] == ["start survey", "start summary", "look tea"]


@pytest.mark.parametrize("sdk", SDKS)
def test_signing_in_and_resuming(start, tmp_path, sdk):
    server = start(McpServer(sdk, tmp_path, resumable=True, token="sesame"))
    with pytest.raises(AssertionError, match="could not connect"):
        McpClient(sdk, server.url, tmp_path).start()
    for number, client_sdk in enumerate(SDKS, 1):
        with McpClient(client_sdk, server.url, tmp_path, revision="legacy", sign_in=True) as client:
            server.hold()
            call = client.begin("send_slowly", {"item": "tea"})
            time.sleep(0.5)
            server.release()
            assert call.result()["texts"] == [f"order {number}: tea"]


@pytest.mark.parametrize("sdk", SDKS)
def test_a_restart(start, tmp_path, sdk):
    server = start(McpServer(sdk, tmp_path, json=True, token="sesame"))
    for number in (1, 2):
        with McpClient(sdk, server.url, tmp_path, headers={"Authorization": "Bearer sesame"}) as client:
            assert client.call("create_order", {"item": "tea"})["texts"] == [f"order {number}: tea"]
        server.kill()
        server.start()


def test_conformance(start, tmp_path):
    results = conformance(start(ConformanceServer(tmp_path)).url, tmp_path)
    print(results)
    assert len(results) == 32
    assert {name: counts for name, counts in results.items() if counts[1] or not counts[0]} == {}
