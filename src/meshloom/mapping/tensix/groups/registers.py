"""Decides which of a group's values are kept in L1, and which are made in DST where they are used."""

from collections import defaultdict
from math import inf, isfinite
from typing import NamedTuple

from meshloom.design.tensix_groups import IMMEDIATES, UNPACKED_EXACT, FloatImmediate
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups.dimensions import Dimensions
from meshloom.mapping.tensix.groups.masks import hiding
from meshloom.mapping.tensix.groups.terms import TileTerm, TileTerms, refusal

MAX_REPEATED = 24
"""A value inside one operation is made again for each use, and so keeps all of fp32, if it takes no more steps."""

_COMMUTING = {name for name, op in OPS.items() if op.commutes and op.takes == "ff"}


class OnlineSoftmax(NamedTuple):
    """The `sums` along one dimension whose terms all have the factor exp(x - `peak`), where `peak` is x's `largest`,
    or the larger of that and a literal."""

    peak: TileTerm
    largest: TileTerm
    sums: tuple[TileTerm, ...]


def operands(term: TileTerm) -> tuple[tuple[TileTerm, ...], int | None]:
    """Its operands in the order that the vector unit takes them, and the place of the one that is an immediate.
    A reciprocal is inexact, so it stands for a division only of a product's sum, which is rounded more coarsely."""
    args = term.args
    if term.op == "fdiv":
        summed = args[0].over and args[0].args[0].op == "fmul" and args[0].bound is None
        return args, 1 if summed and args[1].op == "literal" and args[1].literal.has_reciprocal else None
    if term.op in _COMMUTING and args[0].op == "literal":
        args = args[::-1]
    return args, next((n for n in IMMEDIATES.get(term.op, ())[::-1] if args[n].op == "literal"), None)


