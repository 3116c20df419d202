"""The recipe for SDKs that send no key, with the real `openai` and `anthropic` packages before a mock API."""

import json
import os

import anthropic
import openai
import pytest

from tests.harness.processes import ROOT

PROMPT = {"model": "mock", "max_tokens": 9, "messages": [{"role": "user", "content": "Tell a joke"}]}


def complete(exchange, text, cut=False):
    """One answer that both SDKs can read."""
    if not json.loads(exchange.read()).get("stream"):
        return exchange.respond(200, json.dumps({"id": text}).encode(), [("Content-Type", "application/json")])
    data = json.dumps({"type": "message_start", "id": text, "message": {"id": text}})
    event = f"event: message_start\ndata: {data}\n\n".encode()
    exchange.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    exchange.send(b"%x\r\n%b\r\n" % (len(event), event))
    return exchange.hang_up() if cut else exchange.send(b"0\r\n\r\n")


@pytest.fixture(params=["openai", "anthropic"])
def sdk(request, launch, upstream, stack, monkeypatch):
    """Gives the SDK's `create` function for an API key."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    upstream.handler = lambda exchange: complete(exchange, f"joke {upstream.count}")
    gateway = launch("--upstream", upstream.url, file=ROOT / "config/examples/sdk-without-key.yaml")

    def sdk(api_key="sk-ann"):
        if request.param == "openai":
            client = stack.enter_context(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=api_key))
            return client.chat.completions.create
        return stack.enter_context(anthropic.Anthropic(base_url=gateway.url, api_key=api_key)).messages.create

    return sdk


def test_a_retry_after_a_timeout_gets_the_first_completion(sdk, upstream):
    upstream.handler = lambda exchange: upstream.gate.wait(30) and complete(exchange, f"joke {upstream.count}")
    create = sdk()
    with pytest.raises((openai.APITimeoutError, anthropic.APITimeoutError)):
        create(**PROMPT, timeout=0.2)
    upstream.gate.set()
    assert (create(**PROMPT).id, upstream.count) == ("joke 1", 1)
    assert upstream.requests[0].header("Authorization") == "Bearer sk-ann"
    with pytest.raises((openai.UnprocessableEntityError, anthropic.UnprocessableEntityError)):
        sdk("sk-bob")(**PROMPT)
    assert create(**PROMPT, extra_headers={"Idempotency-Key": "another"}).id == "joke 2"


def test_a_prompt_whose_stream_was_cut_is_not_billed_again(sdk, upstream):
    upstream.handler = lambda exchange: complete(exchange, f"joke {upstream.count}", cut=upstream.count == 1)
    create = sdk()
    with pytest.raises(Exception, match=r"(?i)connection"), create(**PROMPT, stream=True) as stream:
        list(stream)
    with pytest.raises(Exception, match="may have reached"):
        create(**PROMPT, stream=True)
    assert upstream.count == 1
