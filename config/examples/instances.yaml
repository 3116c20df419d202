# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: payments
    path: /v1/**
    upstream:
      url: [http://127.0.0.1:3001, http://127.0.0.1:3002, unix:///run/payments.sock]
      health: {path: /healthz, every: 2s}
