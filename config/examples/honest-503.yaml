# yaml-language-server: $schema=../schema.json
# An API whose own 503 means that nothing happened.
#
# Only a 503 with that header frees the key, and a proxy's 503 still makes it unknown. Don't go by Retry-After, which
# Varnish adds to its own 503 even when the API has acted. Your own list replaces the default one. If you can change
# the API, have it send `Oncegate-Outcome: not-acted`, and no rule is needed.
#
# ASP.NET Core's rate limiter answers a bare 503, which can't be told from a proxy's. Set its `RejectionStatusCode` to
# 429, which frees the key by default.
upstream: http://127.0.0.1:3000
routes:
  - name: payments
    path: /v1/**
    release_on: [401, 403+body, 429, 503+x-maintenance]   # a header that only the API sends
