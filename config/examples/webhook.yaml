# yaml-language-server: $schema=../schema.json
# A webhook whose first delivery fails.
# Gives up: a failed answer, a cut answer.
#
# A 500 or a crash frees the id, so the redelivery gets through, even if the handler had done some of its work.
# After a 2xx, redeliveries get that status. Body and headers
# reach the API unchanged. IT MUST CHECK THE SIGNATURE, and answer a bad one with an error, or a forged delivery uses
# up a real event's id.
upstream: http://127.0.0.1:3000
routes:
  - name: billing-events
    path: /hooks/billing
    preset: standard-webhooks
