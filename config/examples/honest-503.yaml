# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: payments
    path: /v1/**
    release_on: [401, 403, 429, 503+x-maintenance]   # a header that only the API sends
