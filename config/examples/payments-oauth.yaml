# yaml-language-server: $schema=../schema.json
# OAuth tokens that get refreshed.
#
# The caller is the token's issuer and `sub`, so a retry with a new token gets its replay. A forged or expired token
# gets 401. The issuer's public keys are fetched at the start, every 5 minutes, and at most every 10 seconds for an
# unknown key id. For an issuer with no JWKS, use `public_key_file` or `secret`. If a sign-in proxy puts the token
# elsewhere, name that place in `from`.
upstream: http://127.0.0.1:3000
routes:
  - name: payments
    path: /v1/**
    require_key: true
    # The usual headers that pick a tenant or a user are compared too. If yours has an unusual name, list it:
    # fingerprint: {include: [header:X-Branch]}
    caller:
      jwt:
        jwks_url: ${JWKS_URL:-https://auth.example.com/.well-known/jwks.json}
        issuer: https://auth.example.com/
        audience: payments
