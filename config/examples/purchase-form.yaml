# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: purchase
    path: /purchase
    key: form:request_id     # <input type="hidden" name="request_id">, new for each rendering
    require_key: true
    caller: cookie:session
