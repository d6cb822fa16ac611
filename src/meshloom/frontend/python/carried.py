"""Names that a loop or a branch makes stand for another array, as in `u = step(u)`.

Such a name gets a slot, an array of its own that each assignment copies into. `core.sharing` checks that the program
cannot tell.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.build import Builder
from meshloom.frontend.core.names import Binding
from meshloom.frontend.core.ndarrays import shown
from meshloom.frontend.core.sharing import first_stale
from meshloom.frontend.core.terms import ONE, ZERO
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    ChangesKind,
    Complex,
    Dictionary,
    Key,
    NeedsConstant,
    Number,
    Renewal,
    Shrinks,
    Storage,
    Value,
    describe,
    is_ndarray,
    literal,
    pieces,
    rebuilt,
    storages,
)
from meshloom.frontend.python.complex_numbers import promoted
from meshloom.frontend.python.numpy_calls.site import CallSite
from meshloom.ir.function import Assign, Const, Var


class _Debt(NamedTuple):
    """While `flag` is set, a slot stands for a parameter, which must be given what was written to the slot."""

    parameter: Storage
    flag: Var
    span: Span


@dataclass
class _Join:
    """The names that are live where the paths of a loop or a branch meet. `waiting` ones hold no array yet."""

    live: Collection[str]
    waiting: dict[str, Key]
    scope: dict[str, Binding]


class CarriedSlots:
    """The slots of one reading."""

    def __init__(self, builder: Builder) -> None:
        self.builder, self.code, self.names = builder, builder.code, builder.names
        self._joins: list[_Join] = []
        self._may_shrink: set[Key] = set()
        self._debts: dict[Storage, _Debt] = {}
        self._copies: dict[tuple[str, str], Key] = {}  # by parameter and slot

    @contextmanager
    def joining(
        self, rebound: Collection[str], updated: Collection[str], live: Collection[str], may_shrink: bool, span: Span
    ) -> Iterator[None]:
        """Around a loop or a branch that assigns the names `rebound`, and uses `+=` or the like on `updated`."""
        at, made = CallSite(self.builder, span), []
        carried = {*rebound, *updated}.intersection(live)
        opened = [name for name in sorted(carried) if self._split(at, name, rebound)]
        parts = {part for name in carried for part in self._part_names(name)}
        rebound, live = {*rebound, *parts}, {*live, *parts}
        join = _Join(live, {}, self.names.frames[-1].scopes[-1])
        for name in sorted(carried | parts):
            binding, key = self.names.find(name), self.code.key(span, ("slot", name))
            if binding and binding.is_slot:
                _storage(binding).generation += name in rebound
            elif binding and is_ndarray(binding.value):
                made += [self._opened(at, name, key, binding)] if name in rebound else []
            elif key in self.code.lessons.slots:
                made.append(self._opened(at, name, key, binding))
            else:
                join.waiting[name] = key
        for name in opened:
            self._binding(name).parts = tuple(map(self._binding, self._part_names(name)))
        self._may_shrink |= {binding.key for binding in made if may_shrink}
        self._joins.append(join)
        yield
        self._joins.pop()
        for binding in made:
            binding.is_slot = False
            binding.generations = {_storage(binding): _storage(binding).generation}
        for name in opened:
            whole, named = self.names.read(name, self._binding(name), span), self._part_names(name)
            self.names.replace(name, self.names.binding(name, whole, span))
            for part in named:
                self.names.replace(part, Binding(NOTHING, None, self.code.block))

    def _binding(self, name: str) -> Binding:
        binding = self.names.find(name)
        assert binding
        return binding

    def _part_names(self, name: str) -> list[str]:
        binding = self.names.find(name)
        return [f"{name}_{k}." for k in range(len(binding.parts))] if binding else []

    def _split(self, at: CallSite, name: str, rebound: Collection[str]) -> bool:
        """Gives a name to each piece of a tuple, a dict or a complex value that may be replaced."""
        if not (binding := self.names.find(name)) or binding.parts:
            return False
        value = binding.value
        is_number = isinstance(value, Complex) and isinstance(value.real, Number)
        if self.code.key(at.span, ("slot", name)) in self.code.lessons.complex:
            value = promoted(at, self.names.read(name, binding, at.span))
        elif pieces(value) and (name in rebound or is_number or isinstance(value, Dictionary)):
            value = self.names.read(name, binding, at.span)
        else:
            return False
        parts = pieces(value) or ()
        if not all(isinstance(part, Number) or is_ndarray(part) for part in parts):
            return False
        outline = Binding(rebuilt(value, [NOTHING] * len(parts)), None, self.code.block, parts=(binding,) * len(parts))
        self.names.replace(name, outline)
        for part_name, part in zip(self._part_names(name), parts, strict=True):
            self.names.replace(part_name, self.names.binding(part_name[:-1], part, at.span))
        return True

    def _assign_parts(self, name: str, outline: Value, value: Value, at: CallSite) -> None:
        value = promoted(at, value) if isinstance(outline, Complex) else value
        names, parts = self._part_names(name), [self.code.pinned(part, at.span) for part in pieces(value) or ()]
        keys = [[*each.entries] if isinstance(each, Dictionary) else type(each) for each in (outline, value)]
        if keys[0] != keys[1] or len(parts) != len(names):
            raise ChangesKind(f"'{name}' must keep its length and its keys in a long loop or a branch", at.span)
        self._binding(name).value = rebuilt(value, [NOTHING] * len(parts))
        for k, part in enumerate(parts):
            if any(storages(part) & self.overwritten_by(earlier) for earlier in names[:k]):
                parts[k] = at.snapshot(part)
        for part_name, part in zip(names, parts, strict=True):
            self.assign(part_name, part, at.span)

    def _opened(self, at: CallSite, name: str, key: Key, old: Binding | None) -> Binding:
        code, lessons = self.code, self.code.lessons
        value = None if not old else old.value if old.is_set else self.names.read(name, old, at.span)
        if value is not None and is_ndarray(value):
            first = at.of(value)
            learned = lessons.slots[key][1] if key in lessons.slots else first.dtype
            lessons.slots[key] = at.extents.constants(first.shape), np.result_type(learned, first.dtype).name
        shape, dtype = lessons.slots[key]
        binding = Binding(value or (), key, code.block, is_set=old.is_set if old else None, is_slot=True)
        if not self._is_only_name(old, dtype):
            at.arrays.hint = name.removesuffix(".")
            slot = at.allocate(tuple(map(Const, shape)), dtype)
            binding.value = at.value(slot)
            _storage(binding).place = max((each.place for each in storages(value or ())), default="")
            if value is not None and (is_ndarray(value) or (isinstance(value, Number) and code.constant(value) == 0)):
                at.renew(slot, at.of(value))
                self._borrow(key, _storage(binding), value, at.span)
            elif value is None:
                binding.is_set = code.variable(Number(ZERO, "int"), at.span, f"{name}_is_set")
            else:
                raise _changes(name, value, "an array", at.span)
        if any((key, axis) in lessons.shrinking for axis in range(len(shape))):
            binding.extents = tuple(
                code.variable(literal(size), at.span, "extent") if (key, axis) in lessons.shrinking else Const(size)
                for axis, size in enumerate(shape)
            )
        self.names.replace(name, binding)
        return binding

    def _is_only_name(self, binding: Binding | None, dtype: str) -> bool:
        """Whether the array can itself be the slot."""
        if not binding or not isinstance(view := binding.value, ArrayView) or view.prefix or binding.extents:
            return False
        if view.storage.role != "local" or view.storage.dtype != dtype or view.storage in self.names.walked:
            return False
        return all(
            view.storage not in storages(other.value) for other in self.names.everything() if other is not binding
        )

    def _borrow(self, key: Key, slot: Storage, value: Value, span: Span) -> None:
        if isinstance(value, ArrayView) and not value.prefix and value.storage.role == "parameter":
            self._copies[value.storage.name, slot.name] = key
            if key in self.code.lessons.borrowing and slot.dtype == value.storage.dtype:
                flag = Var(self.code.fresh("is_borrowed"), "int")
                self.code.prologue.append(Assign(flag, ZERO, span))
                self.code.emit(Assign(flag, ONE, span))
                self.code.mark(Renewal("borrowed", slot.name, value.storage.name), span)
                self._debts[slot] = _Debt(value.storage, flag, span)

    def _repay(self, slot: Storage) -> None:
        if debt := self._debts.get(slot):
            at = CallSite(self.builder, debt.span)

            def copy_back() -> None:
                self.code.mark(Renewal("filling", debt.parameter.name), debt.span)
                at.assign(at.of(ArrayView(debt.parameter)), at.of(ArrayView(slot)))
                self.code.emit(Assign(debt.flag, ZERO, debt.span))

            self.code.branch(Number(debt.flag, "bool"), copy_back, lambda: None, debt.span)
            self.code.mark(Renewal("refreshed", debt.parameter.name, slot.name), debt.span)

    def assign(self, name: str, value: Value, span: Span) -> None:
        """Gives any value to a name of the innermost call."""
        binding = self.names.find(name)
        joins = [join for join in self._joins if any(join.scope is scope for scope in self.names.frames[-1].scopes)]
        waiting = next((join for join in joins if name in join.waiting), None)
        if binding and binding.parts:
            self._assign_parts(name, binding.value, value, CallSite(self.builder, span))
        elif binding and isinstance(value, Complex) and (binding.is_slot or (waiting and not binding.is_set)):
            self.code.lessons.note(self.code.lessons.complex, waiting.waiting[name] if waiting else binding.key)
            raise _changes(name, binding.value, describe(value), span)
        elif binding and binding.is_slot:
            self._refill(name, binding, value, CallSite(self.builder, span))
        elif waiting and is_ndarray(value):
            at = CallSite(self.builder, span)
            array = at.of(value)
            self.code.lessons.slots[waiting.waiting[name]] = at.extents.constants(array.shape), array.dtype
            self.code.lessons.news = True
            waiting.scope[name] = self.names.binding(name, value, span)
        elif not binding or (binding.home is not self.code.block and self._is_new(name, binding, value, joins)):
            self.names.declare(name, value, span)
        else:
            self.names.assign(name, binding, value, span)

    def _is_new(self, name: str, binding: Binding, value: Value, joins: list[_Join]) -> bool:
        """Whether the name is only being used again for something else."""
        are_numbers = isinstance(value, Number) and isinstance(binding.value, Number)
        return bool(joins) and name not in joins[-1].live and not are_numbers

    def _refill(self, name: str, binding: Binding, value: Value, at: CallSite) -> None:
        if not is_ndarray(value):
            raise _changes(name, binding.value, describe(value), at.span)
        slot, new, lessons = at.of(binding.value), at.of(value), self.code.lessons
        message = f"'{name}' changes its shape here, from {shown(slot.shape)} to {shown(new.shape)}"
        if len(new.shape) != len(slot.shape):
            raise ChangesKind(f"{message}; in a long loop or a branch it must keep its axes", at.span)
        for axis, (room, extent) in enumerate(zip(slot.shape, new.shape, strict=True)):
            if extent == room:
                continue
            if isinstance(extent, Const) and extent.value > at.extents.most(room):
                raise ChangesKind(f"{message}; in a long loop or a branch it cannot grow", at.span)
            if binding.key not in self._may_shrink:
                raise Shrinks(f"{message}; keep one shape, and use a slice of it", at.span)
            lessons.note(lessons.shrinking, (binding.key, axis))
            at.extents.require("le", extent, room, f"'{name}' cannot grow past its first size")
        if (dtype := np.result_type(slot.dtype, new.dtype).name) != slot.dtype:
            lessons.slots[binding.key], lessons.news = (at.extents.constants(slot.shape), dtype), True
        elif np.dtype(new.dtype).kind != np.dtype(dtype).kind:
            raise ChangesKind(f"'{name}' changes from {dtype} to {new.dtype} here; give each type a name", at.span)
        if value != binding.value:
            self._repay(_storage(binding))
            at.renew(slot if new.shape == slot.shape else at.view(slot, new.shape, tuple), new)
            for variable, extent in zip(binding.extents, new.shape, strict=False):
                if isinstance(variable, Var):
                    self.code.emit(Assign(variable, extent, at.span))
            _storage(binding).generation += 1
        if binding.is_set:
            self.code.emit(Assign(binding.is_set, ONE, at.span))

    def overwritten_by(self, name: str) -> frozenset[Storage]:
        """The arrays that an assignment to the name copies into."""
        bindings = (binding, *binding.parts) if (binding := self.names.find(name)) else ()
        return frozenset(_storage(each) for each in bindings if each.is_slot)

    def finish(self, returned: Value) -> None:
        """Ends the reading, with an error if the copies could be noticed."""
        for slot in self._debts:
            self._repay(slot)
        code, lessons = self.code, self.code.lessons
        outputs = {
            each.name for each in self.builder.arrays.all if each.role == "parameter" or each in storages(returned)
        }
        if lessons.news or not (stale := first_stale(code.block, code.marks, outputs)):
            return
        if key := self._copies.get((stale.array, stale.twin)):
            lessons.note(lessons.borrowing, key)
        message = f"this writes to '{stale.twin}', which may be the same array as '{stale.array}' by now"
        raise BadInput(f"{message}; add .copy() where one is assigned to the other", stale.span)


def _storage(binding: Binding) -> Storage:
    assert isinstance(binding.value, ArrayView)
    return binding.value.storage


def _changes(name: str, old: Value, new: str, span: Span) -> NeedsConstant:
    return ChangesKind(
        f"'{name}' is {describe(old)} before a loop or a branch, and {new} in it; start it as that", span
    )
