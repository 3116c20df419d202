# yaml-language-server: $schema=../schema.json
# Opaque tokens or session cookies that get refreshed.
#
# The gateway asks your API who the caller is, with the client's own credentials, and remembers a token's answer for
# 30 seconds. A retry with a refreshed token gets its replay, and a revoked token gets 401 once that time has passed.
# While /me fails, keyed requests get 503 and are not run.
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
    # The usual headers that pick a tenant or a user are compared too. If yours has an unusual name, list it:
    # fingerprint: {include: [header:X-Branch]}
