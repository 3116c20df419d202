# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
trusted_proxies: [10.0.0.0/8]   # the balancer in front of the gateway
routes:
  - name: payments
    path: /v1/**
    timeout: 25s                # the balancer behind it must wait longer than give_up_after
    give_up_after: 5m
