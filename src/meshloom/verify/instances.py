"""A run of statements as integer sets: when each instance of a statement runs, in isl's notation."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, If, Load, Stmt, Var
from meshloom.ir.record import Record
from meshloom.verify.findings import Undecided, require

Coefficients = dict[str, int]
"""Coefficients by name, none of them 0. The constant's name is empty."""

_RELATIONS = {"lt": "<", "le": "<=", "eq": "=", "ne": "!="}


class Occurrence(NamedTuple):
    """Statement number `place`. It runs wherever `facts` hold of its `loops`' variables, at `time`. It is `simple`
    unless data steer what it does inside."""

    place: int
    statement: Stmt
    loops: tuple[str, ...]
    facts: tuple[str, ...]
    time: tuple[str, ...]

    @property
    def simple(self) -> bool:
        return not walk.blocks(self.statement)


def sum_of(expression: Expr, known: Mapping[str, Coefficients]) -> Coefficients | None:
    """An expression that is affine in the `known` variables."""
    if isinstance(expression, Const):
        return scaled([({"": 1}, expression.value)]) if isinstance(expression.value, int) else None
    if isinstance(expression, Var):
        return known.get(expression.name)
    if not isinstance(expression, Apply) or expression.op not in ("add", "sub", "mul"):
        return None
    a, b = (sum_of(arg, known) for arg in expression.args)
    if a is None or b is None:
        return None
    if expression.op != "mul":
        return scaled([(a, 1), (b, 1 if expression.op == "add" else -1)])
    return next((scaled([(one, other.get("", 0))]) for one, other in ((a, b), (b, a)) if other.keys() <= {""}), None)


def scaled(parts: Iterable[tuple[Coefficients, int]]) -> Coefficients:
    total: Coefficients = {}
    for part, factor in parts:
        for name, coefficient in part.items():
            total[name] = total.get(name, 0) + factor * coefficient
    return {name: coefficient for name, coefficient in total.items() if coefficient}


def text(total: Coefficients) -> str:
    return "(" + (" + ".join(f"{each}*{name}" if name else str(each) for name, each in total.items()) or "0") + ")"


def sizes(function: Function) -> dict[str, Coefficients]:
    """The arguments that can have no other value."""
    fixed = set(function.sizes) - walk.writes(function.body)
    integers = (each for each in function.scalars if each.kind == "int" and each.name in fixed)
    return {each.name: scaled([({"": 1}, int(each.value))]) for each in integers}


def indexes(loops: Iterable[str]) -> dict[str, Coefficients]:
    """isl knows the variables of the loops as i0, i1 and so on."""
    return {var: {f"i{level}": 1} for level, var in enumerate(loops)}


def occurrences(body: tuple[Stmt, ...], first: int, constants: Mapping[str, Coefficients]) -> Iterator[Occurrence]:
    """Looks inside each loop and branch that indexes and constants alone steer. The block starts at number `first`."""

    def block(body: tuple[Stmt, ...], place: int, outer: Occurrence) -> Iterator[Occurrence]:
        known, index = {**constants, **indexes(outer.loops)}, f"i{len(outer.loops)}"
        for order, statement in enumerate(body):
            here = Occurrence(place, statement, outer.loops, outer.facts, (*outer.time, str(order)))
            ends = (
                [integer_text(each, known) for each in walk.operands(statement)] if isinstance(statement, For) else []
            )
            if isinstance(statement, For) and all(ends):
                if statement.var in known:
                    raise Undecided(f"the loop at line {statement.span.line} takes the name of another variable")
                facts = range_facts(index, ends[0], ends[1], statement.step)
                time = (*here.time, index if statement.step > 0 else f"-{index}")
                inner = Occurrence(place, statement, (*here.loops, statement.var), (*here.facts, *facts), time)
                yield from block(statement.body, place + 1, inner)
            elif isinstance(statement, If) and (holds := condition_text(statement.condition, known)):
                sides = (statement.then, 0, holds), (statement.otherwise, count(statement.then), f"not {holds}")
                for side, skipped, fact in sides:
                    yield from block(
                        side, place + 1 + skipped, here._replace(facts=(*here.facts, fact), time=(*here.time, "0"))
                    )
            else:
                yield here
            place += count([statement])

    return block(body, first, Occurrence(first, body[0], (), (), ())) if body else iter(())


def range_facts(index: str, start: str | None, stop: str | None, step: int) -> Iterator[str]:
    """What holds of a loop's index, as far as its bounds are known."""
    if start:
        yield f"{start} {'<=' if step > 0 else '>='} {index}"
    if stop:
        yield f"{index} {'<' if step > 0 else '>'} {stop}"
    if start and abs(step) != 1:
        yield f"({index} - {start}) mod {abs(step)} = 0"


