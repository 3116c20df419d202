"""Small APIs that are not safe to retry, and tours of the gateway in front of them."""
