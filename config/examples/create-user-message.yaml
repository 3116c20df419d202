# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: sns
    path: /events/sns
    preset: sns
  - name: pubsub
    path: /events/pubsub
    preset: pubsub
