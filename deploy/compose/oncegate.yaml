# yaml-language-server: $schema=../../config/schema.json
upstream: http://api:3000
store:
  url: redis://redis:6379
  # Gateways with the same store and namespace replay each other's responses.
  namespace: <fill in a name for this API and environment, such as shop-production, or oncegate if you are upgrading>
routes:
  - name: charges
    path: /charges
    require_key: true
