# yaml-language-server: $schema=../schema.json
# Keys under other names, as PayPal, Square and Azure have them.
#
# Each route also takes the usual Idempotency-Key or X-Idempotency-Key, so that a client which sends that is protected.
upstream: http://127.0.0.1:3000
routes:
  - name: paypal-style
    path: /v2/checkout/**
    key: {first_of: [header:PayPal-Request-Id, header:Idempotency-Key]}
  - name: square-style
    path: /v2/payments/**
    key: {first_of: [json:/idempotency_key, header:Idempotency-Key]}
  - name: azure-style
    path: /communication/**
    methods: [POST, PUT, PATCH, DELETE]
    key: {first_of: [header:Repeatability-Request-ID, header:Idempotency-Key]}
