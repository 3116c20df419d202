# yaml-language-server: $schema=../schema.json
# A sender with no id at all.
# Gives up: an equal request that was meant.
#
# The request itself is the key. Two messages that are meant to be equal are also one, so keep `ttl` short. Here the
# order of query and form fields does count, as do the bytes of a compressed body.
upstream: http://127.0.0.1:3000
routes:
  - name: messages
    path: /messages
    key: content
    caller: header:X-Api-Key
    fingerprint: {ignore: [/sent_at]}   # what the sender changes in each attempt
    ttl: 5m                  # after this, the same message counts as a new one
