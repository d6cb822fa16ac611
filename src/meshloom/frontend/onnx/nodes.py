"""A walk over the nodes: each is folded, lowered, expanded into its definition, or skipped."""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
from onnx import FunctionProto, ModelProto, NodeProto, TensorProto, helper

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, Host, derived
from meshloom.frontend.onnx import functions, operators
from meshloom.frontend.onnx.call import ModelState, NodeCall, Typed, Unsupported, is_known
from meshloom.frontend.onnx.definitions import defined, definition_of
from meshloom.frontend.onnx.elements import INTEGERS, SMALL_FLOATS, dtype_of, name_of, precision_of
from meshloom.frontend.onnx.gaps import Gap
from meshloom.frontend.onnx.operators import norms
from meshloom.frontend.onnx.reference import evaluate_node
from meshloom.frontend.onnx.shapes import (
    Inference,
    TensorType,
    attributes_of,
    fold_now,
    schema_of,
    settings_of,
    type_of,
    typed_constant,
)
from meshloom.frontend.onnx.widening import Widening
from meshloom.ir.formats import Array
from meshloom.ir.network import NamedArrays, NetworkInput

MAX_NODES = 200_000
MAX_NESTING = 32
# Products are the model's work even on constants, and a random draw has no one value.
NEVER_FOLDED = ("Conv", "Gemm", "MatMul", "Einsum", "Attention", "Random", "Bernoulli", "Multinomial")
ON_TYPES = ("If", "Shape", "Size", "CastLike", "EyeLike")
"""Operators that the walk settles itself, from constants and its inputs' types."""
HEAVY = ("DFT", "STFT", "Det")
MANY_CODES = 256
"""A constant with this many narrow elements is a quantised weight, and not a zero point or a shape."""
UNREAD = typed_constant(np.zeros((), np.float32))
"""Stands for what follows from a node that could not be read."""

TypedByName = MutableMapping[str, Typed]


class Skip(NamedTuple):
    """A node that is left out. Its first output is its first input if it `passes`; any other is a seeded input."""

    node: NodeProto
    passes: bool


