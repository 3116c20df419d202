# yaml-language-server: $schema=../schema.json
# An MCP server whose tools must not run twice when an agent times out and calls again.
# Gives up: a refreshed token.
#
# Agents send no key, so a retry is known by its tool, its arguments and its credentials. A retry that has a new token
# looks like another user's call, and runs. If your clients refresh their tokens, fill in `caller` below: the gateway
# then knows the user behind any token. docs/agents.md explains the rest.
upstream: http://127.0.0.1:3000
routes:
  - path: /mcp
    preset: mcp
    tools: [create_order, send_*]   # those that must not run twice
    # caller: {jwt: {jwks_url: "https://id.example/jwks", issuer: "https://id.example", audience: "https://mcp.example"}}
