# yaml-language-server: $schema=../schema.json
# An SDK that retries with no key, as those of OpenAI and Anthropic do.
# Gives up: an equal request that was meant.
#
# An equal request within a minute counts as a retry, so a caller who wants two answers to one prompt must send an
# Idempotency-Key. An equal request with another API key is refused for that minute. If the API's answer is cut, the
# prompt is refused for ten minutes, since it may have been billed.
#
# This works as it is with openai 3.77 and anthropic 2.25, which send their API key in Authorization. A request
# without that header gets `caller_unverified`, so for a client that sends only X-Api-Key, name that one instead.
upstream: http://127.0.0.1:3000
routes:
  - name: completions
    path: /v1/**
    key: {first_of: [header:Idempotency-Key, content]}
    caller: header:Authorization
    ttl: 1m                  # just longer than the SDK goes on retrying
    wait: 10m
    timeout: 10m
    unknown_ttl: 10m         # nobody needs to settle those
