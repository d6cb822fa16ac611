"""A loop body as a bare graph: operations and dependences, with no values."""

from meshloom.ir.record import Node, Record

_NAMES = {
    "Memory": "load store ld st lod str memr memw",
    "Add": "add getelementptr gep",
    "Sub": "sub",
    "Mul": "mul",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "Shl": "shl lsl",
    "Shr": "ashr shr shra asr",
    "UShr": "lshr shrl lsr",
    "Cmp": "cmp icmp",
    "Min": "min",
    "Max": "max",
    "Div": "div sdiv udiv",
    "Rem": "rem srem urem",
    "FAdd": "fadd fsub fneg",
    "FMul": "fmul",
    "FDiv": "fdiv",
    "FCmp": "fcmp",
    "Convert": "fptosi fptoui sitofp uitofp fpext fptrunc",
    None: "phi br ret select sext zext trunc bitcast const input output",
}

UNITS = {name: unit for unit, names in _NAMES.items() for name in names.split()}
"""What each operation needs of an element, by LLVM's name or a common one. All run those under None."""


class Dependence(Record, frozen=True):
    """`distance` is the number of iterations between the producer and the consumer."""

    producer: int
    consumer: int
    distance: int = 0


class DataflowGraph(Node, frozen=True):
    """Every operation takes one cycle. `labels` are their names in the user's file."""

    name: str
    operations: tuple[str, ...]
    edges: tuple[Dependence, ...]
    labels: tuple[str, ...] = ()

    def label(self, operation: int) -> str:
        return self.labels[operation] if operation < len(self.labels) else f"{self.operations[operation]}{operation}"
