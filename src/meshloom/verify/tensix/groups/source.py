"""What a group's operations store, as expressions over the dimensions that its schedule hints at."""

from math import inf, prod

from meshloom.design.access import Affine
from meshloom.design.tensix_groups import EXACT, IN_FLOATS, STORED_EXACT, VECTOR_OPS, FloatImmediate, GroupSchedule
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.graph import Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import OPS
from meshloom.verify.findings import Refuted, require
from meshloom.verify.strides import extremes, is_one_to_one
from meshloom.verify.tensix.groups.symbols import FormTable, PointAddress, walk_of

_COMBINERS = {
    "fadd": ("fadd", "add", "wadd"),
    "fmul": ("fmul", "mul"),
    "fmin": ("fmin", "pymin", "min", "and"),
    "fmax": ("fmax", "pymax", "max", "or"),
}


class GroupSource:
    """`stored` has the address and the value of each result, by tensor. `sizes` are the dimensions'."""

    def __init__(self, graph: Graph, schedule: GroupSchedule, symbols: FormTable) -> None:
        self.graph, self.schedule, self.symbols = graph, schedule, symbols
        self.tensors = graph.tensors_by_name
        listed = sorted(variable for each in schedule.dimensions for variable in each)
        require(listed == list(range(len(schedule.variables))), "the dimensions do not hold each variable once")
        require(min(schedule.variables, default=2) > 1, "an index variable has fewer than two values")
        self.sizes = [prod(schedule.variables[variable] for variable in each) for each in schedule.dimensions]
        self.stored: dict[str, tuple[PointAddress, int]] = {}
        self._made: dict[str, tuple[PointAddress, int]] = {}
        self._truths: set[int] = set()
        self._linear: dict[int, Affine] = {}
        for op, spelling in zip(graph.nodes, schedule.iterators, strict=True):
            require(isinstance(op, Operation) and "scan" not in op.iterators, "a group holds a call or a scan")
            assert isinstance(op, Operation)
            used = [variable for each in spelling for variable in each]
            sizes = tuple(prod(schedule.variables[variable] for variable in each) for each in spelling)
            spelled = sizes == op.sizes and len(set(used)) == len(used) and min(used, default=0) >= 0
            require(spelled, "the variables do not spell an operation's iterators")
            self._spelling = spelling
            self._operation(op)

    def _operation(self, op: Operation) -> None:
        symbols, names = self.symbols, dict[str, int]()
        for scalar in self.graph.scalars:
            names[scalar.name] = number = symbols.literal(FloatImmediate(scalar=scalar.name))
            symbols.bounds |= {number: abs(scalar.value)} if scalar.kind == "int" else {}
            self._linear |= {number: Affine(0, ((f"${scalar.name}", 1),))} if scalar.kind == "int" else {}
        for axis, size in enumerate(op.sizes):
            counting = tuple((Digit(each, int(n == axis)),) for n, each in enumerate(op.sizes))
            place = self._address(Layout("", counting), op)
            names[f"#{axis}"] = number = self._integer(place, size - 1, 0, None)
            if all(len(walk) < 2 for walk in place.walks):
                self._linear[number] = Affine(0, tuple((f"#{n}", place.walks[n][0][1]) for n in place.moving))
        for read in op.reads:
            names[read.name] = self._read(read, op)
        for statement in op.body:
            value = names[statement.target.name] = self._expression(statement.value, names)
        folded = {v for each, kind in zip(self._spelling, op.iterators, strict=True) if kind == "reduce" for v in each}
        over = frozenset(n for n, each in enumerate(self.schedule.dimensions) if folded.intersection(each))
        require(all(folded.issuperset(self.schedule.dimensions[n]) for n in over), "a fold takes part of a dimension")
        if over:
            value = self._fold(op.combiner, over, value)
        name, result = op.result.tensor, self._address(op.result, op)
        kept = [digit for (digit,), kind in zip(op.result.axes, op.iterators, strict=True) if kind != "reduce"]
        require(
            is_one_to_one([(each.size, each.stride) for each in kept]), f"'{name}' is not written once at each point"
        )
        require(name not in self._made and not result.borders, f"'{name}' is written twice, or past its borders")
        self._made[name] = result, value
        if self.tensors[name].role != "temporary":
            digits = [(size, stride) for walk in result.walks for size, stride, _, _ in walk]
            require(is_one_to_one(digits) and over.isdisjoint(result.moving), f"'{name}' has part of a dimension")
            self.stored[name] = result, value

    def _fold(self, combiner: str, over: frozenset[int], body: int) -> int:
        (op,) = (op for op, names in _COMBINERS.items() if combiner in names)
        require(combiner not in ("and", "or") or body in self._truths, f"'{combiner}' folds more than truth values")
        value = self.symbols.fold(op, over, body)
        if OPS[combiner].gives == "int":
            bound, count = self.symbols.bounds[body], prod(self.sizes[each] for each in over)
            self._bound(value, bound * count if op == "fadd" else inf if op == "fmul" and bound > 1 else bound)
            self._truths |= {value} if op != "fadd" and body in self._truths else set()
        return value

    def _address(self, layout: Layout, op: Operation) -> PointAddress:
        require(layout.shape == op.sizes, f"a layout of '{layout.tensor}' does not follow its operation's iterators")
        digits = [(size, 0, -1, 0) for size in self.schedule.variables]
        for (digit,), variables in zip(layout.axes, self._spelling, strict=True):
            for place, variable in enumerate(variables):
                weight = prod(self.schedule.variables[each] for each in variables[place + 1 :])
                digits[variable] = digits[variable][0], digit.stride * weight, digit.border, digit.step * weight
        if layout.tensor and not layout.borders:
            first, last = extremes(layout.offset, (digit[:2] for digit in digits))
            inside = first >= 0 and last < self.tensors[layout.tensor].size
            require(inside, f"an operation runs outside '{layout.tensor}'")
        walks = tuple(walk_of(digits[variable] for variable in each) for each in self.schedule.dimensions)
        return PointAddress(layout.tensor, layout.offset, walks, layout.borders)

    def _read(self, read: TensorRead, op: Operation) -> int:
        address, tensor, lookup = self._address(read.layout, op), self.tensors[read.layout.tensor], None
        if tensor.name in self._made:
            made, value = self._made[tensor.name]
            require(address == made and not read.lookup, f"'{tensor.name}' is read at other places than it is made")
            return value
        require(tensor.role in ("input", "inout"), f"'{tensor.name}' is read before it is made")
        if read.lookup:
            (index,) = (each for each in op.reads if each.name == read.lookup.index)
            plain = not index.lookup and not index.layout.borders and index.layout.tensor not in self._made
            require(plain and not self.tensors[index.layout.tensor].precision.is_float, "an index is not a plain read")
            lookup = self._address(index.layout, op), read.lookup.stride, read.lookup.limit
        fill = read.fill if address.borders else 0
        if tensor.precision.is_float:
            return self.symbols.form("read", (address, FloatImmediate.of(fill), None, lookup))
        return self._integer(address, min(2 ** (tensor.precision.bits - 1), STORED_EXACT), int(fill), lookup)

    def _integer(self, address: PointAddress, bound: int, fill: int, lookup: object) -> int:
        """An integer is the sum of the bytes of its magnitude, each with its sign."""
        parts = []
        for byte in range(3 if bound >= 2**16 else 2 if bound >= 2**8 else 1):
            own = FloatImmediate.of((abs(fill) >> 8 * byte) % 256 * 256**byte * (-1 if fill < 0 else 1))
            parts.append(self.symbols.form("read", (address, own, byte, lookup)))
            self.symbols.bounds[parts[-1]] = min(bound, 255 * 256**byte)
        self.symbols.bounds[number := self.symbols.apply("fadd", *parts)] = bound
        return number

    def _expression(self, value: Expr, names: dict[str, int]) -> int:
        symbols = self.symbols
        if isinstance(value, Var):
            number = names[value.name]  # an index may be past what fp32 counts to, if nothing computes with it
            return self._bound(number, symbols.bounds[number]) if value.name.startswith("#") else number
        if isinstance(value, Const):
            number = symbols.literal(FloatImmediate.of(value.value))
            if isinstance(value.value, int):
                self._truths |= {number} if value.value in (0, 1) else set()
                symbols.bounds[number] = abs(value.value)
                self._linear |= {number: Affine(value.value)} if abs(value.value) <= EXACT else {}
            return number
        if not isinstance(value, Apply) or (value.op not in IN_FLOATS and value.op not in VECTOR_OPS):
            raise Refuted("an operation's body has a step that the vector unit lacks")
        op, args = value.op, [self._expression(each, names) for each in value.args]
        number = self._formula(IN_FLOATS.get(op, (op, *range(len(args)))), args)
        if OPS[op].gives == "float":
            return number
        self._follow_places(op, args, number)
        truths, bitwise = [each in self._truths for each in args], op in ("and", "or", "xor")
        require(not bitwise or max(symbols.bounds[each] for each in args) <= STORED_EXACT, f"'{op}' may lose bits")
        closed = op in ("and", "or", "xor", "min", "max", "mul", "wmul", "select") and all(truths[op == "select" :])
        if closed or (op == "and" and any(truths)) or op.removeprefix("f") in ("eq", "ne", "lt", "le"):
            self._truths.add(number)
            return self._bound(number, 1)
        return self._bound(number, STORED_EXACT if op == "ftoi" else self._magnitude(op.removeprefix("w"), args))

    def _follow_places(self, op: str, args: list[int], number: int) -> None:
        tests = self.symbols.tests
        if op == "and" and all(each in tests for each in args):
            tests[number] = tests[args[0]] | tests[args[1]]
        elif len(args) == 2 and all(each in self._linear for each in args):
            a, b = (self._linear[each] for each in args)
            if op in ("le", "lt"):
                tests[number] = frozenset([b.plus(a, -1).shifted(-(op == "lt"))])
            elif (op := op.removeprefix("w")) in ("add", "sub"):
                self._linear[number] = a.plus(b, 1 if op == "add" else -1)
            elif op == "mul" and not (a.terms and b.terms):
                self._linear[number] = a.times(b.const) if a.terms else b.times(a.const)

    def _magnitude(self, op: str, args: list[int]) -> float:
        a, b, *rest = (self.symbols.bounds[each] for each in args)
        if op in ("floordiv", "mod"):
            kind, divisor, _ = self.symbols.forms[args[1]]
            require(kind == "literal" and divisor.value > 0 and a <= STORED_EXACT, "a division may be inexact")
            return b if op == "mod" else a
        if op in ("and", "or", "xor"):
            return float(2 ** int(max(a, b)).bit_length() - 1)
        if op in ("mul", "mac"):
            return a * b + sum(rest)
        return a + b if op in ("add", "sub") else max(b, *rest) if rest else max(a, b)

    def _formula(self, formula: object, args: list[int]) -> int:
        if isinstance(formula, tuple):
            return self.symbols.apply(formula[0], *(self._formula(each, args) for each in formula[1:]))
        assert isinstance(formula, int | float)
        return args[formula] if isinstance(formula, int) else self.symbols.literal(FloatImmediate.of(formula))

    def _bound(self, number: int, bound: float) -> int:
        require(bound <= EXACT, "an integer may be too large for fp32 to hold exactly")
        self.symbols.bounds[number] = bound
        return number
