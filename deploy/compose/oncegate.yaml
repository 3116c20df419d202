# yaml-language-server: $schema=../../config/schema.json
upstream: http://api:3000
store:
  url: redis://redis:6379
routes:
  - name: charges
    path: /charges
    require_key: true
