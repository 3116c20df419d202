# yaml-language-server: $schema=../../config/schema.json
upstream: http://api:3000
store:
  # Never SQLite here: each pod would have its own keys.
  url: ${REDIS_URL:-redis://redis:6379}
# Name your ingress's network, or its X-Forwarded-* headers are dropped.
trusted_proxies: []
