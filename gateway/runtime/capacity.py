"""How much a worker may take on, given the files that it may open."""

import contextlib
import resource
from typing import NamedTuple

from gateway.config.schema import Limits

# For the store, the log, the helper process and the like.
_RESERVED = 96
# Two client connections, one to the upstream, a request's body and a response's.
_FILES_PER_REQUEST = 5


class Capacity(NamedTuple):
    requests: int
    connections: int  # twice as many, so that a full worker can still say `overloaded`


def raise_file_limit() -> None:
    """The usual soft limit of 1,024 is less than 200 requests."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = hard if hard != resource.RLIM_INFINITY else max(soft, 65536)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def capacity(limits: Limits) -> Capacity:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    room = limits.max_in_flight * 2000 if files == resource.RLIM_INFINITY else files - _RESERVED
    requests = max(min(limits.max_in_flight, room // _FILES_PER_REQUEST), 1)
    return Capacity(requests, max(min(max(2 * requests, 1000), room - 3 * requests), 8))
