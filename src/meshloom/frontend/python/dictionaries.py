"""Dicts whose keys are known while the program is read, such as a network's parameters by name."""

from collections.abc import Hashable, Iterable

from meshloom.frontend.core.values import (
    NOTHING,
    Dictionary,
    Number,
    Value,
    describe,
    literal,
    members,
    string_in,
)
from meshloom.frontend.python.numpy_calls.site import CallSite, function, text


def key_of(at: CallSite, value: Value) -> Hashable:
    if (string := string_in(value)) is not None:
        return string
    if not isinstance(value, Number):
        raise at.error(f"a dict's key is a string or an integer in a kernel, not {describe(value)}")
    return at.constant(value, "a dict's key")


def made(at: CallSite, pairs: Iterable[tuple[Value, Value]]) -> Dictionary:
    return Dictionary({key_of(at, key): at.code.pinned(value, at.span) for key, value in pairs}, object())


def item(at: CallSite, owner: Dictionary, key: Value) -> Value:
    if (known := key_of(at, key)) not in owner.entries:
        raise at.error(f"the dict has no key {known!r}")
    return owner.entries[known]


def with_item(at: CallSite, name: str, owner: Dictionary, key: Value, value: Value) -> Dictionary:
    """What the dict called `name` is after an assignment, which no other name may be able to see."""
    own = at.names.find(name)
    others = (part for binding in at.names.everything() if binding is not own for part in members(binding.value))
    if not own or any(isinstance(part, Dictionary) and part.identity is owner.identity for part in others):
        raise at.error(f"'{name}' has other names, so its items cannot be replaced; write into one with [:]")
    return Dictionary(owner.entries | {key_of(at, key): at.code.pinned(value, at.span)}, owner.identity)


def _dictionary(at: CallSite, value: Value) -> Dictionary:
    if not isinstance(value, Dictionary):
        raise at.error(f"a dict is needed here, not {describe(value)}")
    return value


@function(".keys")
def keys(at: CallSite, owner: Value) -> tuple[Value, ...]:
    return tuple(literal(key) if isinstance(key, int) else text(str(key)) for key in _dictionary(at, owner).entries)


@function(".values")
def values(at: CallSite, owner: Value) -> tuple[Value, ...]:
    return tuple(_dictionary(at, owner).entries.values())


@function(".items")
def items(at: CallSite, owner: Value) -> Value:
    return tuple(zip(keys(at, owner), values(at, owner), strict=True))


@function(".get")
def get(at: CallSite, owner: Value, key: Value, default: Value = NOTHING) -> Value:
    return _dictionary(at, owner).entries.get(key_of(at, key), default)
