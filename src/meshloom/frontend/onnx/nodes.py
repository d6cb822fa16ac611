"""A walk over the nodes: each is folded, lowered, expanded into its definition, or skipped."""

from collections import ChainMap, Counter
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, TensorProto, helper

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, Host, Value, derived
from meshloom.frontend.onnx import elementwise, movement, products, reductions
from meshloom.frontend.onnx.call import NodeCall, unsupported
from meshloom.frontend.onnx.file import array_of
from meshloom.frontend.onnx.reference import PRODUCTS, evaluate_node, widen
from meshloom.frontend.onnx.shapes import Signature, Typed, fold_now, infer, kind_of, schema_of, type_of, typed_constant
from meshloom.ir.formats import Array
from meshloom.ir.network import Input

MAX_NODES = 200_000
MAX_NESTING = 32
OPERATORS = elementwise.OPERATORS | movement.OPERATORS | products.OPERATORS | reductions.OPERATORS
# Products are the model's work even on constants, and a random draw has no one value.
NEVER_FOLDED = (*PRODUCTS, "Random", "Bernoulli", "Multinomial")

Scope = MutableMapping[str, Typed]


class Skip(NamedTuple):
    """A node that is left out. Its first output is its first input if it `passes`; any other is a seeded input."""

    node: NodeProto
    passes: bool


