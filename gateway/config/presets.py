"""Presets: bundles of ordinary settings, as they would stand in a route."""

from typing import Any

# Each of these comes before any handler has acted. No 5xx does for sure: Varnish puts Retry-After on its own 503.
# Nor does an empty 403, which Spring's security filter gives when a handler has thrown, or a 405, which Tomcat's
# error page then gives.
DID_NOT_ACT = "307+same-path 308 401 403+body 411 412+conditional 413 414 415 419 421 425 426 428 429 431"

# For a webhook, a lost event is worse than a repeated one. The upstream checks the signature.
_WEBHOOK: dict[str, Any] = {
    "caller": "none",
    "fingerprint": "none",
    "release_on": ["3xx", "4xx", "5xx"],
    "on_unknown": "retry",
    "ttl": "7d",
    "replay": "status",
    # A sender's handshake may carry no id, and `defaults` may have been written for an API.
    "require_key": "false",
    "methods": ["POST"],
}

_KEYS: dict[str, Any] = {
    "github": "header:X-GitHub-Delivery",
    "gitlab": {"first_of": ["header:Idempotency-Key", "header:webhook-id"]},
    "shopify": {"first_of": ["header:X-Shopify-Webhook-Id", "header:X-Shopify-Event-Id"]},
    "stripe": "json:/id",
    "standard-webhooks": "header:webhook-id",
    "sns": "header:x-amz-sns-message-id",
    "pubsub": {"first_of": ["header:x-goog-pubsub-message-id", "json:/message/message_id", "json:/message/messageId"]},
    "cloudevents": {"first_of": [["header:ce-source", "header:ce-id"], ["json:/source", "json:/id"]]},
}

# Dapr takes the member's name in any case, and retries for RETRY in any case. DROP leads to its dead-letter topic.
_DAPR_NOT_DONE = ["RETRY", "Retry", "retry", "DROP"]

# A replay is a bare status, so a 2xx that says more than "delivered" has to come from the handler each time.
_MORE_THAN_AN_ACK: dict[str, list[Any]] = {
    # Pub/Sub redelivers after any 2xx but 200, 201, 202 and 204.
    "pubsub": ["203", *map(str, range(205, 210)), *(f"2{tens}x" for tens in range(1, 10))],
    "cloudevents": [
        # A reply event. Storing it would give it to anyone who knows the id.
        "2xx+ce-specversion",
        "2xx+ce-id",
        {"status": "2xx", "content_type": "application/cloudevents*"},
        *({"status": "2xx", "json": name, "in": _DAPR_NOT_DONE} for name in ("/status", "/Status")),
    ],
}

WEBHOOKS = {
    name: {"key": key, **_WEBHOOK, "release_on": _WEBHOOK["release_on"] + _MORE_THAN_AN_ACK.get(name, [])}
    for name, key in _KEYS.items()
} | {"webhook": _WEBHOOK}  # its route names the key

_MCP: dict[str, Any] = {
    "protocol": "mcp",
    "methods": ["POST"],
    "key": {"first_of": ["header:Idempotency-Key", "content"]},
    "require_key": "false",
    "content_ttl": "10m",
    "keep_delivered": "0s",
    "wait": "10m",
    "timeout": "10m",
    # A message that it can't read, a session that it doesn't know, and a client that takes the wrong media types.
    "release_on": [*DID_NOT_ACT.split(), "400", "404", "406"],
}
PRESETS = WEBHOOKS | {"mcp": _MCP}

# These senders give a message one id for all its subscriptions or hooks, and each of those must get it.
SUBSCRIPTIONS = {
    "github": ["header:X-GitHub-Hook-ID"],
    "sns": ["header:x-amz-sns-subscription-arn"],
    "pubsub": ["header:x-goog-pubsub-subscription-name", "json:/subscription"],
}
