# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: payouts
    path: /payouts
    key: [json:/batch, json:/row]
    require_key: true
    caller: header:X-Api-Key
    ttl: 30d                 # longer than anyone waits before running the job again
