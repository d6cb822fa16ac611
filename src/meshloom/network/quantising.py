"""A float graph with its products in int8, for what a quantised model of its shape would cost.

The operations are a real quantised model's: each operand is rounded and clamped by its maker, and each sum is scaled
back. But no data has chosen the scale, so the values mean nothing.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.layout import dense
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import finishing

SCALE = 2.0**-4


def in_int8(graph: Graph) -> Graph:
    """A tensor that a product reads is stored in int8, for all its readers. Other floats stay as they are."""
    tensors = graph.tensors_by_name
    operands = {name for node in graph.nodes if multiplies_floats(node) for name in node.sources}
    # An output, and what a reduction or a loop makes, must also exist as floats.
    apart = {name for name in operands if tensors[name].role == "output"}
    for node in graph.nodes:
        if isinstance(node, Call):
            apart.update(node.sources, node.destinations)
        elif node.combiner and not node.is_contraction:
            apart.update(node.destinations)
    direct = operands - apart
    tensors |= {name: replace(tensors[name], precision=Precision.Int8) for name in direct}
    nodes: list[Operation | Call] = []
    for node in graph.nodes:
        if isinstance(node, Call):
            nodes.append(node)
        elif multiplies_floats(node):
            *product, scaling = _integer_product(node, apart, tensors)
            nodes += [*product, _converting(scaling, direct)]
        else:
            nodes.append(_converting(node, direct))
    return replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))


def multiplies_floats(node: Operation | Call) -> bool:
    return isinstance(node, Operation) and node.is_contraction and node.combiner == "fadd"


def in_integers(product: Operation, span: Span) -> Operation:
    """The same contraction, of integers."""
    term = Apply("mul", tuple(Var(read.name, "int") for read in product.reads), span)
    return replace(product, body=(Assign(Var("v0", "int"), term, span),), combiner="add")


def _integer_product(product: Operation, apart: set[str], tensors: dict[str, Tensor]) -> Iterator[Operation]:
    """Any copies of the operands in int8, the product, and the scaling of its sums."""
    copy = (Assign(Var("v0", "float"), Var("x0", "float"), Span()),)
    reads = []
    for read in product.reads:
        source = read.layout.tensor
        codes = f"{source} in int8" if source in apart else source
        if codes not in tensors:
            size = (tensors[source].size,)
            tensors[codes] = Tensor(codes, Precision.Int8, size, "temporary")
            whole = (TensorRead("x0", dense(source, size)),)
            yield _converting(Operation(product.name, ("parallel",), whole, copy, dense(codes, size)), {codes})
        reads.append(replace(read, layout=replace(read.layout, tensor=codes)))
    sums = f"{product.result.tensor} in int32"
    tensors[sums] = Tensor(sums, Precision.Int32, tensors[product.result.tensor].shape, "temporary")
    yield in_integers(replace(product, reads=tuple(reads), result=replace(product.result, tensor=sums)), Span())
    read = TensorRead("x0", replace(product.written, tensor=sums))
    yield finishing(product, [read], tuple(_from_code(Var("x0", "int"), "v0", SCALE**2)))


def _converting(operation: Operation, codes: set[str]) -> Operation:
    """The operation, where the tensors named in `codes` hold int8."""
    reads, body = [], list[Assign]()
    for read in operation.reads:
        if read.layout.tensor in codes:
            body += _from_code(Var(f"{read.name}_code", "int"), read.name, SCALE)
            read = replace(read, name=f"{read.name}_code", fill=round(max(-128, min(read.fill / SCALE, 127))))
        reads.append(read)
    body += operation.body
    if operation.result.tensor in codes:
        for op, others in (("fmul", [1 / SCALE]), ("frint", []), ("fmax", [-128.0]), ("fmin", [127.0]), ("ftoi", [])):
            value = Apply(op, (body[-1].target, *map(Const, others)), Span())
            body.append(Assign(Var(f"code_{op}", "int" if op == "ftoi" else "float"), value, Span()))
    return replace(operation, reads=tuple(reads), body=tuple(body))


def _from_code(code: Var, name: str, scale: float) -> Iterator[Assign]:
    whole = Var(f"{name}_whole", "float")
    yield Assign(whole, Apply("itof", (code,), Span()), Span())
    yield Assign(Var(name, "float"), Apply("fmul", (whole, Const(scale)), Span()), Span())
