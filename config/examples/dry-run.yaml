# yaml-language-server: $schema=../schema.json
# A dry run before the real request.
#
# The real request never gets the preview's response. If it has the preview's key, it gets `key_reused`, unless the
# preview has freed that key. For that, have the API answer a preview with `Oncegate-Outcome: not-acted`.
upstream: http://127.0.0.1:3000
routes:
  - path: /v1/**
    fingerprint: {include: [header:X-Dry-Run]}
    # Or name a header that the API puts on a preview's response, and on no other, with any value:
    # release_on: [401, 403+body, 429, 2xx+x-dry-run]
