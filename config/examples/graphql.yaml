# yaml-language-server: $schema=../schema.json
# GraphQL, which answers 200 even when nothing ran.
#
# So the rule looks into the body. A client that sends a query's hash is told that it is not known, and then runs the
# full query under the same key. A batch frees its key only if none of its queries was known. Add only codes that your
# server gives before any resolver runs: in a request with two mutations, the first may have acted.
upstream: http://127.0.0.1:3000
routes:
  - name: graphql
    path: /graphql
    release_on:
      - {status: 200, json: /errors/0/extensions/code, in: [PERSISTED_QUERY_NOT_FOUND]}
      - {status: 200, json: /*/errors/0/extensions/code, in: [PERSISTED_QUERY_NOT_FOUND]}
      # Apollo lets any resolver choose the status. Switch these on only if none of yours does:
      # - 401
      # - 429
    # If every request has its query's hash, this lets a retry have the hash alone, or the query too:
    # fingerprint: {ignore: [/query, /*/query]}
