"""Element-wise operators, as formulas in the operations of the table."""

import math
from collections.abc import Callable
from functools import partial, reduce

from onnx import TensorProto

from meshloom.frontend.graph_builder import ElementFormula, GraphBuilder, GraphValue, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Typed, Unsupported, known_number
from meshloom.frontend.onnx.elements import INTEGERS, decoded, is_narrow, name_of, narrowed, precision_of
from meshloom.frontend.onnx.operators.activations import ACTIVATIONS, leaky_relu
from meshloom.ir.function import Expr
from meshloom.ir.ops import for_kind

ARITHMETIC = {"Add": "add", "Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Min": "min", "Max": "max"}
ARITHMETIC |= {prefix + name: name.lower() for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")}
COMPARING = {"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "lt", "GreaterOrEqual": "le"}
MAX_MULTIPLIED_POWER = 4


def op_for(builder: GraphBuilder, op: str, value: GraphValue) -> str:
    """The table's name for an operation on values like this one."""
    return for_kind(op, builder.kind(value))


def number_like(builder: GraphBuilder, literal: float, like: GraphValue) -> int | float:
    return float(literal) if builder.kind(like) == "float" else int(literal)


def _map(
    builder: GraphBuilder, call: NodeCall, formula: ElementFormula, *operands: GraphValue | int | float
) -> GraphValue:
    """An integer is wrapped in the same body, since what it is wrapped from may fit no tensor."""
    if call.element in INTEGERS and is_narrow(call.element) and call.op not in SELECTING:
        return builder.map(
            lambda *each: narrowed(call.element, formula(*each)), *operands, precision=precision_of(call.element)
        )
    return builder.map(formula, *operands, precision=precision_of(call.element))


def _refuse_below_zero(call: NodeCall) -> None:
    if call.element == TensorProto.UINT64:
        raise Unsupported("a result in uint64 that may wrap")


def _arithmetic(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    op = op_for(builder, ARITHMETIC[call.op], call.inputs[0])
    if op == "sub":
        _refuse_below_zero(call)
    if op == "mul" and call.element == TensorProto.UINT32:
        op = "wmul"
    if len(call.typed) == 2 and any(each and each.quantised for each in call.typed):
        return _on_codes(builder, op, call.required(0), call.required(1))
    return reduce(lambda a, b: _map(builder, call, partial(scalar, op), a, b), call.inputs)


def _on_codes(builder: GraphBuilder, op: str, *operands: Typed) -> GraphValue:
    """Reads quantised operands as their codes, so that a residual is never stored in floats."""

    def formula(*parts: Expr) -> Expr:
        rest, values = iter(parts), []
        for each in operands:
            first = next(rest)
            values.append(
                decoded(builder.kind(each.quantised.codes), first, next(rest), next(rest)) if each.quantised else first
            )
        return scalar(op, *values)

    return builder.map(formula, *(part for each in operands for part in each.quantised or [each.value]))


def _comparison(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    operands = call.inputs[:: -1 if call.op.startswith("Greater") else 1]
    return builder.apply(op_for(builder, COMPARING[call.op], operands[0]), *operands)


def _activation(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    if builder.kind(call.inputs[0]) != "float":
        raise Unsupported("an input of integers")
    return builder.map(partial(ACTIVATIONS[call.op], call.attributes), call.inputs[0])


def _either(on_floats: ElementFormula, on_integers: ElementFormula) -> Callable[[GraphBuilder, NodeCall], GraphValue]:
    def operator(builder: GraphBuilder, call: NodeCall) -> GraphValue:
        return _map(builder, call, on_floats if builder.kind(call.inputs[0]) == "float" else on_integers, *call.inputs)

    return operator


def _float_sign(x: Expr) -> Expr:
    return scalar("fselect", scalar("flt", 0.0, x), 1.0, scalar("fselect", scalar("flt", x, 0.0), -1.0, x))


def _mean(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    return builder.apply("fmul", reduce(partial(builder.apply, "fadd"), call.inputs), 1 / len(call.inputs))


def _floored_remainder(a: Expr, b: Expr) -> Expr:
    rest = scalar("frem", a, b)
    opposed = scalar("and", scalar("fne", rest, 0.0), scalar("ne", scalar("flt", rest, 0.0), scalar("flt", b, 0.0)))
    return scalar("fselect", opposed, scalar("fadd", rest, b), rest)


def _modulo(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    if call.attributes.get("fmod"):
        return _either(partial(scalar, "frem"), partial(scalar, "rem"))(builder, call)
    return _either(_floored_remainder, partial(scalar, "mod"))(builder, call)


def _shift(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """A count that is negative, or the type's width or more, shifts every bit out."""
    bits = INTEGERS[call.element].bits

    def shifted(x: Expr, count: Expr) -> Expr:
        inside = scalar("and", scalar("le", 0, count), scalar("lt", count, bits))
        if call.attributes["direction"] == b"RIGHT":
            return scalar("shr", x, scalar("select", inside, count, 63))
        return narrowed(call.element, scalar("select", inside, scalar("wshl", x, count), 0))

    return builder.map(shifted, *call.inputs, precision=precision_of(call.element))


def _invert(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    _refuse_below_zero(call)
    return _map(builder, call, lambda x: scalar("xor", x, -1), call.inputs[0])


def _triangle(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x = call.inputs[0]

    def kept(element: Expr, row: Expr, column: Expr, diagonal: Expr) -> Expr:
        sides = (scalar("add", row, diagonal), column)[:: 1 if call.attributes.get("upper", 1) else -1]
        return scalar(op_for(builder, "select", x), scalar("le", *sides), element, number_like(builder, 0, x))

    rows, columns = (builder.positions(x.shape, axis) for axis in (-2, -1))
    return _map(builder, call, kept, x, rows, columns, call.optional(1) or 0)


def _power(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """A small whole power is a chain of products, which needs no function unit."""
    base, exponent = call.inputs
    power, kinds = known_number(exponent), (builder.kind(base), builder.kind(exponent))
    if power in range(1, MAX_MULTIPLIED_POWER + 1) and base.shape == call.shape:
        times = partial(scalar, op_for(builder, "mul", base))
        return base if power == 1 else _map(builder, call, lambda x: reduce(times, [x] * int(power or 0)), base)
    if kinds == ("int", "int"):
        return _map(builder, call, partial(scalar, "pow"), base, exponent)

    def in_floats(*operands: Expr) -> Expr:
        floats = (x if kind == "float" else scalar("itof", x) for x, kind in zip(operands, kinds, strict=True))
        result = scalar("fpow", *floats)
        return result if kinds[0] == "float" else scalar("ftoi", result)

    return _map(builder, call, in_floats, base, exponent)


def _clip(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x = call.inputs[0]
    for index, name, op in ((1, "min", "max"), (2, "max", "min")):
        limit = call.optional(index) or call.attributes.get(name)
        if limit is not None and limit not in (math.inf, -math.inf):
            x = _map(builder, call, partial(scalar, op_for(builder, op, x)), x, limit)
    return x


def _is_infinite(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    sides = {"detect_negative": -math.inf, "detect_positive": math.inf}
    wanted = [infinity for name, infinity in sides.items() if call.attributes.get(name, 1)] or [math.nan]
    return builder.map(
        lambda x: reduce(partial(scalar, "or"), (scalar("feq", x, each) for each in wanted)), call.inputs[0]
    )


def _cast(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (x, source, _), to = call.required(0), call.element
    if to == source:
        return x
    if to == TensorProto.BOOL:
        return builder.apply(op_for(builder, "ne", x), x, number_like(builder, 0, x))
    if to not in INTEGERS:
        if to == TensorProto.FLOAT and source not in INTEGERS:
            return x
        saturate = bool(call.attributes.get("saturate", 1))
        return builder.map(lambda each: narrowed(to, scalar("itof", each) if source in INTEGERS else each, saturate), x)
    if source not in INTEGERS:
        return _map(builder, call, partial(scalar, "ftoi"), x)
    (low, high), (least, most) = INTEGERS[source].limits, INTEGERS[to].limits
    if low < 0 and to == TensorProto.UINT64:
        raise Unsupported(f"a cast from {name_of(source)} to uint64")
    fits = (least <= low and high <= most) or (to == TensorProto.INT32 and builder.precision(x).bits <= 32)
    if fits and builder.precision(x).bits >= precision_of(to).bits:
        return x
    return builder.map(lambda each: each if fits else narrowed(to, each), x, precision=precision_of(to))


def _where(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    return _map(builder, call, partial(scalar, op_for(builder, "select", call.inputs[1])), *call.inputs)


OPERATORS: dict[str, Operator] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys(COMPARING, _comparison),
    **dict.fromkeys(ACTIVATIONS, _activation),
    "Abs": _either(partial(scalar, "fabs"), lambda x: scalar("max", x, scalar("sub", 0, x))),
    "BitShift": _shift,
    "BitwiseNot": _invert,
    "Cast": _cast,
    "Clip": _clip,
    "IsInf": _is_infinite,
    "IsNaN": lambda builder, call: builder.apply("fne", call.inputs[0], call.inputs[0]),
    "Mean": _mean,
    "Mod": _modulo,
    "Neg": _either(partial(scalar, "fneg"), partial(scalar, "sub", 0)),
    "Not": lambda builder, call: builder.apply("eq", call.inputs[0], 0),
    "Pow": _power,
    "PRelu": _either(
        leaky_relu,
        lambda x, slope: scalar("mac", scalar("min", x, 0), slope, scalar("max", x, 0)),
    ),
    "Relu": _either(lambda x: scalar("fmax", x, 0.0), lambda x: scalar("max", x, 0)),
    "Sign": _either(_float_sign, lambda x: scalar("max", scalar("min", x, 1), -1)),
    "Trilu": _triangle,
    "Where": _where,
}
SELECTING = ("Min", "Max", "Clip", "Relu", "Sign", "Trilu", "Where", "BitwiseAnd", "BitwiseOr", "BitwiseXor")
"""Each gives one of its operands' values, or bits."""
