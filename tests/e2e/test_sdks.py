"""The recipe for SDKs that send no key, with the real `openai` and `anthropic` packages before a mock API."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from tests.harness.processes import ROOT

PROMPT = {"model": "mock", "max_tokens": 9, "messages": [{"role": "user", "content": "Tell a joke"}]}


def complete(exchange, text):
    """One answer that both SDKs can read."""
    if not json.loads(exchange.read()).get("stream"):
        return exchange.respond(200, json.dumps({"id": text}).encode(), [("Content-Type", "application/json")])
    data = json.dumps({"type": "message_start", "id": text, "message": {"id": text}})
    event = f"event: message_start\ndata: {data}\n\n".encode()
    exchange.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    exchange.send(b"%x\r\n%b\r\n" % (len(event), event))
    return exchange.send(b"0\r\n\r\n")


def id_of(answer):
    if hasattr(answer, "id"):
        return answer.id
    (event,) = answer
    return event.id


@pytest.fixture(params=["openai", "anthropic"])
def sdk(request, launch, upstream, stack, monkeypatch):
    """Gives the SDK's `create` function for an API key."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    upstream.handler = lambda exchange: complete(exchange, f"joke {upstream.count}")
    gateway = launch("--upstream", upstream.url, file=ROOT / "config/examples/sdk-without-key.yaml")

    def sdk(api_key="sk-ann", on_request=id):
        package = {"openai": openai, "anthropic": anthropic}[request.param]
        options = {"api_key": api_key, "http_client": package.DefaultHttpxClient(event_hooks={"request": [on_request]})}
        if package is openai:
            return stack.enter_context(openai.OpenAI(base_url=f"{gateway.url}/v1", **options)).chat.completions.create
        return stack.enter_context(anthropic.Anthropic(base_url=gateway.url, **options)).messages.create

    return sdk


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_that_times_out_is_billed_once(stream, sdk, upstream):
    upstream.handler = lambda exchange: upstream.gate.wait(30) and complete(exchange, f"joke {upstream.count}")

    def answer_the_last_retry(request):
        if request.headers["X-Stainless-Retry-Count"] == "2":
            upstream.gate.set()

    answer = sdk(on_request=answer_the_last_retry)(**PROMPT, timeout=0.5, stream=stream)
    assert (id_of(answer), upstream.count) == ("joke 1", 1)
    assert upstream.requests[0].header("Authorization") == "Bearer sk-ann"


@pytest.mark.parametrize("stream", [False, True])
def test_equal_prompts_get_answers_of_their_own(stream, sdk, upstream):
    one_app, another = sdk(), sdk("sk-bob")
    assert [id_of(create(**PROMPT, stream=stream)) for create in (one_app, one_app, another)] == [
        f"joke {number}" for number in (1, 2, 3)
    ]
    upstream.handler = lambda exchange: upstream.gate.wait(30) and complete(exchange, str(id(exchange)))
    with ThreadPoolExecutor() as pool:
        at_once = [pool.submit(create, **PROMPT, stream=stream) for create in (one_app, one_app, another)]
        upstream.wait_for(6)
        upstream.gate.set()
        assert len({id_of(answer.result()) for answer in at_once}) == 3


def test_a_prompt_whose_answer_was_cut_is_not_billed_again_by_a_retry(sdk, upstream):
    upstream.handler = lambda exchange: exchange.read() and exchange.hang_up()
    create = sdk()
    for retries in ("0", "1"):
        with pytest.raises(Exception, match=r"may have reached.*refused until"):
            create(**PROMPT, extra_headers={"X-Stainless-Retry-Count": retries})
    assert upstream.count == 1
