# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
defaults:
  caller:
    auth:
      url: /me               # any GET of your API that needs a login and names its user
      id: json:/user/id
routes:
  - name: payments
    path: /v1/**
    require_key: true
