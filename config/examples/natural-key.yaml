# yaml-language-server: $schema=../schema.json
# The first write wins, and a DELETE can be repeated.
# Gives up: an equal request that was meant.
#
# A repeated sign-up gets the first one's response, and another sign-up with the same address is refused. A second
# DELETE gets the first 200 instead of a 404, even if the order has been made again since. Keys are compared exactly,
# case included. This holds for each caller and for `ttl`, so it does not replace a unique index.
upstream: http://127.0.0.1:3000
defaults:
  caller: header:X-Api-Key
  # If your API has changed nothing whenever it answers a 4xx, this keeps a rejected write from winning:
  # release_on: [4xx]
routes:
  - name: signup
    path: /users
    key: json:/email
    # This gives a later sign-up the first one's response instead of a refusal, whatever else it says:
    # fingerprint: none
  - name: cancel
    path: /orders/{id}
    methods: [DELETE]
    key: content             # the method and the path are the key
