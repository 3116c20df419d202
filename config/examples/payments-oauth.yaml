# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: payments
    path: /v1/**
    require_key: true
    caller:
      jwt:
        jwks_url: ${JWKS_URL:-https://auth.example.com/.well-known/jwks.json}
        issuer: https://auth.example.com/
        audience: payments
