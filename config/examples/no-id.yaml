# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: messages
    path: /messages
    key: content
    caller: header:X-Api-Key
    fingerprint: {ignore: [/sent_at]}
    ttl: 5m                  # after this, the same message counts as a new one