class Walk:
    """`declared` holds the shapes that the file states, which only a skipped node needs. `kept` are the tensors that
    skipped nodes would have read, whose layers still run. `guessed` are skipped operators with no stated shape."""

    def __init__(self, model: ModelProto, skip: Collection[str], declared: Mapping[str, Signature]) -> None:
        self.model, self.skip, self.declared = model, skip, declared
        self.opsets = _opsets(model.opset_import)
        self.functions = {(function.domain, function.name): function for function in model.functions}
        grouped = any(_attributes(node).get("group", 1) != 1 for node in model.graph.node if node.op_type == "Conv")
        self.builder, self.channels_last = GraphBuilder(), not grouped
        self.seeds: dict[str, Input] = {}
        self.dtypes: dict[str, np.dtype[Any]] = {}
        self.skips: list[Skip] = []
        self.kept: list[str] = []
        self.guessed: set[str] = set()
        self._nodes = 0

    def seeded(self, name: str, signature: Signature, *, streamed: bool) -> Typed:
        """A new input of the network. A float vector is seeded above zero, as a variance must be; an integer is 1,
        which is true and unmasked, until a Gather says that it is an index."""
        kind, shape = kind_of(signature.element), signature.shape
        low, high = (1, 1) if kind == "int" else (0.25, 0.75) if len(shape) < 2 else (-1.0, 1.0)
        self.seeds[name] = Input(shape, kind == "int", low, high)
        self.dtypes[name] = dtype = helper.tensor_dtype_to_np_dtype(signature.element)
        host = Host(shape, kind, lambda inputs: inputs[name].astype(dtype, copy=False), streamed=streamed, origin=name)
        return Typed(host, signature.element)

    def run(
        self, nodes: Sequence[NodeProto], scope: Scope, results: Iterable[str], prefix: str = "", depth: int = 0
    ) -> list[Typed]:
        """Reads the user's own nodes, which name the layers and the errors, and gives the values named `results`."""
        readers = Counter([*(name for node in nodes for name in node.input), *(results := list(results))])
        norms = {node.input[0]: node for node in nodes if node.op_type == "BatchNormalization" and node.input}
        for number, node in enumerate(nodes):
            name = prefix + (node.name or f"{node.op_type}_{number}")
            self.builder.origin = (name, node.op_type)
            if node.op_type == "BatchNormalization" and all(output in scope for output in node.output[:1]):
                continue
            try:
                if node.op_type in self.skip:
                    self._leave_out(node, scope, depth)
                    continue
                norm = norms.get(node.output[0]) if node.op_type == "Conv" and readers[node.output[0]] == 1 else None
                self._read(*(norm and self._with_norm(node, norm, scope)) or (node, scope), depth)
            except BadInput as error:
                if "node" not in error.details:
                    error = BadInput(f"node '{name}' ({node.op_type}): {error.message}")
                    error.details |= {"node": name, "operator": node.op_type}
                raise error from None
        return [_lookup(scope, name) for name in results]

    def _read(self, node: NodeProto, scope: Scope, depth: int) -> None:
        self._nodes += 1
        if self._nodes > MAX_NODES or depth > MAX_NESTING:
            raise BadInput(f"the model is over the limit of {MAX_NODES:,} nodes, or functions {MAX_NESTING} deep")
        inputs = [_lookup(scope, name) if name else None for name in node.input]
        function = self.functions.get((node.domain, node.op_type))
        if function:
            body, inner = _instance(function, node, inputs, function.attribute_proto)
            outputs = self.run(body, inner, function.output, f"{self.builder.origin[0]}/", depth + 1)
        else:
            outputs = self._standard(node, inputs, scope, depth)
        scope.update(zip(node.output, outputs, strict=False))

    def _standard(self, node: NodeProto, inputs: list[Typed | None], scope: Scope, depth: int) -> list[Typed]:
        schema = schema_of(node, self.opsets)
        if schema is None:
            raise _unknown(node)
        if node.op_type == "If":
            return self._branch(node, scope, depth)
        given = [typed for typed in inputs if typed]
        attributes = _attributes(node)
        if node.op_type == "Constant" and "value" in attributes:
            return [typed_constant(array_of(attributes["value"]))]
        signatures = infer(schema, node, inputs, self.opsets)
        if node.op_type in ("Shape", "Size"):
            shape = given[0].value.shape[attributes.get("start") : attributes.get("end")]
            return [typed_constant(np.array(shape if node.op_type == "Shape" else prod(shape), np.int64))]
        if node.op_type == "CastLike":
            cast = helper.make_node("Cast", node.input[:1], node.output, to=given[1].element)
            return self._standard(cast, inputs[:1], scope, depth)
        weights = [typed.value for typed in given if isinstance(typed.value, Host) and not typed.value.streamed]
        has_graph = any(attribute.type == AttributeProto.GRAPH for attribute in node.attribute)
        if len(weights) == len(given) and not has_graph and not node.op_type.startswith(NEVER_FOLDED):
            return self._fold(node, weights, signatures)
        if node.op_type not in OPERATORS:
            return self._expand(node, schema, inputs, depth)
        known = _static(signatures if node.op_type == "Split" else signatures[:1])
        if (
            any(0 in typed.value.shape for typed in given[: 0 if node.op_type == "Concat" else 1])
            or 0 in known[0].shape
        ):
            raise unsupported("a tensor with no elements")
        values = [typed and typed.value for typed in inputs]
        shapes = [each.shape for each in known]
        call = NodeCall(node.op_type, self.opsets[""], values, attributes, shapes, self.seeds, self.channels_last)
        made = OPERATORS[node.op_type](self.builder, call)
        results: Sequence[Value] = made if isinstance(made, Sequence) else [made]
        if results[0].shape != call.shape:
            raise BadInput(f"its inputs do not fit its output of shape {list(call.shape)}")
        return [Typed(value, each.element) for value, each in zip(results, known, strict=False)]

    def _fold(self, node: NodeProto, sources: list[Host], signatures: list[Signature | None]) -> list[Typed]:
        """Shapes and scalars are worked out now, and anything larger when a simulation asks for it."""
        names, opsets = [name for name in node.input if name], self.opsets

        def output(index: int) -> Callable[..., Array]:
            return lambda *values: evaluate_node(node, dict(zip(names, values, strict=True)), opsets)[index]

        if all(source.known for source in sources) and all(map(fold_now, signatures)):
            values = [source.value({}) for source in sources]
            return [typed_constant(output(index)(*values)) for index in range(len(node.output))]
        return [
            Typed(derived(output(index), each.shape, *sources, kind=kind_of(each.element)), each.element)
            for index, each in enumerate(_static(signatures))
        ]

    def _expand(
        self, node: NodeProto, schema: onnx.defs.OpSchema, inputs: list[Typed | None], depth: int
    ) -> list[Typed]:
        """An operator that the standard defines by others. Its parts keep its name, and its own operator set."""
        if schema.has_context_dependent_function:  # type: ignore[attr-defined]
            types = [type_of(typed).SerializeToString() if typed else b"" for typed in inputs]
            define = schema.get_context_dependent_function  # type: ignore[attr-defined]
            try:
                function = FunctionProto.FromString(define(node.SerializeToString(), types))
            except (RuntimeError, ValueError):
                raise _unknown(node) from None
        elif schema.has_function:  # type: ignore[attr-defined]
            function = schema.function_body
        else:
            raise _unknown(node)
        defaults = [attribute.default_value for attribute in schema.attributes.values() if attribute.default_value.name]
        body, inner = _instance(function, node, inputs, defaults)
        widen(body)
        outer, self.opsets = self.opsets, self.opsets | _opsets(function.opset_import)
        for part in body:
            self._read(part, inner, depth + 1)
        self.opsets = outer
        return [inner[name] for name in function.output if name in inner]

    def _branch(self, node: NodeProto, scope: Scope, depth: int) -> list[Typed]:
        condition = _lookup(scope, node.input[0] if node.input else "").value
        if not isinstance(condition, Host) or not condition.known:
            raise unsupported("a branch on a value that is not a constant")
        side = "then_branch" if condition.value({}).all() else "else_branch"
        graph = next((attribute.g for attribute in node.attribute if attribute.name == side), None)
        if graph is None:
            raise BadInput(f"it has no {side}")
        inner = ChainMap({tensor.name: typed_constant(array_of(tensor)) for tensor in graph.initializer}, scope)
        return self.run(
            graph.node, inner, [output.name for output in graph.output], f"{self.builder.origin[0]}/", depth + 1
        )

    def _with_norm(self, conv: NodeProto, norm: NodeProto, scope: Scope) -> tuple[NodeProto, Scope] | None:
        """A convolution whose filters and bias do the work of the BatchNormalization that alone reads it."""
        names = [*norm.input[1:], *filter(None, conv.input[1:])]
        weights = [scope[name].value for name in names if name in scope]
        hosts = [value for value in weights if isinstance(value, Host)]
        if len(hosts) != len(names) or len(hosts) < 5 or len(norm.output) != 1 or norm.op_type in self.skip:
            return None
        (*statistics, filters), bias = hosts[:5], hosts[5] if len(hosts) > 5 else None
        if _attributes(norm).get("training_mode") or {vector.shape for vector in statistics} != {filters.shape[:1]}:
            return None
        scale, shift = products.normalising(statistics, _attributes(norm).get("epsilon", reductions.EPSILON))
        folded = [f"{norm.output[0]} {part}" for part in ("filters", "bias")]
        for name, value in zip(folded, products.folded_into(filters, bias, scale, shift), strict=True):
            scope[name] = Typed(value, TensorProto.FLOAT)
        self.builder.origin = (self.builder.origin[0], "Conv+BatchNormalization")
        return NodeProto(
            op_type="Conv", input=[conv.input[0], *folded], output=norm.output, attribute=conv.attribute
        ), scope

    def _leave_out(self, node: NodeProto, scope: Scope, depth: int) -> None:
        """Where neither the standard nor the file gives an output's shape, it is taken to be the first input's."""
        inputs = [_lookup(scope, name) if name else None for name in node.input]
        first = next((Signature(typed.element, typed.value.shape) for typed in inputs[:1] if typed), None)
        schema = schema_of(node, self.opsets)
        inferred = infer(schema, node, inputs, self.opsets) if schema else [None] * len(node.output)
        stated = [each or self.declared.get(name) for name, each in zip(node.output, inferred, strict=True)]
        if None in stated:
            self.guessed.add(node.op_type)
        signatures = _static([each or first for each in stated])
        passes = signatures[:1] == [first]
        for index, (name, signature) in enumerate(zip(node.output, signatures, strict=True)):
            if passes and not index:
                scope[name] = _lookup(scope, node.input[0])
            elif depth:
                raise BadInput(
                    "inside a function or a branch, only an operator that keeps its input's shape can be skipped"
                )
            elif name:
                scope[name] = self.seeded(name, signature, streamed=True)
        self.kept += [typed.value.tensor for typed in inputs[passes:] if typed and not isinstance(typed.value, Host)]
        self.skips.append(Skip(node, passes))