class RegisterAllocator:
    """A term that is `kept` is stored in L1, and every use reads it from there. `need` counts the registers that
    making any other takes."""

    def __init__(self, terms: TileTerms, dimensions: Dimensions) -> None:
        self.terms, self.dimensions = terms, dimensions
        self.limit = terms.target.dst_tiles(Precision.Fp32)
        self.users: dict[TileTerm, list[TileTerm | None]] = defaultdict(list)
        for term in terms.every:
            for arg in term.args:
                self.users[arg].append(term)
        for _, value in terms.outputs:
            self.users[value].append(None)
        self.multiplied = {factor for fold in terms.folds for factor in dimensions.factors(fold)}
        self.kept: set[TileTerm] = set()
        self._needs: dict[TileTerm, int] = {}
        steps: dict[TileTerm, int] = {}
        self.hidden = {term: tests for term in terms.every if (tests := hiding(term, dimensions))}
        for term in terms.every:
            steps[term] = 1 if term.over else 1 + sum(1 if arg in self.kept else steps[arg] for arg in term.args)
            self._needs[term] = self._fit(term)
            users, tiled = self.users[term], len(dimensions.tiled_of(term.variables))
            spread = any(user and len(dimensions.tiled_of(user.variables | user.over)) > tiled for user in users)
            large = term.stored or term.over or steps[term] > MAX_REPEATED
            if term.args and large and (spread or len(users) > 1) and (term.over or self.survives(term)):
                self.kept.add(term)

    def need(self, term: TileTerm) -> int:
        return 1 if term in self.kept else self._needs.get(term, 2)

    def survives(self, term: TileTerm) -> bool:
        """Whether the unpacker would bring it back from L1 as good as it is stored."""
        return (term.bound or 0) <= UNPACKED_EXACT or not term.args

    def clamped(self, value: TileTerm) -> tuple[TileTerm, bool, FloatImmediate | None]:
        """The value without what the packer can do to it: a ReLU, and after that a ceiling."""

        def bounded(term: TileTerm, op: str) -> tuple[TileTerm, FloatImmediate | None]:
            if term.op != op or term.over or term in self.kept:
                return term, None
            inner, bound = operands(term)[0]
            return (inner, bound.literal) if bound.op == "literal" else (term, None)

        inner, ceiling = bounded(value, "fmin")
        inner, floor = bounded(inner, "fmax")
        exact = not ceiling or (0 < ceiling.value < inf and not ceiling.bits & 0xFFFF)
        return (inner, True, ceiling) if floor == FloatImmediate() and exact else (value, False, None)

    def private_reads(self, value: TileTerm) -> set[TileTerm]:
        """The reads of a value that the vector unit makes in one sweep, of which no part has another use; or none."""
        reads, pending = set[TileTerm](), [value]
        while pending:
            if (term := pending.pop()).op == "literal":
                continue
            if term.over or term in self.hidden or term in self.kept or len(self.users[term]) > 1:
                return set()
            reads |= {term} if term.layout else set()
            pending += term.args
        return reads

    def summands(self, term: TileTerm) -> tuple[TileTerm, list[TileTerm]] | None:
        """A product, or a sum of whole blocks, that can be added on top of a sum's other terms, and those.
        Of several products it is the longest."""
        found, pending = [], [term]
        while pending:
            each = pending.pop()
            opened = each.op == "fadd" and not each.over and each.bound is None
            if opened and (each is term or each not in self.kept):
                pending += each.args
            else:
                found.append(each)
        folds = [each for each in found if each.over and each not in self.kept and each is not term]
        if not folds or any((each.op, each.variables) != ("fadd", term.variables) for each in folds):
            return None
        plain = [each for each in folds if not self.dimensions.factors(each)]
        if plain and (len(folds) > 1 or self.dimensions.tiled_of(plain[0].over)):
            return None
        longest = max(folds, key=lambda each: self.dimensions.count(each.over))
        others = [each for each in found if each is not longest]
        others.sort(key=lambda each: (each in folds, -self.need(each), len(each.variables)))
        return (longest, others) if all(self.need(each) < self.limit for each in others[1:]) else None

    def softmax(self, fold: TileTerm) -> OnlineSoftmax | None:
        """The sums that can be made in one pass with this one and their maximum, by rescaling as that grows."""
        (body,) = fold.args
        for power in (body, *(body.args if body.op == "fmul" and not body.over else ())):
            if power.op != "exp" or (shifted := power.args[0]).op != "fsub":
                continue
            scores, peak = shifted.args
            guarded = (
                peak.op == "fmax"
                and not peak.over
                and isfinite(operands(peak)[0][1].literal.value)
                and operands(peak)[1] == 1
            )
            largest = operands(peak)[0][0] if guarded else peak
            if (largest.op, largest.over, largest.args) != ("fmax", fold.over, (scores,)) or len(
                self.users[largest]
            ) > 1:
                continue
            weighted = [user for user in self.users[power] if user and user.op == "fmul" and not user.over]
            sums = [user for each in (power, *weighted) for user in self.users[each] if user not in weighted]
            alone = (
                [*filter(None, self.users[peak])] == [shifted]
                and self.users[shifted] == [power]
                and len({*weighted}) == len(weighted)
            )
            plain = all(each and each.op == "fadd" and each.over == fold.over for each in sums)
            if alone and plain and len(self.dimensions.of(fold.over)) == len(self.dimensions.tiled_of(fold.over)) == 1:
                return OnlineSoftmax(peak, largest, tuple(each for each in sums if each))
        return None

    def _fit(self, term: TileTerm) -> int:
        """Keeps operands in L1 until the rest fit DST."""
        if term.over:
            return 1 if self.dimensions.factors(term) or not self.dimensions.tiled_of(term.over) else 2
        if term in self.hidden:
            return self.need(term.args[1])
        args, immediate = operands(term)
        loaded = [arg for place, arg in enumerate(args) if place != immediate]
        while True:
            loaded.sort(key=self.need, reverse=True)
            needed = max((self.need(arg) + place for place, arg in enumerate(loaded)), default=1)
            if needed <= self.limit:
                return needed
            spare = [arg for arg in loaded if self.need(arg) > 1 and self.survives(arg)]
            if not spare:
                raise refusal(self.terms.operations[-1], "hold so many exact integers at once", "DST tiles")
            self.kept.add(spare[0])
