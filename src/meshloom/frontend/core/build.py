"""Reads a program again and again until every variable's type and every array's shape has settled."""

import itertools
from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.arrays import Arrays, element_type, precision_for
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.lessons import Lessons
from meshloom.frontend.core.names import Names
from meshloom.frontend.core.ndarrays import WholeArrays
from meshloom.frontend.core.tidy import SettledReading
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Dictionary,
    NdArray,
    Number,
    Storage,
    Value,
    describe,
    kind_of,
    literal,
    pieces,
)
from meshloom.frontend.core.writer import TooLarge
from meshloom.ir import walk
from meshloom.ir.arguments import ArgumentValue, bind
from meshloom.ir.array_shapes import distinct
from meshloom.ir.complex_parts import IMAGINARY, REAL
from meshloom.ir.function import Function, Returned, Scalar, Source, Var, While

NOT_ONE_LOOP = "a loop with a hint must run all its iterations as one loop, and this one stops early or is unrolled"
_MAX_READINGS = 40


class Builder:
    """One reading, with the rules of the source's language."""

    def __init__(self, source: Source, lessons: Lessons, args: Mapping[str, ArgumentValue]) -> None:
        is_python = source.language == "python"
        self.code = Code(lessons, truths_are_numbers=is_python)
        self.arrays = Arrays(self.code, first=0 if is_python else 1)
        self.names = Names(self.code, self.arrays, by_value=not is_python)
        self.args = args
        self.code.taken |= args.keys()
        self.code.has_large_integers = not all(_below(2**24, value) for value in args.values())
        if all(_below(2**31 - 1, value) for value in args.values()):
            self.code.infinity = 2**31 - 1  # which a CGRA's word holds too

    def parameter(self, name: str, span: Span, writes_through: bool, converts: bool) -> Number | ArrayView:
        """The run-time input that `args` has a value for. An array that `converts` takes stores as NumPy's do."""
        value = self.args[name]
        if not isinstance(value, np.ndarray):
            number = literal(value)
            self.code.scalars[name] = Scalar(name, kind_of(number.type), value if number.is_float else int(value))
            return Number(Var(name, kind_of(number.type)), number.type)
        key, element = self.code.key(span, name), element_type(value.dtype)
        storage = Storage(name, key, span, element, value.shape, "parameter", writes_through=writes_through)
        storage.precision, storage.has_rows = precision_for(value.dtype), True
        if converts:
            storage.dtype = value.dtype.name
        else:
            self.code.note_type(key, Number(Var(name, kind_of(element)), element), span)
            storage.element = self.code.settled_type(key, element, span)
        self.arrays.all.append(storage)
        return ArrayView(storage, fresh=True)

    def in_memory(self, value: Value, span: Span) -> Value:
        """A returned value, with each view or formula stored as an array of its own."""
        if isinstance(value, tuple | Dictionary):
            return tuple(self.in_memory(item, span) for item in pieces(value) or ())
        if isinstance(value, Complex):
            return Complex(self.in_memory(value.real, span), self.in_memory(value.imag, span))
        self.arrays.hint = "result"
        return WholeArrays(self.code, self.arrays, span).as_view(value) if isinstance(value, NdArray) else value

    def results(self, value: Value, span: Span) -> list[Returned]:
        if value == NOTHING:
            return []
        return [replace(self._result(item, at, span), part=part) for at, (item, part) in enumerate(_flattened(value))]

    def _result(self, value: Value, position: int, span: Span) -> Returned:
        if isinstance(value, Number):
            variable = self.code.temporary(value, span, "result").expr
            assert isinstance(variable, Var)
            return Returned(
                variable.name, truth=value.type == "bool", infinity=self.code.infinity * (value.type == "unbounded")
            )
        if not isinstance(value, ArrayView):
            raise BadInput(f"a function returns numbers and arrays, not {describe(value)}", span)
        storage = value.storage
        if value.prefix or (storage.role == "parameter" and not (storage.writes_through and storage.written)):
            self.arrays.hint = "result"
            storage = self.arrays.copy(value, span, f"result {position}").storage
        return Returned(storage.name, storage.length.name if storage.length else None, storage.element == "bool")


def _flattened(value: Value) -> list[tuple[Value, str]]:
    """Each with the part of a complex value that it is, if any."""
    if isinstance(value, Complex):
        return [(value.real, REAL), (value.imag, IMAGINARY)]
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, tuple) else [(value, "")]


def _below(limit: int, value: ArgumentValue) -> bool:
    if isinstance(value, np.ndarray):
        value = distinct(value)
        return value.dtype.kind not in "iu" or all(
            _below(limit, end) for end in (value.min(initial=0), value.max(initial=0))
        )
    return isinstance(value, float) or abs(int(value)) < limit


def build(
    name: str, source: Source, args: Mapping[str, ArgumentValue], span: Span, read: Callable[[Builder], Value]
) -> Function:
    """`read` lowers a call of the function at `span` and gives what it returns."""
    try:
        function = _settle(name, source, args, span, read)
    except RecursionError:
        raise BadInput(
            f"'{name}' is nested too deeply; split its longest expression or its deepest block", span
        ) from None
    bind(function, args)
    return function


def _settle(
    name: str, source: Source, args: Mapping[str, ArgumentValue], span: Span, read: Callable[[Builder], Value]
) -> Function:
    lessons = Lessons()
    for reading in itertools.count():
        if reading >= _MAX_READINGS * (1 + len(lessons.remedies)):
            break
        lessons.news = False
        builder = Builder(source, lessons, args)
        try:
            results = builder.results(read(builder), span)
        except BadInput as error:
            # The fault may lie in what this reading did not know yet.
            if lessons.news and not isinstance(error, TooLarge):
                continue
            raise
        if not lessons.news:
            settled = SettledReading(name, source, builder.code, builder.arrays.all, results, args)
            settled.learn_capacities()
            if not lessons.news:
                function = _finished(settled)
                if not builder.code.differs_from_numpy:
                    return function
                # One more reading spells out NumPy's roundings and errors, for the reference.
                builder = Builder(source, lessons, args)
                builder.code.as_numpy = True
                results = builder.results(read(builder), span)
                assert not lessons.news
                twin = SettledReading(name, replace(source, text=""), builder.code, builder.arrays.all, results, args)
                return replace(function, as_numpy=_finished(twin))
    raise BadInput(f"the types and sizes in '{name}' do not settle; start each float variable as a float", span)


def _finished(reading: SettledReading) -> Function:
    function = reading.function()
    for loop in walk.loops(function.body):
        if isinstance(loop, While) and loop.span in reading.code.hints:
            raise BadInput(NOT_ONE_LOOP, loop.span)
    return replace(function, hints=tuple(reading.code.hints.values()))
