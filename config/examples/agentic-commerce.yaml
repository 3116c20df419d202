# yaml-language-server: $schema=../schema.json
# The contract of the Agentic Commerce Protocol.
#
# This meets section 6 of its checkout RFC, in the version that requires a key on every POST. The fence frees the key
# of a 5xx that rolled back. Don't use `release_on` for that, since a 5xx can follow a commit.
#
# It differs in four ways. A 5xx that came after the commit is replaced by the saved response, and does not run
# afresh. A duplicate waits 2 seconds before its 409. A replay has the Request-Id of the first request. Two
# callers who pick the same key on one endpoint get a conflict, until `caller` is a stable one.
upstream: http://127.0.0.1:3000
routes:
  - name: checkout
    path: /checkout_sessions/**
    methods: [POST]
    require_key: true
    key_scope: endpoint
    caller: header:Authorization   # a retry with a refreshed token is refused; under auth or jwt it is replayed
    fingerprint: {numbers: value}
    wait: 2s
    settle: {fence: /oncegate/settle, token: "${SETTLE_TOKEN}"}   # a 5xx must not be stored
    errors:
      default:
        json: {type: invalid_request, code: "{code}", message: "{detail}"}
        headers: {Idempotency-Key: "{header:Idempotency-Key}", Request-Id: "{header:Request-Id}"}
      5xx:
        json: {type: service_unavailable, code: "{code}", message: "{detail}"}
      key_missing: {code: idempotency_key_required}
      key_reused: {code: idempotency_conflict}
      request_in_progress: {code: idempotency_in_flight}
