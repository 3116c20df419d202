"""Protocols on top of HTTP. Each turns a request into a call, and a record into that call's answer."""
