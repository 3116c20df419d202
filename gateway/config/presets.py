"""Webhook presets: bundles of ordinary settings, as they would stand in a route."""

from typing import Any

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
    "shopify": {"first_of": ["header:X-Shopify-Webhook-Id", "header:X-Shopify-Event-Id"]},
    "stripe": "json:/id",
    "standard-webhooks": "header:webhook-id",
    "sns": "header:x-amz-sns-message-id",
    "pubsub": {"first_of": ["header:x-goog-pubsub-message-id", "json:/message/message_id", "json:/message/messageId"]},
    "cloudevents": {"first_of": [["header:ce-source", "header:ce-id"], ["json:/source", "json:/id"]]},
}

PRESETS = {name: {"key": key, **_WEBHOOK} for name, key in _KEYS.items()}

# These senders give a message one id for all its subscriptions, and each subscription must get it.
SUBSCRIPTIONS = {
    "sns": ["header:x-amz-sns-subscription-arn"],
    "pubsub": ["header:x-goog-pubsub-subscription-name", "json:/subscription"],
}