class NodeWalk:
    """`declared` holds the shapes that the file states, which only a skipped node needs. `kept` are the tensors that
    skipped nodes would have read, whose layers still run. A node that cannot be read joins `gaps`, and the walk goes
    on to find the others. `uses` counts each operator's nodes, and `unread` holds the attributes passed over."""

    def __init__(
        self, model: ModelProto, widening: Widening, skip: Collection[str], declared: Mapping[str, TensorType]
    ) -> None:
        self.widening, self.skip, self.declared = widening, skip, declared
        self.opset = functions.standard_opset(model.opset_import)
        self.functions = {(function.domain, function.name): function for function in model.functions}
        self.builder, self.state = GraphBuilder(), ModelState()
        self.elements: dict[str, int] = {}
        self.skips: list[Skip] = []
        self.kept: list[str] = []
        self.gaps: list[Gap] = []
        self.uses = Counter[str]()
        self.unread: dict[str, None] = {}
        self._nodes, self._infer = 0, Inference()
        self._folded: dict[tuple[Any, ...], list[Typed]] = {}

    def seeded(self, name: str, stated: TensorType, *, streamed: bool) -> Typed:
        """A new input of the network. A float vector is seeded above zero, as a variance must be. A byte takes any
        value; a wider integer is 1, which is true and unmasked, until a Gather says that it is an index."""
        (element, shape), precision = stated, precision_of(stated.element)
        integer, dtype = INTEGERS.get(element), dtype_of(element)
        low, high = (0.25, 0.75) if len(shape) < 2 else (-1.0, 1.0)
        if integer:
            low, high = integer.limits if 1 < integer.bits <= 8 else (1, 1)
        self.state.seeds[name], self.elements[name] = NetworkInput(shape, bool(integer), low, high), element

        def given(inputs: NamedArrays) -> Array:
            values = inputs[name]
            if integer and not integer.limits[0] <= values.min() <= values.max() <= integer.limits[1]:
                raise BadInput(f"argument '{name}' holds a value that does not fit {name_of(element)}", field=name)
            return values.astype(dtype, copy=False)

        if not prod(shape):
            return typed_constant(np.zeros(shape, dtype))
        return Typed(Host(shape, precision, given, streamed=streamed, origin=name), element)

    def run(
        self, nodes: Sequence[NodeProto], scope: TypedByName, results: Sequence[str], prefix: str = "", depth: int = 0
    ) -> list[Typed]:
        """Reads the user's own nodes, which name the layers and the errors, and gives the values named `results`."""
        readers = functions.readers(nodes, results)
        batch_norms = {node.input[0]: node for node in nodes if node.op_type == "BatchNormalization" and node.input}
        for number, node in enumerate(nodes):
            name = prefix + (node.name or f"{node.op_type}_{number}")
            self.builder.origin = (name, node.op_type)
            self.uses[node.op_type] += 1
            if node.op_type == "BatchNormalization" and all(output in scope for output in node.output[:1]):
                continue
            try:
                if node.op_type in self.skip:
                    self._leave_out(node, scope, depth)
                    continue
                only = node.op_type == "Conv" and node.output and readers[node.output[0]] == 1
                norm = batch_norms.get(node.output[0]) if only else None
                self._read((norm and self._with_norm(node, norm, scope)) or node, scope, readers, depth)
            except Unsupported as error:
                self.gaps.append(Gap(name, node.op_type, error.message, _is_light(node, scope)))
                self._go_on(node, scope, depth)
            except BadInput as error:
                if self.gaps and self._nodes <= MAX_NODES:
                    scope.update(dict.fromkeys(node.output, UNREAD))
                    continue
                if "node" not in error.details:
                    error = BadInput(f"node '{name}' ({node.op_type}): {error.message}")
                    error.details |= {"node": name, "operator": node.op_type}
                raise error from None
        return [_lookup(scope, name) for name in results]

    def _read(self, node: NodeProto, scope: TypedByName, readers: Counter[str], depth: int) -> None:
        self._nodes += 1
        if self._nodes > MAX_NODES or depth > MAX_NESTING:
            raise BadInput(f"the model is over the limit of {MAX_NODES:,} nodes, or functions {MAX_NESTING} deep")
        inputs = _inputs(node, scope)
        wanted = [bool(name and readers[name]) for name in node.output]
        outputs: Sequence[Typed | None]
        if function := self.functions.get((node.domain, node.op_type)):
            inner, prefix = _bound(function, inputs), f"{self.builder.origin[0]}/"
            outputs = self.run(functions.instance(function, node), inner, function.output, prefix, depth + 1)
        else:
            outputs = self._operator(node, inputs, wanted, scope, depth)
        for index, name in enumerate(node.output):
            if index < len(outputs) and (output := outputs[index]):
                scope[name] = output
            elif wanted[index]:
                raise Unsupported(f"its output {index + 1}")

    def _operator(
        self, node: NodeProto, inputs: list[Typed | None], wanted: list[bool], scope: TypedByName, depth: int
    ) -> Sequence[Typed | None]:
        op, given = node.op_type, [typed for typed in inputs if typed]
        schema, definition = schema_of(node, self.opset), definition_of(node, self.opset)
        known = definition or (
            schema and (op in operators.OPERATORS or op in ON_TYPES or functions.has_function(schema))
        )
        weights = [typed.value for typed in given if isinstance(typed.value, Host) and not typed.value.streamed]
        blocked = any(typed is UNREAD for typed in given)
        # Quantised weights stay in their own format.
        stays = op.startswith(NEVER_FOLDED) or (op == "DequantizeLinear" and given and len(given[0].value.shape) > 1)
        foldable = schema and len(weights) == len(given) and not (blocked or stays or functions.subgraphs(node))
        if not known and not foldable:
            raise Unsupported(f"the operator {op}")
        if blocked:
            return [UNREAD] * len(node.output)
        if definition:
            function, unread = defined(definition, node, _types(inputs))
            self.unread |= dict.fromkeys(f"{name} of {op}" for name in unread)
            return self._expand(function, node, inputs, wanted, depth)
        assert schema
        self._drop_unknown_attributes(node, schema)
        if op == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]:
            return [typed_constant(self.widening.array_of(node.attribute[0].t))]
        node = self.widening.node(node)
        if op == "If":
            return self._branch(node, scope, depth)
        key = _constant_key(node, inputs, self.opset) if foldable else None
        if key in self._folded:
            return self._folded[key]
        types = self._infer(schema, node, inputs, self.opset)
        if op in ON_TYPES:
            return self._on_types(node, given, wanted, scope, depth)
        if foldable:
            folded = self._fold(node, weights, types)
            self._note_widened(op, given, folded)
            self._folded |= {key: folded} if key else {}
            return folded
        if all(each and not prod(each.shape) for each in types):
            return [typed_constant(np.zeros(each.shape, dtype_of(each.element))) for each in types if each]
        if op not in operators.OPERATORS:
            function_proto = functions.standard_function(schema, node, _types(inputs), self.opset)
            if not function_proto:
                raise Unsupported(f"the operator {op}, on these inputs,")
            return self._expand(function_proto, node, inputs, wanted, depth)
        return self._lower(node, inputs, types, wanted)

    def _lower(
        self, node: NodeProto, inputs: list[Typed | None], types: list[TensorType | None], wanted: list[bool]
    ) -> list[Typed | None]:
        first = _static(types[:1])[0]
        shapes = [
            each.shape if each and (needed or node.op_type == "Split") else None
            for each, needed in zip(types, wanted, strict=True)
        ]
        shapes[0] = first.shape
        call = NodeCall(node.op_type, self.opset, inputs, attributes_of(node), shapes, first.element, self.state)
        return operators.lower(self.builder, call, [(each or first).element for each in types])

    def _drop_unknown_attributes(self, node: NodeProto, schema: Any) -> None:
        """Tools annotate nodes with attributes of their own."""
        names = schema.attributes if node.attribute else ()
        for attribute in [attribute for attribute in node.attribute if attribute.name not in names]:
            self.unread[f"{attribute.name} of {node.op_type}"] = None
            node.attribute.remove(attribute)

    def _on_types(
        self, node: NodeProto, given: list[Typed], wanted: list[bool], scope: TypedByName, depth: int
    ) -> Sequence[Typed | None]:
        attributes, (element, shape) = attributes_of(node), type_of(given[0])
        if node.op_type == "CastLike":
            cast = helper.make_node("Cast", node.input[:1], node.output, to=given[1].element, **attributes)
            return self._operator(cast, [given[0]], wanted, scope, depth)
        if node.op_type == "EyeLike":
            element = attributes.get("dtype", element)
            eye = partial(np.eye, *shape, k=attributes.get("k", 0), dtype=dtype_of(element))
            return [Typed(derived(eye, shape, precision=precision_of(element)), element)]
        shape = shape[attributes.get("start") : attributes.get("end")]
        return [typed_constant(np.array(shape if node.op_type == "Shape" else prod(shape), np.int64))]

    def _fold(self, node: NodeProto, sources: list[Host], types: list[TensorType | None]) -> list[Typed]:
        """Shapes and scalars are worked out now, and anything larger when a simulation asks for it."""
        names, opset = [name for name in node.input if name], self.opset

        def output(index: int) -> Callable[..., Array]:
            return lambda *values: evaluate_node(node, dict(zip(names, values, strict=True)), opset)[index]

        if all(source.known for source in sources) and all(map(fold_now, types)):
            values = {name: source.value({}) for name, source in zip(names, sources, strict=True)}
            return [typed_constant(each) for each in evaluate_node(node, values, opset)]
        return [
            Typed(derived(output(index), each.shape, *sources, precision=precision_of(each.element or 1)), each.element)
            for index, each in enumerate(_static(types))
        ]

    def _note_widened(self, op: str, given: list[Typed], folded: list[Typed]) -> None:
        for codes in given[:1]:
            widens = _holds_codes(codes.element) and not _holds_codes(folded[0].element)
            if widens and codes.element != TensorProto.BOOL and prod(codes.value.shape) >= MANY_CODES:
                note = f"A {op} widens {name_of(codes.element)} weights ahead of the run, so they are costed as wide"
                self.state.notes[f"{note} values. A DequantizeLinear of a matrix keeps them as codes."] = None

    def _expand(
        self, function: FunctionProto, node: NodeProto, inputs: list[Typed | None], wanted: list[bool], depth: int
    ) -> list[Typed | None]:
        """An operator that is defined by others. Its parts keep its name, and have their own operator set."""
        body, inner = functions.instance(function, node), _bound(function, inputs)
        readers = functions.readers(
            body, [name for name, needed in zip(function.output, wanted, strict=False) if needed]
        )
        outer, self.opset = self.opset, functions.standard_opset(function.opset_import, self.opset)
        try:
            for part in body:
                self._read(part, inner, readers, depth + 1)
        finally:
            self.opset = outer
        return [inner.get(name) for name in function.output]

    def _branch(self, node: NodeProto, scope: TypedByName, depth: int) -> list[Typed]:
        condition = _lookup(scope, node.input[0] if node.input else "").value
        if not is_known(condition):
            raise Unsupported("a branch on a value that is not a constant")
        side = "then_branch" if condition.value({}).all() else "else_branch"
        graph = next((attribute.g for attribute in node.attribute if attribute.name == side), None)
        if graph is None:
            raise BadInput(f"it has no {side}")
        own = {tensor.name: typed_constant(self.widening.array_of(tensor)) for tensor in graph.initializer}
        results, origin = [output.name for output in graph.output], self.builder.origin
        outputs = self.run(graph.node, ChainMap(own, scope), results, f"{origin[0]}/", depth + 1)
        self.builder.origin = origin
        return outputs

    def _with_norm(self, conv: NodeProto, norm: NodeProto, scope: TypedByName) -> NodeProto | None:
        """A convolution whose filters and bias do the work of the BatchNormalization that alone reads it."""
        names = [*norm.input[1:], *filter(None, conv.input[1:])]
        weights = [scope[name] for name in names if name in scope and scope[name].element == TensorProto.FLOAT]
        hosts = [typed.value for typed in weights if isinstance(typed.value, Host)]
        if len(hosts) != len(names) or len(hosts) < 5 or len(norm.output) != 1 or norm.op_type in self.skip:
            return None
        (*statistics, filters), bias = hosts[:5], hosts[5] if len(hosts) > 5 else None
        if attributes_of(norm).get("training_mode") or {vector.shape for vector in statistics} != {filters.shape[:1]}:
            return None
        scale, shift = norms.normalising(statistics, attributes_of(norm).get("epsilon", norms.EPSILON))
        folded = [f"{norm.output[0]} {part}" for part in ("filters", "bias")]
        for name, value in zip(folded, norms.folded_into(filters, bias, scale, shift), strict=True):
            scope[name] = Typed(value, TensorProto.FLOAT)
        self.builder.origin = (self.builder.origin[0], "Conv+BatchNormalization")
        return NodeProto(op_type="Conv", input=[conv.input[0], *folded], output=norm.output, attribute=conv.attribute)

    def _go_on(self, node: NodeProto, scope: TypedByName, depth: int) -> None:
        """After a gap, with the node's outputs as inputs if their shapes can be told."""
        try:
            self._leave_out(node, scope, depth)
        except BadInput:
            scope.update(dict.fromkeys(node.output, UNREAD))

    def _leave_out(self, node: NodeProto, scope: TypedByName, depth: int) -> None:
        """Where neither the standard nor the file gives an output's shape, it is taken to be the first input's."""
        inputs = _inputs(node, scope)
        if any(typed is UNREAD for typed in inputs):
            raise BadInput("it reads what could not be read")
        first = next((type_of(typed) for typed in inputs[:1] if typed), None)
        if schema := schema_of(node, self.opset):
            self._drop_unknown_attributes(node, schema)
        inferred = self._infer(schema, node, inputs, self.opset) if schema else [None] * len(node.output)
        stated = [each or self.declared.get(name) for name, each in zip(node.output, inferred, strict=True)]
        if None in stated:
            note = f"The file does not give the shape that {node.op_type} makes; it is taken to be its first input's."
            self.state.notes[note] = None
        types = _static([each or first for each in stated])
        passes = types[:1] == [first]
        for index, (name, each) in enumerate(zip(node.output, types, strict=True)):
            if passes and not index:
                scope[name] = _lookup(scope, node.input[0])
            elif depth:
                raise BadInput(
                    "inside a function or a branch, only an operator that keeps its input's shape can be skipped"
                )
            elif name:
                scope[name] = self.seeded(name, each, streamed=True)
        self.kept += [typed.value.tensor for typed in inputs[passes:] if typed and not isinstance(typed.value, Host)]
        self.skips.append(Skip(node, passes))


