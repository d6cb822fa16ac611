"""The base of every stored record, and a cache for what is worked out from large ones."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import msgspec

Arguments = ParamSpec("Arguments")
Derived = TypeVar("Derived")


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Immutable and serialisable."""


class Node(Record, tag=str.lower, tag_field="node", frozen=True):
    """A record that is one member of a union."""


class _Itself:
    """Equal only to a wrapper of the very same object, which it keeps alive."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value


def by_identity(size: int) -> Callable[[Callable[Arguments, Derived]], Callable[Arguments, Derived]]:
    """Keeps the last `size` results of a function whose arguments never change, and are too large to hash."""

    def decorate(function: Callable[Arguments, Derived]) -> Callable[Arguments, Derived]:
        unwrapped: Any = function
        cached: Any = lru_cache(size)(lambda *keys: unwrapped(*(key.value for key in keys)))

        @wraps(function)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Derived:
            found: Derived = cached(*map(_Itself, arguments), **keywords)
            return found

        return call

    return decorate
