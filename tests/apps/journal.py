"""A WSGI app that writes each key down before it answers. With a file named `drain-PORT`, its health check fails."""

import os
import time


def app(environ, start_response):
    if environ["PATH_INFO"] == "/healthz":
        start_response("503 Draining" if os.path.exists(f"drain-{environ['SERVER_PORT']}") else "200 OK", [])
        return [b""]
    with open("journal", "a") as journal:
        journal.write(f"{environ['HTTP_IDEMPOTENCY_KEY']} {environ['SERVER_PORT']}\n")
    time.sleep(0.005)
    start_response("201 Created", [("Content-Length", "2")])
    return [b"ok"]
