# yaml-language-server: $schema=../schema.json
# A balancer or a mesh between the gateway and the API.
#
# Turn the balancer's own retries off, and give it a long timeout. Its 502, 503 or 504 doesn't tell whether the API
# got the request, so never put those in `release_on`.
upstream: http://127.0.0.1:3000
# trusted_proxies: [10.0.0.0/24]   # the balancer in front of the gateway, and nothing else
routes:
  - name: payments
    path: /v1/**
    timeout: 25s                # the balancer behind it must wait longer than give_up_after
    give_up_after: 5m
