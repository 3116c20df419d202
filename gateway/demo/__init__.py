"""A payments API that is not safe to retry, and a tour of the gateway in front of it."""
