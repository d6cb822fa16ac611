"""Scopes, variables and inlined calls."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TypeVar

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.arrays import Arrays
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.exits import Exit
from meshloom.frontend.core.ndarrays import WholeArrays
from meshloom.frontend.core.terms import ONE, ZERO
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    ChangesKind,
    Complex,
    ElementIndexes,
    Key,
    NdArray,
    NeedsConstant,
    Number,
    Storage,
    Symbol,
    Value,
    describe,
    is_ndarray,
    kind_of,
    rebuilt,
    storages,
    unset,
)
from meshloom.ir.expressions import zero_of
from meshloom.ir.function import Assign, Const, Stmt, Var

MAX_CALL_DEPTH = 32
T = TypeVar("T")


@dataclass(eq=False)
class Binding:
    """A name's value. Assigned in the block that is its `home`, the name simply moves on to a new variable.

    `borrows` marks a name for an array that another name held first, and `is_set` is the flag of a variable that
    may be read before any assignment. An assignment to a name that `is_slot` copies into its array, and `generations`
    tells when that has happened to an array which this name shares. A slot that shrinks has its `extents`. While a
    loop or a branch assigns a tuple, a dict or a complex value, its `parts` are names of their own.
    """

    value: Value
    key: Key
    home: list[Stmt] | None
    borrows: bool = False
    is_set: Var | None = None
    is_slot: bool = False
    extents: ElementIndexes = ()
    parts: tuple["Binding", ...] = ()
    generations: dict[Storage, int] = field(default_factory=dict)


@dataclass(eq=False)
class Frame:
    """One inlined call."""

    function: Hashable
    span: Span
    block: list[Stmt]
    way_out: Exit
    outer_loops: int
    name: str
    wanted: bool
    copies: int = 0  # how much of `Code.copy` lies outside the call
    scopes: list[dict[str, Binding]] = field(default_factory=lambda: [{}])
    result: Value | None = None
    result_variables: list[Var] = field(default_factory=list)
    ended: bool = False  # an unconditional return has been read


class Names:
    """With `by_value`, as in LOGOS, a write through one name never shows through another."""

    def __init__(self, code: Code, arrays: Arrays, by_value: bool) -> None:
        self.code = code
        self.arrays = arrays
        self.by_value = by_value
        self.frames: list[Frame] = []
        self.walked: frozenset[Storage] = frozenset()  # the arrays that the loops around are running over

    @contextmanager
    def scope(self) -> Iterator[None]:
        scopes = self.frames[-1].scopes
        scopes.append({})
        try:
            yield
        finally:
            scopes.pop()

    def find(self, name: str, frame: Frame | None = None) -> Binding | None:
        return next((scope[name] for scope in reversed((frame or self.frames[-1]).scopes) if name in scope), None)

    def everything(self) -> Iterator[Binding]:
        return (binding for frame in self.frames for scope in frame.scopes for binding in scope.values())

    def read(self, name: str, binding: Binding, span: Span) -> Value:
        if binding.is_set:
            self.code.check(binding.is_set, unset(name), span)
        if any(storage.generation != generation for storage, generation in binding.generations.items()):
            self.code.lessons.note(self.code.lessons.copied, binding.key)
        if binding.parts:
            return rebuilt(binding.value, [self.read(name, part, span) for part in binding.parts])
        if binding.extents:
            return WholeArrays(self.code, self.arrays, span).front(binding.value, binding.extents)
        return binding.value

    def replace(self, name: str, binding: Binding) -> None:
        """In the scope that has the name, if this block gave it its value, and otherwise in the innermost."""
        scopes = self.frames[-1].scopes
        own = next((scope for scope in reversed(scopes) if name in scope), None)
        (own if own and own[name].home is self.code.block else scopes[-1])[name] = binding

    def bind(self, name: str, binding: Binding) -> None:
        self.frames[-1].scopes[-1][name] = binding

    def declare(self, name: str, value: Value, span: Span) -> None:
        self.bind(name, self.binding(name, value, span))

    def binding(self, name: str, value: Value, span: Span) -> Binding:
        key = self.code.key(span, name)
        borrows = isinstance(value, ArrayView) and not value.fresh
        if isinstance(value, ArrayView) and key in self.code.lessons.copied and self.by_value:
            self.arrays.hint = name
            value, borrows = self.arrays.copy(value, span, name), False
        elif key in self.code.lessons.copied:
            self.arrays.hint = name
            value = WholeArrays(self.code, self.arrays, span).snapshot(value)
        if isinstance(value, Number):
            return Binding(self._variable(name, key, value, span), key, self.code.block)
        value = self.code.pinned(value, span)
        if isinstance(value, ArrayView):
            self.arrays.check_prefix(value, span)
            value = replace(value, fresh=False)
        generations = {storage: storage.generation for storage in storages(value)}
        return Binding(value, key, self.code.block, borrows, generations=generations)

    def _variable(self, name: str, key: Key, first: Number, span: Span) -> Number:
        code = self.code
        if key not in code.lessons.varying:
            return code.temporary(first, span, name)
        code.note_type(key, first, span)
        type = code.settled_type(key, first.type, span)
        variable = Var(code.fresh(name), kind_of(type))
        code.emit(Assign(variable, code.held_as(type, first, span).expr, span))
        return Number(variable, type, 0, code.settled_dtypes(key))

    def assign(self, name: str, binding: Binding, value: Value, span: Span) -> None:
        code, old = self.code, binding.value
        if binding.home is code.block:
            vars(binding).update(vars(self.binding(name, value, span)))
        elif isinstance(old, Number) and isinstance(old.expr, Var) and isinstance(value, Number):
            code.lessons.note(code.lessons.varying, binding.key)
            code.emit(Assign(old.expr, code.give(binding.key, old, value, span), span))
            if binding.is_set:
                code.emit(Assign(binding.is_set, ONE, span))
        elif isinstance(old, ArrayView) and isinstance(value, ArrayView) and self.by_value:
            self.will_write(binding, resizes=value.grows or old.shape != value.shape)
            self.arrays.overwrite(old, value, span)
        elif old != value or isinstance(value, Number):
            advice = "use another name"
            if isinstance(value, ArrayView | NdArray):
                advice = "start it as an array of that shape"
            elif old == NOTHING and isinstance(value, Number):
                advice = "start it as a number, such as math.inf, and not as None"
            raise ChangesKind(f"'{name}' cannot become {describe(value)} inside a branch or a loop; {advice}", span)

    def will_write(self, writer: Binding, resizes: bool = False) -> None:
        """Before a write through a name, gives each name that shares its array a copy of its own."""
        lessons = self.code.lessons
        if not isinstance(view := writer.value, ArrayView):
            return
        if writer.borrows or (resizes and view.storage.role == "parameter" and not view.storage.writes_through):
            lessons.note(lessons.copied, writer.key)
            return
        for other in self.everything():
            if other.borrows and isinstance(other.value, ArrayView) and other.value.storage is view.storage:
                lessons.note(lessons.copied, other.key)

    def hoist(self, name: str) -> None:
        """Asks that the next reading declare `name` for the whole call, as Python does."""
        lessons = self.code.lessons
        lessons.note(lessons.hoisted.setdefault(self.code.path, set()), name)

    def _declare_hoisted(self, span: Span) -> None:
        code = self.code
        for name in sorted(map(str, code.lessons.hoisted.get(code.path, ()))):
            key = code.key(span, ("hoisted", name))
            type = code.settled_type(key, "int", span)
            variable, is_set = Var(code.fresh(name), kind_of(type)), Var(code.fresh(f"{name}_is_set"), "int")
            code.emit(_cleared(variable, span), Assign(is_set, ZERO, span))
            self.bind(name, Binding(Number(variable, type, 0, code.settled_dtypes(key)), key, None, is_set=is_set))

    # Loops and calls.

    def leave_loop(self, word: str, span: Span) -> None:
        """`word` is break or continue."""
        if len(self.code.loops) == self.frames[-1].outer_loops:
            raise BadInput(f"there is no loop here to {word}", span)
        self.code.emit(self.code.loops[-1][word == "continue"].take(span))

    def call(self, function: Hashable, name: str, span: Span, body: Callable[[], None], wanted: bool = True) -> Value:
        """Inlines `body`, which binds its own parameters. Ending without a value is an error if one is `wanted`."""
        code = self.code
        if any(frame.function == function for frame in self.frames):
            raise BadInput(f"'{name}' calls itself, and a design has no stack; write the recursion as a loop", span)
        if len(self.frames) >= MAX_CALL_DEPTH:
            raise BadInput(f"calls are nested deeper than the limit of {MAX_CALL_DEPTH}", span)
        outer_path, code.path = code.path, (*code.path, span)
        with code.writing([]) as block:
            frame = Frame(function, span, block, code.exit("returned"), len(code.loops), name, wanted, len(code.copy))
            self.frames.append(frame)
            self._declare_hoisted(span)
            body()
            self.give_back(NOTHING, span)
        self.frames.pop()
        code.path = outer_path
        code.emit(*(_cleared(variable, span) for variable in frame.result_variables))
        code.block += frame.way_out.close(tuple(block), span, code.fresh)
        return NOTHING if frame.result is None else self._handed_over(frame.result)

    @contextmanager
    def outside_calls(self, span: Span) -> Iterator[None]:
        """What is lowered inside sees no variable, and runs once before everything else."""
        code = self.code
        outer = self.frames, code.loops, code.path, code.iteration, code.copy
        with code.writing([]) as block:
            self.frames = [Frame(None, span, block, code.exit("returned"), 0, "", wanted=False)]
            code.loops, code.path, code.iteration, code.copy = [], (span,), None, ()
            yield
        code.prologue += block
        self.frames, code.loops, code.path, code.iteration, code.copy = outer

    def until_return(self, statements: Iterable[T]) -> Iterator[T]:
        """The statements of a block, up to one that is sure to end the call."""
        return takewhile(lambda _: not self.frames[-1].ended, statements)

    def _handed_over(self, value: Value) -> Value:
        """A returned array that no remaining name holds is the caller's own."""
        if not isinstance(value, ArrayView) or value.prefix or value.storage.role != "local":
            return value
        held = (binding.value for binding in self.everything())
        return replace(value, fresh=not any(isinstance(v, ArrayView) and v.storage is value.storage for v in held))

    def give_back(self, value: Value, span: Span) -> None:
        code, frame = self.code, self.frames[-1]
        if frame.ended:
            return
        frame.ended = code.block is frame.block
        if value == NOTHING:
            if frame.wanted and (frame.result is not None or code.path in code.lessons.valued):
                code.check(ZERO, f"'{frame.name}' ends without returning a value", span)
        elif frame.ended and not frame.way_out.used:
            frame.result = code.pinned(value, span)
        else:
            if frame.result is None and frame.way_out.used:
                code.lessons.note(code.lessons.valued, code.path)
            frame.result = self._returned(frame.result, value, (), span)
        code.emit(frame.way_out.take(span))

    def _returned(self, place: Value | None, value: Value, position: tuple[int, ...], span: Span) -> Value:
        """Puts `value` where the call's other returns put theirs."""
        code, frame = self.code, self.frames[-1]
        key = code.path, "result", position, code.copy[: frame.copies]
        if isinstance(value, Number) and (place is None or isinstance(place, Number)):
            if place is None:
                type = code.settled_type(key, value.type, span)
                place = Number(
                    Var(code.fresh("result"), kind_of(type)), type, 0, code.settled_dtypes(key, value.dtypes)
                )
                assert isinstance(place.expr, Var)
                frame.result_variables.append(place.expr)
            assert isinstance(place.expr, Var)
            code.emit(Assign(place.expr, code.give(key, place, value, span), span))
            return place
        if isinstance(value, tuple) and (place is None or (isinstance(place, tuple) and len(place) == len(value))):
            places = place or (None,) * len(value)
            return tuple(self._returned(places[at], item, (*position, at), span) for at, item in enumerate(value))
        if isinstance(value, Complex) and (place is None or isinstance(place, Complex)):
            real = self._returned(place.real if place else None, value.real, (*position, 0), span)
            return Complex(real, self._returned(place.imag if place else None, value.imag, (*position, 1), span))
        if is_ndarray(value) and (place is None or is_ndarray(place)):
            return self._returned_array(place, value, key, span)
        if isinstance(value, ArrayView) and place is None:
            self.arrays.hint = "result"
            return (
                self.arrays.copy(value, span, str(position)) if key in code.lessons.copied else code.pinned(value, span)
            )
        if isinstance(value, ArrayView) and isinstance(place, ArrayView) and (self.by_value or len(self.frames) == 1):
            if place != value:
                code.lessons.note(code.lessons.copied, key)
                self.arrays.overwrite(place, value, span)
            return place
        if place is None or (place == value and isinstance(value, ArrayView | Symbol)):
            return value
        raise NeedsConstant(f"this returns {describe(value)}, unlike an earlier return; make them agree", span)

    def _returned_array(self, place: Value | None, value: Value, key: Key, span: Span) -> Value:
        """Returns of different arrays each copy theirs into one."""
        whole, lessons = WholeArrays(self.code, self.arrays, span), self.code.lessons
        if not isinstance(value, ArrayView) or value.prefix or place not in (None, value):
            lessons.note(lessons.copied, key)
        if key not in lessons.copied:
            return value
        array = whole.of(value)
        if place is None:
            self.arrays.hint = "result"
            place = whole.value(whole.allocate(tuple(map(Const, whole.extents.constants(array.shape))), array.dtype))
        target = whole.of(place)
        if target.shape != array.shape or target.dtype[0] != array.dtype[0]:
            raise NeedsConstant("this returns an array of another shape or type than an earlier return", span)
        if not lessons.news:
            whole.renew(target, array)
        return place


def _cleared(variable: Var, span: Span) -> Assign:
    return Assign(variable, zero_of(variable.kind), span)