def _instance(
    function: FunctionProto, caller: NodeProto, inputs: Sequence[Typed | None], defaults: Iterable[AttributeProto]
) -> tuple[list[NodeProto], Scope]:
    """A function's nodes with the caller's attributes put in, and the scope that they start with."""
    scope = {name: typed for name, typed in zip(function.input, inputs, strict=False) if typed}
    absent = set(function.input) - set(scope)
    values = {attribute.name: attribute for attribute in (*defaults, *caller.attribute)}
    body = []
    for node in function.node:
        if absent.intersection(node.input) or any(attribute.ref_attr_name for attribute in node.attribute):
            given = ["" if name in absent else name for name in node.input]
            bound = NodeProto(name=node.name, op_type=node.op_type, domain=node.domain, input=given, output=node.output)
            for attribute in node.attribute:
                if value := values.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                    bound.attribute.append(value)
                    bound.attribute[-1].name = attribute.name
            node = bound
        body.append(node)
    return body, scope


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _lookup(scope: Scope, name: str) -> Typed:
    if name not in scope:
        raise BadInput(f"'{name}' is not made by an earlier node, or is a further output that is not supported")
    return scope[name]


def _static(signatures: Sequence[Signature | None]) -> list[Signature]:
    if not signatures or None in signatures:
        raise BadInput("the shape of its output depends on values that are not constants of the file")
    return [signature for signature in signatures if signature]


def _unknown(node: NodeProto) -> BadInput:
    return BadInput(f"the operator {node.op_type} is not supported; --skip {node.op_type} leaves it out")
