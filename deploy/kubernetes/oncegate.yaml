# yaml-language-server: $schema=../../config/schema.json
upstream: http://api:3000
store:
  # Never SQLite here: each pod would have its own keys.
  url: ${REDIS_URL:-redis://redis:6379}
  # Gateways with the same store and namespace replay each other's responses.
  namespace: <fill in a name for this API and environment, such as shop-production, or oncegate if you are upgrading>
limits:
  # With these, a pod stays within the memory and disk that deployment.yaml gives it. Change both together.
  max_in_flight: 500
  max_streams: 500
  max_upload_disk: 1GiB
# Name your ingress's network, or its X-Forwarded-* headers are dropped.
trusted_proxies: []
