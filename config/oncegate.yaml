# yaml-language-server: $schema=schema.json
#
# Every value here but `upstream` and `routes` is the default: keep only what you change.
# Check it with `oncegate check --config FILE`. docs/configuration.md has the full list.

listen: 127.0.0.1:8080
workers: 1
upstream: http://127.0.0.1:3000    # a list of instances, or {url, health, ca_file, cert_file, key_file, host_header, keep_alive}
trusted_proxies: []                # only these may set X-Forwarded-*

limits:
  header_timeout: 10s
  body_timeout: 60s                # of silence
  min_body_rate: 100B              # a second
  max_upload_disk: 4GiB
  keep_alive: 75s
  max_header_size: 64KiB
  max_in_flight: 10000             # a worker; past it, `overloaded`
  drain: 75s

admin:
  listen: 127.0.0.1:8081
  # token: ${ONCEGATE_ADMIN_TOKEN} # turns on /keys, /reload and the console's keys

store:
  # With no url, a trial on loopback gets oncegate.db in its working directory, and any other gateway asks for one.
  # url: sqlite:////var/lib/oncegate/oncegate.db   # postgresql://, redis://, rediss://, redis+sentinel://, redis+cluster://
  # namespace: shop-production     # one for each API and environment that share a store; the default is oncegate
  lease: 10s
  timeout: 2s
  allow_volatile: false
  allow_eviction: false
  min_replicas: auto
  encryption_keys: []              # base64, 32 bytes each; the first encrypts, all decrypt

defaults:                          # for every request; a route overrides any of them
  mode: enforce                    # observe | off
  methods: [POST, PATCH]
  key: header:Idempotency-Key      # json:/pointer | form:name | query:name | content | a list, joined
  require_key: false
  caller: credentials              # none | header:Name | cookie:name | a list | {ignore, fields, jwt or auth}
  fingerprint: request             # none | {ignore: [/json/pointer, query:name, form:name]}
  ttl: 24h
  unknown_ttl: 30d
  replay: response                 # status
  wait: 10s                        # 0s answers 409 at once
  timeout: 60s
  give_up_after: 10m
  # Statuses by which an upstream says that it did not act. 4xx and {status: 302, redirect_to: /login} work too.
  release_on: [307+same-path, 308, 401, 403+body, 411, 412+conditional, 413, 414, 415, 419, 421, 425, 426, 428, 429, 431]
  unknown_on: [408, 502, 503, 504, 52x]   # a proxy or a timeout has spoken, and the handler may run on
  on_unknown: hold                 # retry
  # empty_body: hide_key           # chunked | as_sent; unless you state it, it is chunked behind Varnish
  on_store_error: reject           # forward: leaves no record, so a retry runs again
  max_request_size: 32MiB          # keyed requests only
  max_response_size: 8MiB

routes:                            # the first match wins; no match means the defaults
  - name: refunds
    path: /v1/charges/{id}/refunds # {name} is one segment, a final /** any rest; `host:` is optional
    require_key: true
    labels: {charge: "path:id"}    # to find an unknown key's operation; `settle` does so for you: docs/settling.md
  - name: github
    path: /hooks/github
    preset: github                 # a failed or cut delivery comes again
    upstream: http://127.0.0.1:4000
