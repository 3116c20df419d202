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
