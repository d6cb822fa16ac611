"""Seeded faults, planted in finished designs of any family."""

import random
from collections import defaultdict
from enum import Enum
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from meshloom.ir.ops import OPS

KINDS = {
    "operand": "port word unit a b addend memory args inputs channel view value values buffers readers writer "
    "id final init next guard condition first again loop array buffer index variable net",
    "opcode": "op side dataflow accumulator precision join accumulates role width kind",
    "route": "entry links exits leaves root network token credit",
    "site": "site units",
    "depth": "depth credits shape banking ii time stage slots latency",
    "address": "const terms offset stride origin slot chunk",
    "bound": "count start stop step extent skip size every lanes drain short when share",
}
"""The fields that each kind of fault changes."""

_KIND_OF = {field: kind for kind, fields in KINDS.items() for field in fields.split()}
_UNTRUSTED = {"schedule", "span"}


class Fault(NamedTuple):
    design: object
    kind: str
    description: str


def get(node, path):
    for step in path:
        node = getattr(node, step) if isinstance(node, msgspec.Struct) else node[step]
    return node


def put(node, path, value):
    """A copy of `node` with `value` at `path`, a sequence of field names, indexes and keys."""
    if not path:
        return value
    step, inner = path[0], put(get(node, path[:1]), path[1:], value)
    if isinstance(node, msgspec.Struct):
        return replace(node, **{step: inner})
    return {**node, step: inner} if isinstance(node, dict) else (*node[:step], inner, *node[step + 1 :])


def walk(node, path=()):
    """Each record under `node`, with its path."""
    if isinstance(node, msgspec.Struct):
        yield path, node
        for field in node.__struct_fields__:
            if field not in _UNTRUSTED:
                yield from walk(getattr(node, field), (*path, field))
    elif isinstance(node, tuple | dict):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield from walk(item, (*path, key))


def faults(design, count, seed=0, kinds=tuple(KINDS)):
    """`count` designs that each differ from this one in one place, and that still decode.

    The kinds take turns. Within one, every sort of field is as likely as any other, however rare it is in the design.
    """
    rng = random.Random(seed)
    places = defaultdict(lambda: defaultdict(list))
    for path, record in walk(design.phases, ("phases",)):
        for field in record.__struct_fields__:
            if _KIND_OF.get(field) in kinds and getattr(record, field) not in (None, ()):
                places[_KIND_OF[field]][type(record).__name__, field].append((*path, field))
    turns = [kind for kind in kinds if kind in places]
    for number in range(count):
        kind = turns[number % len(turns)]
        while (fault := _attempt(design, kind, rng.choice(list(places[kind].values())), rng)) is None:
            pass
        yield fault


def _attempt(design, kind, paths, rng):
    path, other = rng.choice(paths), rng.choice(paths)
    old, borrowed = get(design, path), get(design, other)
    changes = [(path, _changed(old, borrowed, path[-1], rng))]
    if rng.random() < 0.25:
        changes = [(path, borrowed), (other, old)]
    if changes[0][1] == old:
        return None
    try:
        for place, value in changes:
            design = put(design, place, value)
            record = get(design, place[:-1])
            msgspec.convert(msgspec.to_builtins(record), type(record))
    except msgspec.ValidationError:
        return None
    where = " and ".join(".".join(map(str, place)) for place, _ in changes)
    return Fault(design, kind, f"{where}: {old!r:.80} became {changes[0][1]!r:.80}")


def _changed(value, borrowed, field, rng):
    """A value near this one, or the one that the same field has elsewhere."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return rng.choice([value + 1, value - 1, value + 1, value - 1, value * 2, value // 2, 0, borrowed])
    if isinstance(value, Enum):
        return rng.choice(list(type(value)))
    if field == "op" and value in OPS:
        return rng.choice([name for name, op in OPS.items() if op.takes == OPS[value].takes])
    if field in ("drain", "short", "when", "share") and rng.random() < 0.5:
        return None
    if isinstance(value, tuple) and value:
        items, at = list(value), rng.randrange(len(value))
        roll = rng.random()
        if roll < 0.15:
            del items[at]
        elif roll < 0.3:
            items.reverse()
        else:
            stranger = rng.choice(borrowed) if isinstance(borrowed, tuple) and borrowed else items[at]
            items[at] = _changed(items[at], stranger if type(stranger) is type(items[at]) else items[at], "", rng)
        return tuple(items)
    return borrowed