def count(body: Iterable[Stmt]) -> int:
    return sum(1 for _ in walk.statements(body))


def integer_text(expression: Expr, known: Mapping[str, Coefficients]) -> str | None:
    """Also with minima, maxima, and quotients and remainders by positive constants."""
    if (total := sum_of(expression, known)) is not None:
        return text(total)
    if not isinstance(expression, Apply) or len(expression.args) != 2:
        return None
    op, (a, b) = expression.op, (integer_text(arg, known) for arg in expression.args)
    numbers = [each.value if isinstance(each, Const) else None for each in expression.args]
    if a is None or b is None:
        return None
    if op in ("add", "sub"):
        return f"({a} {'+' if op == 'add' else '-'} {b})"
    if op in ("min", "max"):
        return f"({op}({a}, {b}))"
    if op == "mul" and numbers != [None, None]:
        return f"({numbers[0]}*{b})" if numbers[1] is None else f"({numbers[1]}*{a})"
    if op in ("floordiv", "mod") and (numbers[1] or 0) > 0:
        return f"(floor({a}/{numbers[1]}))" if op == "floordiv" else f"({a} mod {numbers[1]})"
    return None


def condition_text(expression: Expr, known: Mapping[str, Coefficients]) -> str | None:
    if not isinstance(expression, Apply) or expression.op not in (*_RELATIONS, "and", "or"):
        return None
    a, b = ((integer_text if expression.op in _RELATIONS else condition_text)(arg, known) for arg in expression.args)
    return a and b and f"({a} {_RELATIONS.get(expression.op, expression.op)} {b})"


def scalar_uses(body: Iterable[Stmt]) -> tuple[set[str], set[str]]:
    """The scalars that a block may read before it assigns them, and those that it is sure to assign."""
    exposed: set[str] = set()
    assigned: set[str] = set()
    for statement in body:
        read = {part.name for part in walk.parts(*walk.operands(statement)) if isinstance(part, Var)}
        inner = [scalar_uses(block) for block in walk.blocks(statement)]
        own = {statement.var} if isinstance(statement, For) else set()
        exposed |= read.union(*(each - own for each, _ in inner)) - assigned
        if isinstance(statement, Assign):
            assigned.add(statement.target.name)
        elif isinstance(statement, If):
            assigned |= inner[0][1] & inner[1][1]
    return exposed, assigned


def changed(before: Function, after: Function) -> tuple[range, range, tuple[Stmt, ...]]:
    """The top-level statements that differ on each side, and those after them. All else must be the same, but that
    local arrays may come and go."""
    same = (before.name, before.scalars, before.results, before.sizes) == (
        after.name,
        after.scalars,
        after.results,
        after.sizes,
    )
    require(same, "a transformation changes what the function takes or gives")
    olds, news = ({array.name: array for array in side.arrays} for side in (before, after))
    taken = walk.names(before)
    for name in olds.keys() | news.keys():
        array = olds.get(name) or news[name]
        is_scratch = array.role == "local" and not array.writes_through
        comes = name not in olds and name not in taken
        goes = name not in news and all(each.name != name for each in before.results)
        require(olds.get(name) == news.get(name) or (is_scratch and (comes or goes)), f"the array '{name}' is changed")
    first = _shared(before.body, after.body)
    last = _shared(before.body[first:][::-1], after.body[first:][::-1])
    return (
        range(first, len(before.body) - last),
        range(first, len(after.body) - last),
        before.body[len(before.body) - last :],
    )


def _shared(one: tuple[Stmt, ...], other: tuple[Stmt, ...]) -> int:
    """How many statements both start with."""
    return sum(1 for _ in takewhile(lambda pair: repr(pair[0]) == repr(pair[1]), zip(one, other, strict=False)))


def needed(function: Function, rest: tuple[Stmt, ...]) -> set[str]:
    """The scalars and arrays whose values the last statements, `rest`, or the caller may use."""
    exposed, assigned = scalar_uses(rest)
    parts = walk.parts(*walk.expressions(rest))
    returned = set(function.result_names)
    given = {array.name for array in function.arrays if array.role == "parameter" or array.writes_through}
    return exposed | (returned - assigned) | given | {part.array for part in parts if isinstance(part, Load)}


def shape_of(node: object, renamed: Mapping[str, str] | None = None) -> object:
    """A statement or an expression without its places in the source, for comparing, with some variables `renamed`."""
    if isinstance(node, Var):
        return (renamed or {}).get(node.name, node.name), node.kind
    if isinstance(node, Record):
        fields = (getattr(node, name) for name in node.__struct_fields__ if name != "span")
        return type(node), [shape_of(field, renamed) for field in fields]
    return [shape_of(each, renamed) for each in node] if isinstance(node, tuple) else repr(node)
