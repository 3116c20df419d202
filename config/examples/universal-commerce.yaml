# yaml-language-server: $schema=../schema.json
# The contract of the Universal Commerce Protocol.
#
# This meets the REST checkout binding: a reused key gets 409, and each error has a `code`, a `content` and one of its
# statuses. The codes are the gateway's own. It can't sign its errors, and a replay has the first response's
# signature.
upstream: http://127.0.0.1:3000
routes:
  - name: checkout
    path: /checkout-sessions/**
    methods: [POST, PUT]
    require_key: true
    key_scope: endpoint
    # As it is, a retry must repeat all its credentials and its signature. For OAuth, or for requests that are signed
    # anew each time, use `caller.auth`. If each platform has an API key, and nothing else tells its buyers apart:
    # caller: header:X-API-Key
    errors:
      default:
        json: {code: "{code}", content: "{detail}"}
      4xx: {status: 400}
      5xx: {status: 503}
      # caller_unverified: {status: 401}   # once you state a caller
      key_reused: {status: 409}
      request_in_progress: {status: 409}
      response_not_stored: {status: 409}
      request_timeout: {status: 503}
      store_quota: {status: 429}
      outcome_unknown: {status: 500}
      internal_error: {status: 500}
