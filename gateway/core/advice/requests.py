"""Advice about refusals that have nothing to do with who the caller is."""

from gateway.core.advice import lines
from gateway.core.http.request import Request
from gateway.core.problems import Diagnosis
from gateway.core.records import Meta
from gateway.core.rules import Rules

# A header by which each preset's sender is known. GitLab also sends webhook-id, so the first counts.
_SENDERS = {
    b"x-gitlab-event": "gitlab", b"x-gitlab-webhook-uuid": "gitlab", b"x-github-delivery": "github",
    b"x-shopify-webhook-id": "shopify", b"stripe-signature": "stripe", b"x-amz-sns-message-id": "sns",
    b"x-goog-pubsub-message-id": "pubsub", b"ce-id": "cloudevents", b"webhook-id": "standard-webhooks",
    b"svix-id": "standard-webhooks",
}  # fmt: skip
SAYING_NOT_ACTED = (
    "Where the API has done nothing, let it say `Oncegate-Outcome: not-acted`, or answer 429. "
    "ASP.NET Core's rate limiter answers 503 until you set its `RejectionStatusCode` to 429"
)


def for_its_sender(request: Request, rules: Rules) -> tuple[str, str] | None:
    """Any client can send such a header, and a preset protects less. So it is never offered for the whole route."""
    preset = next((preset for name, preset in _SENDERS.items() if name in request.fields), None)
    if not preset or rules.webhook:
        return None
    advice = "These look like webhooks. If a path of yours takes them and nothing else, put this first in `routes`"
    return advice, lines.LINES["preset"] % preset


def about_no_key(finding: str, request: Request, rules: Rules) -> Diagnosis | None:
    sender = for_its_sender(request, rules)
    return sender and Diagnosis(finding, "they had no key where the route looks for one", *sender)


def about_another_request(request: Request, first: Meta) -> Diagnosis:
    if first.only_validates:
        advice = (
            "The first was only meant to validate a form, but its answer didn't say that nothing was saved. Have the "
            "API answer such a request with `Oncegate-Outcome: not-acted`"
        )
    elif any(b"xml" in kind.lower() for kind in request.fields.get(b"content-type", ())):
        advice = (
            "XML is compared as bytes, so a SOAP header with a new nonce makes another request. Have the client build "
            "the envelope once, and send those bytes again. They are replayed, so the API never sees the nonce twice"
        )
    else:
        advice = (
            "Have the client repeat its request exactly, and use a new key for a new operation. "
            "If only a time or a nonce differs, name that in `fingerprint.ignore`"
        )
    return Diagnosis("key_reused", "their key had been used for a different request", advice)


def about_a_guests_content() -> Diagnosis:
    advice = (
        "Anyone could send an equal request, so its result is shown to nobody. Have the clients sign in. Only if "
        "every client that can reach the gateway may see every result, set the route's `caller` to `none`"
    )
    return Diagnosis("caller_changed", "their key was made from their content, and they had no credential", advice)


def about_an_unclear_status(status: int) -> Diagnosis | None:
    """Of the statuses that make a key unknown, only this one is often the API's own."""
    if status != 503:
        return None
    cause = "their first attempt had got a 503, which a proxy also gives while the handler runs on"
    return Diagnosis("outcome_unknown", cause, SAYING_NOT_ACTED)


def about_dropped_forwarding(peers: list[str]) -> tuple[str, str]:
    advice = (
        f"They came from {', '.join(peers)}. Without them the API doesn't see the client's address or that it used "
        "https, and may redirect it for ever. If that is your balancer, put this at the top level of the config"
    )
    return advice, lines.LINES["trusted_proxies"]
