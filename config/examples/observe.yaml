# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
defaults:
  mode: observe
routes:
  - name: refunds            # enforce one route at a time
    path: /v1/refunds
    mode: enforce
