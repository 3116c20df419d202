"""`cached_property` for compiled modules, where mypyc takes that name for a plain property and caches nothing."""

from functools import cached_property
from typing import TypeVar

T = TypeVar("T")


class cached(cached_property[T]):
    pass
