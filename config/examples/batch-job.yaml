# yaml-language-server: $schema=../schema.json
# A batch job that is run again from the top.
#
# Rows that ran are replayed, and only the rest execute. A row that the API answered with an error is replayed too: if
# a status of yours means that nothing happened, add it to `release_on`.
upstream: http://127.0.0.1:3000
routes:
  - name: payouts
    path: /payouts
    key: [json:/batch, json:/row]
    require_key: true
    # Not stable, since an API key may be replaced within `ttl`. A row that ran under the old one is then refused, and
    # not paid again. So give each customer's batches names of their own.
    caller: {fields: [header:X-Api-Key], stable: false}
    ttl: 30d                 # longer than anyone waits before running the job again
