"""A stage's program as a list of operations, each with the box of counter values at which it runs."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, count, repeat
from math import prod
from typing import NamedTuple

from meshloom.design.access import Access, Affine, Range
from meshloom.design.blocks import Move, Product
from meshloom.design.design import Phase
from meshloom.design.program import Loop, Op, When
from meshloom.ir.record import by_identity

_BLOCK_OPERATIONS = Move, Product

CounterTerms = tuple[tuple[str, int], ...]


class LoopAxis(NamedTuple):
    """The values start <= counter < stop of a loop. `loop` numbers the loops of one program."""

    loop: int
    counter: str
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


Domain = tuple[LoopAxis, ...]
"""The loops around an operation, outermost first, narrowed by the conditions around it."""


class Leaf(NamedTuple):
    """`order` is the operation's place in the program's text."""

    op: Op
    order: int
    domain: Domain


def flatten(program: tuple[Op, ...]) -> list[Leaf]:
    """The operations of a well-formed program that run at least once."""
    found: list[Leaf] = []
    _gather(program, (), count(), found)
    return found


@by_identity(4)
def programs_of(phase: Phase) -> list[list[Leaf]]:
    """Each stage's operations. Most checkers go through them."""
    return [flatten(stage.program) for stage in phase.stages]


def _gather(body: tuple[Op, ...], domain: Domain, loops: Iterator[int], found: list[Leaf]) -> None:
    for op in body:
        if isinstance(op, Loop):
            if op.count:
                _gather(op.body, (*domain, LoopAxis(next(loops), op.counter, 0, op.count)), loops, found)
        elif isinstance(op, When):
            if (inner := narrowed(domain, op.range)) is not None:
                _gather(op.body, inner, loops, found)
        else:
            found.append(Leaf(op, len(found), domain))


def narrowed(domain: Domain, condition: Range | None) -> Domain | None:
    """The part of a domain where a condition holds, or None if there is none."""
    return domain if condition is None else _narrowed(domain, condition)


@lru_cache(maxsize=1024)
def _narrowed(domain: Domain, condition: Range) -> Domain | None:
    axes = tuple(
        LoopAxis(axis.loop, axis.counter, max(axis.start, condition.start), min(axis.stop, condition.stop))
        if axis.counter == condition.counter
        else axis
        for axis in domain
    )
    return axes if all(axis.start < axis.stop for axis in axes) else None


def at_first(address: Affine, domain: Domain) -> int:
    """Its value at the first point of a domain."""
    return address.at({axis.counter: axis.start for axis in domain})


def runs(domain: Domain) -> int:
    return prod(axis.stop - axis.start for axis in domain)


def accesses(op: Op) -> Iterable[tuple[Access, bool]]:
    """Each access of a block operation, and whether it is a write."""
    if isinstance(op, _BLOCK_OPERATIONS):
        return chain(zip(op.reads, repeat(False)), zip(op.writes, repeat(True)))
    return ()


def active(leaf: Leaf, access: Access, writing: bool) -> Domain | None:
    """Where an access happens. A product writes only as it drains."""
    domain = narrowed(leaf.domain, leaf.op.drain if writing and isinstance(leaf.op, Product) else None)
    return None if domain is None else narrowed(domain, access.when)


def normal(address: Affine, domain: Domain) -> Affine:
    """The one way to write an address on a domain: a term for each counter that moves it, outermost first."""
    if not address.terms:
        return address
    shift, terms = _normal(address.terms, domain)
    return Affine(address.const + shift, terms)


@lru_cache(maxsize=1024)
def _normal(written: CounterTerms, domain: Domain) -> tuple[int, CounterTerms]:
    const, terms = 0, []
    for _, counter, start, stop in domain:
        if coefficient := sum(weight for name, weight in written if name == counter):
            if stop - start > 1:
                terms.append((counter, coefficient))
            else:
                const += coefficient * start
    return const, tuple(terms)


def span(address: Affine, domain: Domain) -> tuple[int, int]:
    """The least and the greatest value of an address."""
    low = high = address.const
    for _, counter, start, stop in domain if address.terms else ():
        coefficient = 0
        for name, weight in address.terms:
            coefficient += weight * (name == counter)
        if coefficient:
            first, last = coefficient * start, coefficient * (stop - 1)
            low, high = (low + first, high + last) if first < last else (low + last, high + first)
    return low, high
