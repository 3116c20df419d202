"""The MCP harness, client to server, with no gateway between."""

import pytest

from tests.harness.mcp import ELICITED, SAMPLED, SDKS, McpClient, McpServer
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
