"""A context's iterations overlap in time and share lanes. This shows that they act as they would one at a time, each
running its instructions in order of time, with a cycle's loads before its stores."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from itertools import product

from meshloom.design.cgra import ONCE, CgraOperand, Context, Fixed, Modulo
from meshloom.design.cgra_wiring import Issue
from meshloom.verify.findings import require

Linear = dict[Hashable, int]
"""A sum of unknowns times their coefficients: `_UNIT` for 1, a `Fixed`, or a tuple that varies in an unknown way."""

_UNIT, _INDEX = "1", Fixed("index")


def check_overlap(context: Context, issues: list[Issue], op: Modulo) -> int:
    """Gives the number of steps taken."""
    require(context.loop is not None or context.counter == ONCE, "straight-line code does not run exactly once")
    for issue in issues:
        for operand in issue.instruction.operands:
            require(context.counter or operand.fixed != _INDEX, "a loop with no counter reads its index")
            if operand.routed:
                distance, wanted = issue.origins[operand.routed].distance, int(operand.fixed is not None)
                where = f"element {issue.site} in cycle {issue.time}"
                require(distance == wanted, f"{where} gets a value of {distance} iterations ago, not {wanted}")
    _check_stop(context, issues)
    if context.lanes > 1:
        _check_lanes(context, issues, op)
    return _check_memory(context, issues)


def _check_stop(context: Context, issues: list[Issue]) -> None:
    """An iteration starts before the last has decided to go on, but must leave no trace until then."""
    stops = [issue for issue in issues if issue.instruction.stops]
    require(len(stops) == (context.counter is None), "there must be a counter or one stop, and not both")
    for stop, issue in product(stops, issues):
        if issue.instruction.capture is not None or issue.instruction.cells[0].op in ("store", "check"):
            early = f"element {issue.site} has an effect before the iteration ahead of it has decided to go on"
            require(issue.time + context.ii > stop.time, early)


def _check_memory(context: Context, issues: list[Issue]) -> int:
    """Wherever a later iteration's access overtakes an earlier one's, the two reach different elements."""
    addresses, steps = _addresses(issues), 0
    for early, late in product(addresses, addresses) if context.loop is not None else ():
        first, second = issues[early], issues[late]
        a, b = first.instruction.cells[0], second.instruction.cells[0]
        if a.array != b.array or "store" not in (a.op, b.op):
            continue
        steps += 1
        behind = first.time + (a.op == "store") - second.time
        overtaking = -(-behind // context.ii) * context.lanes
        gap = _plus(addresses[early], addresses[late], -1)
        steady = gap.keys() <= {_UNIT} and not any(isinstance(term, tuple) for term in addresses[early])
        stride = addresses[early].get(_INDEX, 0) * (context.counter.step if context.counter else 0)
        meet = not steady or any(gap.get(_UNIT, 0) == stride * ahead for ahead in range(1, overtaking))
        clash = f"a later iteration's {b.op} of '{a.array}' may overtake a {a.op} of the same element"
        require(overtaking <= 1 or not meet, clash)
    for early, late in product(addresses, addresses):
        a, b = issues[early].instruction.cells[0], issues[late].instruction.cells[0]
        if early < late and issues[early].time == issues[late].time and a.op == b.op == "store" and a.array == b.array:
            apart = _plus(addresses[early], addresses[late], -1).keys() == {_UNIT}
            require(apart, f"two stores to '{a.array}' in one cycle may reach the same element")
    return steps


def _plus(a: Linear, b: Linear, times: int = 1) -> Linear:
    total = Counter(a)
    total.update({term: times * coefficient for term, coefficient in b.items()})
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _addresses(issues: list[Issue]) -> dict[int, Linear]:
    """The element that each load and store reaches."""
    results: dict[int, Linear] = {}
    addresses = {}
    for number, issue in enumerate(issues):
        for place, cell in enumerate(issue.instruction.cells):
            args = [_linear(operand, issue, results, results.get(number, {})) for operand in cell.operands]
            result: Linear = {(number, place): 1}
            if cell.array:
                addresses[number] = _plus(_plus(args[0], args[1]), {_UNIT: cell.offset})
            elif cell.op in ("copy", "bound"):
                result = args[0]
            elif cell.op in ("add", "sub"):
                result = _plus(args[0], args[1], 1 if cell.op == "add" else -1)
            elif cell.op == "mul":
                for factor, other in (args, args[::-1]):
                    result = _plus({}, other, factor.get(_UNIT, 0)) if factor.keys() <= {_UNIT} else result
            results[number] = result
    return addresses


def _linear(operand: CgraOperand, issue: Issue, results: dict[int, Linear], chained: Linear) -> Linear:
    fixed = operand.fixed
    if operand.routed:
        producer = issue.origins[operand.routed].producer
        return {(producer, fixed): 1} if fixed else results[producer]
    assert fixed
    if fixed.kind == "const" and isinstance(fixed.value, int):
        return _plus({}, {_UNIT: fixed.value})
    return chained if fixed.kind == "chain" else {fixed: 1}


def _check_lanes(context: Context, issues: list[Issue], op: Modulo) -> None:
    """Lane l does what iteration index + l would. Only sums leave the lanes, and nothing looks at one on its way."""
    require(context.counter and context.counter.step == 1, "a packed loop does not count up by one")
    readers = defaultdict(list)
    for number, issue in enumerate(issues):
        for operand in issue.instruction.operands:
            if operand.routed:
                readers[issue.origins[operand.routed].producer].append((number, operand.fixed is not None))
    for number, issue in enumerate(issues):
        instruction, cell = issue.instruction, issue.instruction.cells[0]
        sources = [issues[origin.producer].instruction.cells[0].op for origin in issue.origins.values()]
        if not instruction.packed:
            summing = len(instruction.cells) == 1 and cell.op == "add" and sorted(sources) == ["add", "lanesum"]
            require(summing and readers[number] == [(number, True)], "a cell beside the lanes is no plain sum")
            require(
                sum(each.fixed is not None for each in cell.operands) == 1, "a sum takes lanes of another iteration"
            )
            continue
        data = instruction.operands
        if cell.array:
            (outer, inner), data = data[:2], data[2:]
            walks = not outer.routed and outer.fixed != _INDEX and not inner.routed and inner.fixed == _INDEX
            require(walks, f"the lanes of '{cell.array}' are not its elements in a row")
            precision = op.heap[cell.array].precision
            require(not precision.is_float and precision.bits * context.lanes <= 64, f"a lane cannot hold {precision}")
        require(
            all(each.fixed != _INDEX and not (each.routed and each.fixed) for each in data),
            "a lane reads its index or a carry",
        )
        packed = all(issues[origin.producer].instruction.packed for origin in issue.origins.values())
        require(packed and "lanesum" not in sources, "a lane reads a word that is not packed")
        require(instruction.capture is None, "a packed word is captured")
