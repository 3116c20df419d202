# yaml-language-server: $schema=../schema.json
upstream: http://127.0.0.1:3000
routes:
  - name: graphql
    path: /graphql
    fingerprint: {ignore: [/query]}   # only with persisted queries, whose hash is compared instead
    release_on:
      - 401
      - 429
      - {status: 200, json: /errors/0/extensions/code, in: [PERSISTED_QUERY_NOT_FOUND, UNAUTHENTICATED]}
