"""A loop body as a bare graph: operations and dependences, with no values."""

from meshloom.ir.record import Node, Record

_NAMES = {
    "Memory": "load store ld st lod str memr memw ldr ldw stw lw sw loadb loadh storeb storeh oload ostore",
    "Add": "add getelementptr gep",
    "Sub": "sub subtract neg",
    "Mul": "mul mult multiply imul umul smul",
    "And": "and",
    "Or": "or",
    "Xor": "xor",
    "Shl": "shl lsl sll",
    "Shr": "ashr shr shra asr sra ars",
    "UShr": "lshr shrl lsr srl",
    "Cmp": "cmp icmp compare les bge bne beq clt cgt",
    "Min": "min smin umin",
    "Max": "max smax umax",
    "Div": "div sdiv udiv divide",
    "Rem": "rem srem urem mod",
    "FAdd": "fadd fsub fneg",
    "FMul": "fmul fmult",
    "FDiv": "fdiv",
    "FCmp": "fcmp",
    "Convert": "fptosi fptoui sitofp uitofp fpext fptrunc",
    None: "phi br ret select sext zext trunc bitcast const input output imp mux sel mov nop",
}

UNITS = {name: unit for unit, names in _NAMES.items() for name in names.split()}
"""What each operation needs of an element, by LLVM's name or a common one. All run those under None."""


def units_of(operation: str) -> set[str]:
    """What an operation needs. Fused ones are joined by +."""
    return {unit for part in operation.split("+") if (unit := UNITS.get(part))}


class Dependence(Record, frozen=True):
    """`distance` is the number of iterations between the producer and the consumer."""

    producer: int
    consumer: int
    distance: int = 0


class DataflowGraph(Node, frozen=True):
    """Every operation takes one cycle. `labels` are their names in the user's file, and `notes` say what its reader
    took for granted."""

    name: str
    operations: tuple[str, ...]
    edges: tuple[Dependence, ...]
    labels: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def label(self, operation: int) -> str:
        return self.labels[operation] if operation < len(self.labels) else f"{self.operations[operation]}{operation}"
