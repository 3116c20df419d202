# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
defaults:
  caller: header:X-Api-Key   # it must never change for one caller, as a token or a session cookie does
routes:
  - name: signup
    path: /users
    key: json:/email
    fingerprint: none        # the first write wins, whatever else a later one says
    release_on: [4xx]        # a rejected write must not win
  - name: cancel
    path: /orders/{id}
    methods: [DELETE]
    key: content             # the method and the path are the key
    release_on: [4xx]
