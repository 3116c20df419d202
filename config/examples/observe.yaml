# yaml-language-server: $schema=../schema.json
# Try the gateway on real traffic, with no risk.
# Gives up: all protection where it only observes.
#
# Every request is forwarded at once, though a keyed body is read whole first. `oncegate report` then says what
# enforcing would do. A retry that overlaps its first request is judged as if it had waited. Of a response, only its
# status and digests of its cookies are stored, so a replay is compared with the API's real answer by its status
# alone.
upstream: http://127.0.0.1:3000
defaults:
  mode: observe
routes:
  - name: refunds            # enforce one route at a time
    path: /v1/refunds
    mode: enforce
