"""Number formats and the accumulator policy."""

from enum import Enum, StrEnum
from functools import cached_property, total_ordering
from typing import Literal

from meshloom.errors import BadInput, suggest

Kind = Literal["int", "float"]


class Precision(StrEnum):
    Int4 = "int4"
    Int8 = "int8"
    Int16 = "int16"
    Int32 = "int32"
    Int64 = "int64"
    Fp8 = "fp8"
    Bf16 = "bf16"
    Fp16 = "fp16"
    Fp32 = "fp32"
    Bfp8 = "bfp8"
    Bfp4 = "bfp4"

    @cached_property
    def is_float(self) -> bool:
        return not self.startswith("int")

    @property
    def is_block(self) -> bool:
        """Whether each run of 16 along an array's last axis shares its largest exponent."""
        return self.startswith("bfp")

    @property
    def kind(self) -> Kind:
        return "float" if self.is_float else "int"

    @cached_property
    def bits(self) -> int:
        """Bits of one element, without a block format's shared exponent."""
        return int(self.lstrip("abcdefghijklmnopqrstuvwxyz"))

    @cached_property
    def bytes(self) -> float:
        """Storage for one element. Sixteen elements of a block format share one exponent byte."""
        return self.bits / 8 + (1 / 16 if self.is_block else 0)


@total_ordering
class AccPolicy(Enum):
    """The accumulator that a result's precision calls for. They are ordered by their range: I32 < I64 < F32."""

    I32 = Precision.Int32
    I64 = Precision.Int64
    F32 = Precision.Fp32

    def __lt__(self, other: object) -> bool:
        if not isinstance(other, AccPolicy):
            return NotImplemented
        return list(AccPolicy).index(self) < list(AccPolicy).index(other)

    @classmethod
    def for_result(cls, result: Precision) -> "AccPolicy":
        if result.is_float:
            return cls.F32
        return cls.I32 if result is Precision.Int32 else cls.I64

    @property
    def bits(self) -> int:
        return self.interm_precision.bits

    @property
    def interm_precision(self) -> Precision:
        """The format that carries a spilled partial sum without loss."""
        return self.value


def precision_named(name: str, field: str) -> Precision:
    try:
        return Precision(str(name).lower())
    except ValueError:
        raise BadInput(f"unknown format '{name}' for {field}; {suggest(str(name), Precision)}", field=field) from None
