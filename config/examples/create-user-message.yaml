# yaml-language-server: $schema=../schema.json
# A message that SNS or Pub/Sub delivers three times.
# Gives up: a failed answer, a cut answer.
#
# The handler runs once for each message id and subscription. A delivery that fails is not remembered, so its
# message comes again even if the handler had done some of its work.
upstream: http://127.0.0.1:3000
routes:
  - name: sns
    path: /events/sns
    preset: sns
  - name: pubsub
    path: /events/pubsub
    preset: pubsub
