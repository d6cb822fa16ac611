"""The operation table without its meanings: all that the simulator may know of it."""

from typing import NamedTuple

from meshloom.ir.ops import IDENTITIES, OPS, Kind


class Signature(NamedTuple):
    """`takes` has a letter for each operand, i or f. An operation that associates has an `identity`."""

    takes: str
    gives: Kind
    identity: int | float | None


SIGNATURES = {name: Signature(op.takes, op.gives, IDENTITIES.get(name)) for name, op in OPS.items()}
