# yaml-language-server: $schema=../schema.json
# An API that crashes or is redeployed, with no client noticing.
#
# It needs a fence in the API.
upstream: http://127.0.0.1:3000
defaults:
  reconnect_for: 15s         # longer than the API takes to come back, and shorter than your clients' timeout
  # resend_reads: true       # reads ride it out too; switch this on only if no GET of yours changes anything
routes:
  # A request is sent again only if its transaction did not commit. Whatever its handler did outside that, such as an
  # e-mail or a call to a card processor, is done again: use an outbox table, or pass the Idempotency-Key on.
  - path: /orders
    key: {first_of: [header:Idempotency-Key, generated]}
    wait: 15s                # for the fence, which is down with the API
    settle:
      fence: /oncegate/settle
      token: ${SETTLE_TOKEN}
      attempts: 3            # a request that kills the API does so this often
