# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: paypal-style
    path: /v2/checkout/**
    key: header:PayPal-Request-Id
  - name: square-style
    path: /v2/payments/**
    key: json:/idempotency_key
  - name: azure-style
    path: /communication/**
    methods: [POST, PUT, PATCH, DELETE]
    key: header:Repeatability-Request-ID
