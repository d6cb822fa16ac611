"""Drafts as layers. Each stores only what a later one reads."""

from collections.abc import Collection, Iterable
from dataclasses import replace as replace_fields
from math import prod
from typing import Literal

from msgspec.structs import replace

from meshloom.frontend.nests.draft import Argument, Draft, Read
from meshloom.frontend.nests.kernels import kernel
from meshloom.frontend.onnx.fusion import Fuser
from meshloom.ir import views
from meshloom.ir.gemm import Gemm, Operand, Step
from meshloom.ir.layout import Layout
from meshloom.ir.network import Layer


def assemble(fuser: Fuser, wanted: Iterable[str]) -> tuple[Layer, ...]:
    """The layers that make the tensors `wanted`. A product is kept even if nothing reads it: it is the model's work."""
    stored, layers = set(wanted), list[Layer]()
    for draft in reversed(fuser.drafts):
        own = {name for name in draft.operators if name in stored}
        if draft.factors:
            made = _product_layers(fuser, draft, own or {next(iter(draft.works))})
        else:
            made = [kernel(fuser.tensors, draft, own, _operators(draft, draft.needed(own) | own))] if own else []
        layers += reversed(made)
        stored.update(tensor for layer in made for tensor in layer.reads.values())
    return tuple(reversed(layers))


def _product_layers(fuser: Fuser, draft: Draft, stored: set[str]) -> list[Layer]:
    needed = draft.needed(stored)
    values = [name for name in draft.works if name in needed]
    cut = next(
        name
        for place, name in reversed(list(enumerate(values)))
        if fuser.kinds[name] == "float" and not _bypassed(draft, values, place, stored)
    )
    product, *rest = _cut(fuser, draft, cut, stored)
    if cut != values[0]:
        product = replace_fields(product, unfused=tuple(_cut(fuser, draft, values[0], {cut})))
    return [product, *rest]


def _bypassed(draft: Draft, values: list[str], place: int, stored: set[str]) -> bool:
    """Whether a value before the one at `place` is needed after it."""
    later = {arg for name in values[place + 1 :] for arg in draft.works[name].args}
    return any(name in stored or name in later for name in values[:place])


def _cut(fuser: Fuser, draft: Draft, cut: str, stored: set[str]) -> list[Layer]:
    """A product that stores the value `cut`, and a kernel for any others."""
    product = _product(fuser, draft, cut)
    if stored == {cut}:
        return [product]
    names = list(draft.works)
    works = {name: draft.works[name] for name in names[names.index(cut) + 1 :]}
    reads = draft.reads | {cut: Read(Layout(cut, (draft.works[cut].walk,)))}
    tail = Draft(f"{draft.name} (epilogue)", draft.size, reads=reads, works=works, operators=draft.operators)
    return [product, kernel(fuser.tensors, tail, stored - {cut}, _operators(draft, tail.needed(stored) - {cut}))]


def _product(fuser: Fuser, draft: Draft, result: str) -> Layer:
    assert draft.factors
    needed = draft.needed([result])
    shape = draft.product_shape
    layouts = dict(zip("AB", draft.factors, strict=True))
    names: dict[Argument, Argument] = {}
    for name, read in draft.reads.items():
        if name in needed:
            names[name] = operand = f"x{len(names)}"
            layouts[operand] = views.with_axes(read.view, views.split(read.view.axes[0], shape) or ())
    steps: list[Step] = []
    for name, work in draft.works.items():
        args = tuple(names.get(arg, arg) for arg in work.args)
        if work.op in ("product", "copy"):
            names[name] = args[0] if args else "product"
        elif name in needed:
            names[name] = step = f"s{len(steps)}"
            steps.append(Step(step, work.op, args))
    layouts["C"] = Layout(result, tuple(views.split(draft.works[result].walk, shape) or ()))
    batch, m, n = shape
    gemm = Gemm(m, n, layouts["A"].shape[2], batch, steps=tuple(steps))
    gemm, layouts = _in_plain_words(gemm, layouts)
    operands = [
        Operand((fuser.sizes[view.tensor],), views.as_operand(view, name))
        for name, view in layouts.items()
        if not _is_stored_as(gemm, name, view, fuser.sizes[view.tensor])
    ]
    reads = {name: view.tensor for name, view in layouts.items() if name != "C"}
    gemm = replace(gemm, operands=tuple(operands))
    return Layer(
        draft.name, gemm, reads, {"C": result}, _operators(draft, needed), weights=_weights(fuser, *draft.factors)
    )


def _weights(fuser: Fuser, a: Layout, b: Layout) -> Literal["A", "B"] | None:
    """A B that the model takes as an input counts too, as in a model that was exported without its weights."""
    if fuser.is_weight(a) and not fuser.is_weight(b):
        return "A"
    return "B" if b.tensor in fuser.hosts else None


def _in_plain_words(gemm: Gemm, layouts: dict[str, Layout]) -> tuple[Gemm, dict[str, Layout]]:
    """Transposes, a bias and a ReLU as the options of those names, which every family takes."""
    a, b = (_same_walk(replace(gemm, transpose_a=True, transpose_b=True), name, layouts[name]) for name in "AB")
    gemm = replace(gemm, transpose_a=a and not _same_walk(gemm, "A", layouts["A"]))
    gemm = replace(gemm, transpose_b=b and not _same_walk(gemm, "B", layouts["B"]))
    steps = [(step.op, set(step.args)) for step in gemm.steps]
    bias = steps[:1] == [("fadd", {"product", "x0"})] and _same_walk(replace(gemm, bias=True), "bias", layouts["x0"])
    relu = steps[bias:] == [("fmax", {"s0" if bias else "product", 0.0})]
    if len(steps) != bias + relu:
        return gemm, layouts
    renamed = {"bias" if name == "x0" else name: view for name, view in layouts.items()}
    return replace(gemm, bias=bias, relu=relu, steps=()), renamed


def _same_walk(gemm: Gemm, name: str, view: Layout) -> bool:
    plain = gemm.storage[name].layout
    return replace(view, tensor=name) == views.with_axes(plain, plain.axes)


def _is_stored_as(gemm: Gemm, name: str, view: Layout, size: int) -> bool:
    """Whether the product's own storage for the operand is this view of a whole tensor."""
    return name in gemm.storage and _same_walk(gemm, name, view) and prod(gemm.storage[name].shape) == size


def _operators(draft: Draft, values: Collection[str]) -> tuple[str, ...]:
    nodes = {node for name, node in draft.operators.items() if name in values}
    return tuple(operator for _, operator in sorted(nodes))
