"""From the code of a finished reading to the function that mappers get."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom.analysis import ranges
from meshloom.errors import BadInput
from meshloom.frontend.core import capacity, induction_variables
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.dead_code import prune
from meshloom.frontend.core.scalar_replacement import keep_in_registers
from meshloom.frontend.core.simplify import simplify, spell_wraps
from meshloom.frontend.core.terms import WRAP
from meshloom.frontend.core.values import Storage, kind_of
from meshloom.interp.evaluate import evaluate
from meshloom.ir import walk
from meshloom.ir.affine import linear
from meshloom.ir.array_shapes import distinct
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, For, Function, Returned, Source, Var, While
from meshloom.ir.limits import MAX_ELEMENTS
from meshloom.ir.precision import Precision
from meshloom.ir.walk import Body

MAX_LOOP_DEPTH = 16
MAX_BLOCK_DEPTH = 80
_MAX_TRIALS = 8


class SettledReading:
    """A reading that taught nothing new."""

    def __init__(
        self,
        name: str,
        source: Source,
        code: Code,
        storages: list[Storage],
        results: list[Returned],
        args: Mapping[str, Any],
    ) -> None:
        self.name, self.source, self.code, self.storages, self.results = name, source, code, storages, results
        self.args = args
        self.body = (*code.prologue, *code.block)
        self.integers = {s.name: int(s.value) for s in code.scalars.values() if s.kind == "int"}
        self.sizes = code.sizes | code.lessons.sizes
        _check_depth(self.body, 0, 0)

    def _facts(self, assumed: Collection[str]) -> ranges.Facts:
        """`assumed` names integer parameters that keep their values, and arrays that hold nothing negative."""
        values = {name: value for name, value in self.integers.items() if name in assumed}
        facts = ranges.fixed(values, (name for name in assumed if name not in self.code.scalars))
        if self.code.rounds_sizes:  # as Python does it, since int(0.3 / 0.1) comes out otherwise in fp32
            for name in sorted(self.sizes):
                facts.assign(name, Const(self.code.scalars[name].value))
        return facts

    def _counted(self, assumed: Collection[str]) -> Body:
        body = simplify(self.body, self._facts(assumed))
        if any(isinstance(loop, While) for loop in walk.loops(body)):
            taken = set(self.code.taken)  # a trial leaves no names behind
            body = simplify(
                induction_variables.count_whiles(body, lambda hint: _unused(hint, taken)), self._facts(assumed)
            )
        return body

    def _tidied(self, assumed: Collection[str]) -> Body:
        wanted = [name for result in self.results for name in result.names]
        body = prune(self._counted(assumed), wanted)
        return prune(simplify(induction_variables.close_cursors(body), self._facts(assumed)), wanted)

    def learn_capacities(self) -> None:
        """Sizes each growing sequence: by counting where the loops allow it, and otherwise by a run."""
        lessons = self.code.lessons
        growing = {storage.length.name: storage for storage in self.storages if storage.length}
        if not growing:
            return

        def bounds(assumed: Collection[str]) -> dict[str, float]:
            return capacity.bounds(self._counted(assumed), growing, self._facts(assumed))

        found = bounds(self.integers)
        room = MAX_ELEMENTS // (2 * len(growing))
        unknown = [name for name, most in found.items() if most * math.prod(growing[name].shape[1:]) > room]
        self._learn({name: most for name, most in found.items() if name not in unknown}, growing)
        if not unknown:
            lessons.sizes |= _fewest(self.integers.keys() - self.sizes, lambda some: bounds(some | self.sizes) == found)
        elif not lessons.news and any(growing[name].key not in lessons.capacities for name in unknown):
            lessons.sizes |= self.code.scalars.keys()
            self._learn(self._peaks({name: growing[name] for name in unknown}, room), growing)
        self.sizes |= lessons.sizes

    def _learn(self, found: Mapping[str, float], growing: Mapping[str, Storage]) -> None:
        for name, most in found.items():
            self.code.lessons.capacities[growing[name].key] = max(int(most), 1)
            self.code.lessons.news |= growing[name].shape[0] != max(int(most), 1)

    def _peaks(self, growing: Mapping[str, Storage], room: int) -> dict[str, float]:
        for name, value in self.args.items():
            if isinstance(value, np.ndarray) and value.size > 1 and not any(value.strides):
                first = next(iter(growing.values()))
                raise BadInput(f"the length of '{first.name}' depends on data; give values for '{name}'", first.span)
        peaks = {name: self.code.fresh("peak") for name in growing}
        arrays = []
        for storage in self.storages:
            rows = storage.shape[1:]
            shape = (room // max(math.prod(rows), 1), *rows) if storage in growing.values() else storage.shape
            arrays.append(_array(storage, shape))
        body = capacity.with_peaks(spell_wraps(self._counted(())), peaks)
        results = tuple(map(Returned, peaks.values()))
        trial = Function(self.name, tuple(self.code.scalars.values()), tuple(arrays), body, results, self.source)
        spare = sum(
            math.prod(array.shape) for array, storage in zip(arrays, self.storages, strict=True) if storage.length
        )
        reached = evaluate(trial, self.args, spare=spare).scalars
        return {name: reached[peak] for name, peak in peaks.items()}

    def function(self) -> Function:
        """Assumes as little about the arguments as gives the most regular loops and indexes."""
        assumed, body = set(self.sizes), self._tidied(self.sizes)
        if irregular := self._irregularity(body):
            options = (self.integers.keys() | self._nonnegative_arrays()) & _shaping(body) - assumed
            least = self._irregularity(self._tidied(assumed | options)) if options else irregular
            if least < irregular:
                assumed |= _fewest(options, lambda some: self._irregularity(self._tidied(self.sizes | some)) <= least)
                body = self._tidied(assumed)
        body, results = self._plain_results(spell_wraps(body))
        used = walk.writes(body) | {result.name for result in results}
        used |= walk.reads(*walk.expressions(body))
        kept = [storage for storage in self.storages if storage.role == "parameter" or storage.name in used]
        arrays = tuple(_array(storage, storage.shape, storage.name in assumed) for storage in kept)
        sizes = tuple(name for name in self.code.scalars if name in assumed)
        return keep_in_registers(
            Function(self.name, tuple(self.code.scalars.values()), arrays, body, results, self.source, sizes)
        )

    def _nonnegative_arrays(self) -> set[str]:
        given = [s for s in self.storages if s.role == "parameter" and s.element == "int" and not s.written]
        return {storage.name for storage in given if distinct(self.args[storage.name]).min(initial=0) >= 0}

    def _irregularity(self, body: Body) -> int:
        """Counts the open loops, the indexes of unknown sign and those that are not linear in the loops' variables."""
        loops, indexes = walk.loops(body), induction_variables.indexes(body)
        plain = {*self.integers, *(loop.var for loop in loops if isinstance(loop, For))}
        parts = walk.parts(*walk.expressions(body))
        wraps = sum(isinstance(part, Apply) and part.op == WRAP for part in parts)
        crooked = sum((form := linear(at)) is None or not plain.issuperset(form.unknowns) for at in indexes)
        return wraps + crooked + sum(isinstance(loop, While) for loop in loops)

    def _plain_results(self, body: Body) -> tuple[Body, tuple[Returned, ...]]:
        """A result that merely copies a variable becomes that variable, and a full array needs no length."""
        results = list(self.results)
        shapes = {storage.name: storage.shape for storage in self.storages}
        for at, result in reversed(list(enumerate(results))):
            last = body[-1] if body else None
            if not isinstance(last, Assign) or last.target.name != (result.length or result.name):
                break
            if result.length and last.value == Const(shapes[result.name][0]):
                results[at] = replace(result, length=None)
            elif result.length or not isinstance(last.value, Var) or last.value.name in self.code.scalars:
                break
            else:
                results[at] = replace(result, name=last.value.name)
            body = body[:-1]
        return body, tuple(results)