def _holds_codes(element: int) -> bool:
    """Whether it is a type of 8 bits or fewer, as quantised weights have."""
    return element in SMALL_FLOATS or (element in INTEGERS and INTEGERS[element].bits <= 8)


def _is_light(node: NodeProto, scope: TypedByName) -> bool:
    """An operator that takes two matrices, or holds a graph, may well multiply."""
    given = [scope[name] for name in node.input if name in scope]
    matrices = sum(len(typed.value.shape) > 1 and typed.element != TensorProto.INT64 for typed in given)
    return matrices < 2 and not functions.subgraphs(node) and node.op_type not in HEAVY


def _constant_key(node: NodeProto, inputs: Sequence[Typed | None], opset: int) -> tuple[Any, ...] | None:
    """Equal for nodes that do the same to equal small constants, as each layer's arithmetic on shapes does."""
    operands: list[Any] = []
    for typed in inputs:
        if typed and not (is_known(typed.value) and fold_now(type_of(typed))):
            return None
        operands.append(typed and (type_of(typed), typed.value.value({}).tobytes()))  # type: ignore[union-attr]
    return opset, *settings_of(node), *operands


def _bound(function: FunctionProto, inputs: Sequence[Typed | None]) -> TypedByName:
    return {name: typed for name, typed in zip(function.input, inputs, strict=False) if typed}


def _lookup(scope: TypedByName, name: str) -> Typed:
    if name not in scope:
        raise BadInput(f"'{name}' is not made by an earlier node")
    return scope[name]


def _inputs(node: NodeProto, scope: TypedByName) -> list[Typed | None]:
    return [_lookup(scope, name) if name else None for name in node.input]


def _types(inputs: Sequence[Typed | None]) -> list[TensorType | None]:
    return [typed and type_of(typed) for typed in inputs]


def _static(types: Sequence[TensorType | None]) -> list[TensorType]:
    if not types or None in types:
        raise Unsupported("a shape that depends on values that are not constants of the file")
    return [each for each in types if each]
