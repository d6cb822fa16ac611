"""A matrix product, with an optional bias and ReLU."""

from msgspec.structs import force_setattr

from meshloom.errors import BadInput
from meshloom.ir.layout import Layout, strided
from meshloom.ir.ops import for_kind
from meshloom.ir.precision import AccPolicy, Precision, precision_named
from meshloom.ir.record import Node, Record

MAX_DIMENSION = 2**26


class StoredOperand(Record, frozen=True):
    """A stored tensor's shape, and how it is read as [batch, rows, columns]. `layout.tensor` is its name."""

    shape: tuple[int, ...]
    layout: Layout


class Gemm(Node, frozen=True):
    """C[M,N] = A[M,K] . B[K,N], `batch` times over.

    A precision left out is chosen for the target. `bias` adds a row vector named "bias" to the product, and `relu`
    then clamps it at zero. `operands` replaces the storage of an operand: a convolution is a product whose operand has
    a strided layout. A product with any other work round it is a `Graph`.
    """

    m: int
    n: int
    k: int
    batch: int = 1
    dtype: Precision | None = None
    dtype_b: Precision | None = None
    out_dtype: Precision | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    bias: bool = False
    relu: bool = False
    operands: tuple[StoredOperand, ...] = ()
    label: str = ""
    tile: int | tuple[int, ...] | None = None
    par: int | None = None

    def __post_init__(self) -> None:
        for field in ("m", "n", "k", "batch"):
            size = getattr(self, field)
            if isinstance(size, bool) or not hasattr(size, "__index__") or not 1 <= size <= MAX_DIMENSION:
                raise BadInput(f"a GEMM's {field} must be from 1 to {MAX_DIMENSION:,}, not {size!r}", field=field)
            force_setattr(self, field, int(size))
        for field in ("dtype", "dtype_b", "out_dtype"):
            if (name := getattr(self, field)) is not None:
                force_setattr(self, field, precision_named(name, field))

    @property
    def name(self) -> str:
        return self.label or f"gemm:{self.m}x{self.n}x{self.k}"

    @property
    def macs(self) -> int:
        return self.batch * self.m * self.n * self.k

    def clipped(self, tile: tuple[int, ...]) -> tuple[int, int]:
        """The rows and columns of C in a tile that the user gives, by one side or by two."""
        return min(tile[0], self.m), min(tile[-1], self.n)

    def precision(self, operand: str) -> Precision:
        """The format of "A", "B", or of "C" and the extra operands."""
        a = self.dtype or Precision.Fp32
        if operand in ("A", "B"):
            return (self.dtype_b or a) if operand == "B" else a
        return self.out_dtype or (Precision.Int32 if a is Precision.Int8 else a)

    @property
    def accumulator(self) -> AccPolicy:
        return AccPolicy.for_result(self.precision("C"))

    @property
    def storage(self) -> dict[str, StoredOperand]:
        """Every operand by name: A, B, C, then the extra ones."""
        stored = {
            "A": self._matrix("A", self.m, self.k, self.transpose_a),
            "B": self._matrix("B", self.k, self.n, self.transpose_b),
            "C": self._matrix("C", self.m, self.n, transposed=False),
        }
        if self.bias:
            stored["bias"] = StoredOperand((self.n,), strided("bias", (self.batch, self.m, self.n), (0, 0, 1)))
        return stored | {operand.layout.tensor: operand for operand in self.operands}

    @property
    def epilogue(self) -> tuple[tuple[str, str | float], ...]:
        """Each operation between the product and C, with its second operand: the name "bias", or a number."""
        kind = self.precision("C").kind
        steps: list[tuple[str, str | float]] = []
        if self.bias:
            steps.append((for_kind("add", kind), "bias"))
        if self.relu:
            steps.append((for_kind("max", kind), 0.0 if kind == "float" else 0))
        return tuple(steps)

    def _matrix(self, name: str, rows: int, columns: int, transposed: bool) -> StoredOperand:
        shape, strides = ((columns, rows), (1, rows)) if transposed else ((rows, columns), (columns, 1))
        layout = strided(name, (self.batch, rows, columns), (rows * columns, *strides))
        return StoredOperand((self.batch, *shape) if self.batch > 1 else shape, layout)
