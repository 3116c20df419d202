"""A client's connection: an ASGI server for HTTP/1.1, as a protocol class under uvicorn."""
