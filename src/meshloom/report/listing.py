"""A program as text: a function's loops, or a graph's operations and calls."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod

from meshloom.ir.collective import Collective
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph, Operation, TensorRead, index
from meshloom.ir.layout import Layout
from meshloom.ir.workload import Workload

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INFIX |= {f"f{op}": sign for op, sign in _INFIX.items()} | {"fdiv": "/"}


def listing(program: Workload) -> Iterator[str]:
    if isinstance(program, Function):
        yield from _function(program)
    elif isinstance(program, Graph):
        yield from _graph(program)
    elif isinstance(program, Gemm):
        batch = f"{program.batch} x " if program.batch > 1 else ""
        after = (" + bias" if program.bias else "") + (", clamped at 0" if program.relu else "")
        m, n, k = program.m, program.n, program.k
        yield f"product {batch}C[{m}, {n}] = A[{m}, {k}] @ B[{k}, {n}]{after}"
    elif isinstance(program, Collective):
        yield f"{program.kind} of {program.size:,} elements over {program.chips} chips"
    else:
        yield f"dataflow graph {program.name}"


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)


def _function(function: Function) -> Iterator[str]:
    declared = [(array.role, f"{array.name}: {array.precision}{list(array.shape)}") for array in function.arrays]
    parameters = [scalar.name for scalar in function.scalars] + [text for role, text in declared if role == "parameter"]
    yield f"function {function.name}({', '.join(parameters)})"
    yield from indented(f"local {text}" for role, text in declared if role == "local")
    yield from indented(_statements(function.body))
    if function.results:
        yield f"  return {', '.join(result.name for result in function.results)}"


def _statements(body: Iterable[Stmt]) -> Iterator[str]:
    for statement in body:
        match statement:
            case Assign():
                yield f"{statement.target.name} = {_expression(statement.value)}"
            case Store():
                yield f"{_element(statement, {})} = {_expression(statement.value)}"
            case Check():
                yield f"require {_expression(statement.condition)}"
            case For():
                bounds = [statement.start, statement.stop] + ([Const(statement.step)] if statement.step != 1 else [])
                yield f"for {statement.var} in range({', '.join(map(_expression, bounds))})"
                yield from indented(_statements(statement.body))
            case While():
                yield f"while {_expression(statement.condition)}"
                yield from indented(_statements(statement.body))
            case If():
                yield f"if {_expression(statement.condition)}"
                yield from indented(_statements(statement.then))
                yield from ["else", *indented(_statements(statement.otherwise))] if statement.otherwise else ()


def _element(access: Load | Store, names: Mapping[str, str]) -> str:
    return f"{access.array}[{', '.join(_expression(at, names) for at in access.index)}]"


def _expression(expression: Expr, names: Mapping[str, str] = {}, inner: bool = False) -> str:
    match expression:
        case Const():
            return repr(expression.value)
        case Var():
            return names.get(expression.name, expression.name)
        case Load():
            return _element(expression, names)
        case Apply(op, args) if sign := _INFIX.get(op):
            text = f" {sign} ".join(_expression(arg, names, inner=True) for arg in args)
            return f"({text})" if inner else text
    return f"{expression.op}({', '.join(_expression(arg, names) for arg in expression.args)})"


def _graph(graph: Graph) -> Iterator[str]:
    """A callee is written out at its first call."""
    yield f"graph {graph.name}({', '.join(scalar.name for scalar in graph.scalars)})"
    for tensor in graph.tensors:
        yield f"  {'weight' if tensor.weight else tensor.role} {tensor.name}: {tensor.precision}{list(tensor.shape)}"
    written: list[Call] = []
    for node in graph.nodes:
        if isinstance(node, Operation):
            yield from indented(_operation(node))
            continue
        reads, writes = (", ".join(f"{own}={at}" for own, at in bound.items()) for bound in (node.reads, node.writes))
        first = next((call for call in written if call.callee == node.callee), None)
        yield f"  call {node.name}({reads}) -> {writes}" + (f", as {first.name}" if first else "")
        if not first:
            written.append(node)
            yield from indented(indented(listing(node.callee)))


def _operation(operation: Operation) -> Iterator[str]:
    """Addresses are flat. An iterator is called i if it is parallel, k if it is reduced, and s if it is scanned."""
    letters = {"parallel": "i", "reduce": "k", "scan": "s"}
    iterators = [f"{letters[kind]}{axis}" for axis, kind in enumerate(operation.iterators)]
    names = {index(axis).name: name for axis, name in enumerate(iterators)}
    for read in operation.reads:
        names[read.name] = _read(read, iterators, names)
    box = ", ".join(f"{name} < {size}" for name, size in zip(iterators, operation.sizes, strict=True))
    work = "contraction" if operation.is_contraction else operation.operator or "operation"
    yield (
        (f"{operation.name}: " if operation.name else "")
        + f"{work} of {prod(operation.sizes):,} points"
        + (f", for {box}" if box else "")
    )
    *steps, last = operation.body
    yield from (f"  {step.target.name} = {_expression(step.value, names)}" for step in steps)
    value = _expression(last.value, names)
    result = f"{operation.result.tensor}[{_address(operation.result, iterators)}]"
    yield f"  {result} = " + (f"{operation.combiner} over ({value})" if operation.combiner else value)


def _read(read: TensorRead, iterators: list[str], names: Mapping[str, str]) -> str:
    gathered = f" + {read.lookup.stride}*{names[read.lookup.index]}" if read.lookup else ""
    element = f"{read.layout.tensor}[{_address(read.layout, iterators)}{gathered}]"
    return f"padded({element}, {read.fill})" if read.layout.borders else element


def _address(layout: Layout, iterators: list[str]) -> str:
    strides = [(axis[0].stride, name) for axis, name in zip(layout.axes, iterators, strict=True) if axis[0].stride]
    terms = [name if stride == 1 else f"{stride}*{name}" for stride, name in strides]
    return " + ".join([*terms, *([str(layout.offset)] if layout.offset or not terms else [])]).replace("+ -", "- ")
