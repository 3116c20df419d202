"""How far a request has got. Only the HTTP client sets it, and everything else rests on it."""

from enum import Enum, auto


class Delivery(Enum):
    NOT_SENT = auto()  # no byte of it has left this process
    UNKNOWN = auto()  # it may have reached the upstream
    ANSWERED = auto()  # the head of a response has come
