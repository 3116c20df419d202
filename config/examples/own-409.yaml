# yaml-language-server: $schema=../schema.json
# An API whose own 409 means that it is still running.
#
# An API with keys of its own may answer 409 while another attempt runs. Stored, that 409 is all that a retry ever gets.
upstream: http://127.0.0.1:3000
routes:
  - path: /v1/**
    require_key: true
    # Switch this on only if the API itself never runs a key twice:
    # release_on: [401, 403+body, 429, 409+retry-after]
