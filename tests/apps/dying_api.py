"""Writes half of a JSON document with no length, and dies. Or all of it, for /whole."""

import os
import signal


def app(environ, start_response):
    start_response("200 OK", [("Content-Type", "application/json")])
    yield b'{"order": 1, "items": [' + b'"a thing", ' * int(environ["QUERY_STRING"])
    if environ["PATH_INFO"] != "/whole":
        os.kill(os.getpid(), signal.SIGKILL)
    yield b'"the last"]}'
