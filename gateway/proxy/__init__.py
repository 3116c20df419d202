"""The ASGI app: match a route, then pass the request through or protect it."""
