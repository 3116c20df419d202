# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: purchase
    path: /purchase
    key: form:request_id     # <input type="hidden" name="request_id">, a new UUID for each rendering
    require_key: true
    fingerprint:             # the CSRF fields of Django, Flask-WTF, Rails and Laravel
      ignore: [form:csrfmiddlewaretoken, form:csrf_token, form:authenticity_token, form:_token]
