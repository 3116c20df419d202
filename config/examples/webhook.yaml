# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: billing-events
    path: /hooks/billing
    preset: standard-webhooks
