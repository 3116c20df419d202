# yaml-language-server: $schema=../schema.json
# An SDK that retries with no key, as those of OpenAI and Anthropic do.
#
# These SDKs number their retries in a header. A first try always runs, so two users who send the same prompt get two
# answers. A retry gets the answer that its first try did not stay for, and is not billed again. If the API's answer
# is cut, retries of that prompt are refused for ten minutes, since it may have been billed.
#
# A retry doesn't say whose it is. So if a second first try of the same prompt comes before it, it is given neither's
# answer: it runs if the second one has had its own, and is otherwise refused. Send an Idempotency-Key to avoid that.
#
# Some libraries, such as LiteLLM's router and LangChain, retry in a loop of their own, and mark each attempt as a first
# try. For those, take `retry_count` out. Until its answer has been delivered, an equal prompt with the same API key
# then counts as a retry, and gets that answer, whichever of your users has sent it.
#
# This works as it is with openai 3.77 and anthropic 2.25, which send their API key in Authorization. A request
# without that header gets `caller_unverified`, so for a client that sends only X-Api-Key, name that one instead.
upstream: http://127.0.0.1:3000
routes:
  - name: completions
    path: /v1/**
    key: {first_of: [header:Idempotency-Key, content]}
    caller: header:Authorization
    retry_count: header:X-Stainless-Retry-Count
    keep_delivered: 0s       # once an answer has reached its client, an equal request is a new one
    content_ttl: 10m         # how long any other answer waits for its retry
    wait: 10m
    timeout: 10m
    # After a 5xx, an API may have done the work, so a retry gets that error again. If yours never bills a request
    # that it answers with one of these, switch this line on, and the SDK's retries go through.
    # release_on: [4xx, 500, 503, 529]