def _shaping(body: Body) -> set[str]:
    """The names that can reach an index, or that are the step of a While's counter. No other may become a size."""
    names = walk.reads(*induction_variables.indexes(body))
    effects = []
    for statement in walk.statements(body):
        if isinstance(statement, Assign | For):
            name = statement.var if isinstance(statement, For) else statement.target.name
            effects.append(walk.Effect({name}, walk.reads(*walk.operands(statement))))
        elif isinstance(statement, While):
            names |= induction_variables.open_steps(statement)
    return walk.feeding(names, effects)


def _unused(hint: str, taken: set[str]) -> str:
    name = f"{hint}_{len(taken)}"
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _fewest(options: set[str], enough: Callable[[set[str]], bool]) -> set[str]:
    """Drops each option that is not needed, within a budget of trials."""
    kept = set(options)
    for option in sorted(options)[:_MAX_TRIALS]:
        if enough(kept - {option}):
            kept.remove(option)
    return kept


def _array(storage: Storage, shape: tuple[int, ...], nonnegative: bool = False) -> ArrayVar:
    if kind_of(storage.element) == "float":
        precision = Precision.Fp32
    else:
        precision = storage.precision or (Precision.Int8 if storage.element == "bool" else Precision.Int64)
    if storage.role != "parameter":
        return ArrayVar(storage.name, precision, shape, "local", place=storage.place)
    return ArrayVar(
        storage.name,
        precision,
        shape,
        "parameter",
        storage.writes_through and storage.written,
        nonnegative,
        place=storage.place,
    )


def _check_depth(body: Body, blocks: int, loops: int) -> None:
    for statement in body:
        span = statement.span
        inner_loops = loops + isinstance(statement, For | While)
        if inner_loops > MAX_LOOP_DEPTH:
            raise BadInput(f"loops are nested deeper than the limit of {MAX_LOOP_DEPTH}", span)
        if blocks > MAX_BLOCK_DEPTH:
            raise BadInput(f"branches and early exits are nested deeper than the limit of {MAX_BLOCK_DEPTH}", span)
        for block in walk.blocks(statement):
            _check_depth(block, blocks + 1, inner_loops)
