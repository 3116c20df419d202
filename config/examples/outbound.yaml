# yaml-language-server: $schema=../schema.json
# Your own services call someone else's API, which has no idempotency keys of its own.
#
# The gateway runs inside your network. Your services send their requests to it, each with an Idempotency-Key that
# stays the same when they retry. docs/outbound.md explains the rest.
upstream:
  url: https://api.example.com
  forwarded_headers: false   # tell them nothing of your network
routes:
  - path: /**
    methods: [POST, PUT, PATCH, DELETE]
    require_key: true        # a service that forgets its key finds out at once
