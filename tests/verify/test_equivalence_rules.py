"""Each rule on cells, tiles and views, broken on its own, and the message that names it."""

import pytest
from msgspec.structs import replace
from support.kernels import computes
from support.proofs import shape, spoiled

from meshloom.design.access import Affine
from meshloom.design.cells import Carry, Cell, Compute, Count, Fold, Immediate, Input, Read, Repeat, Share, View, Write
from meshloom.design.design import Phase
from meshloom.target.base import FuncUnit
from meshloom.verify import certify


def moved(address, by=1):
    return Affine(address.const + by, address.terms)


def narrower_window(phase):
    name, layout = next((name, layout) for name, layout in phase.windows.items() if layout.offset)
    ((digit,),) = layout.axes
    return {"windows": phase.windows | {name: replace(layout, axes=((replace(digit, size=digit.size - 1),),))}}


def wider_window(phase):
    name, layout = next((name, layout) for name, layout in phase.windows.items() if name.endswith(".out"))
    rows, (columns,) = layout.axes
    return {"windows": phase.windows | {name: replace(layout, axes=(rows, (replace(columns, size=9),)))}}


def is_stamp(carry):
    return carry.role == "stamp"


# fmt: off
BROKEN = [
    ("recurrence", Count, lambda loop: {"ii": loop.ii - 1}, None, "the next value of 's' is due"),
    ("recurrence", Carry, lambda _: {"accumulates": True}, None, "not accumulated by one stage"),
    ("recurrence", Cell, lambda cell: {"stage": 0, "time": cell.time - cell.stage},
     lambda cell: cell.stage, "two operations"),
    ("recurrence", Cell, lambda cell: {"time": cell.time + 1}, None, "do not pass through it together"),
    ("recurrence", Compute, lambda op: {"latency": op.latency - 1}, None, "before its work has landed"),
    ("recurrence", Count, lambda _: {"lanes": 2}, None, "'s' is no reduction"),
    ("recurrence", Compute, lambda _: {"outputs": ()}, None, "the design has no output"),
    ("while", Repeat, lambda loop: {"ii": loop.ii - 1}, None, "is due in cycle"),
    ("through memory", Count, lambda loop: {"ii": loop.ii - 1}, None, "may overtake"),
    ("through memory", Count, lambda _: {"lanes": 2}, None, "two of its iterations may meet in 'x'"),
    ("in place", Count, lambda _: {"lanes": 64}, None, "has 64 lanes"),
    ("in place", Read, lambda load: {"time": load.time + 1}, None, "is due in cycle"),
    ("in place", Input, lambda _: {"word": 7}, None, "no value reaches word 7"),
    ("in place", View, lambda view: {"origin": (moved(view.origin[0], -1),)}, None, "may fall outside"),
    ("in place", View, lambda view: {"slot": moved(view.slot)}, None, "holds no token"),
    ("in place", Phase, narrower_window, None, "outside the window that is written back"),
    ("line buffer", Phase, wider_window, None, "neither filled nor stored"),
    ("line buffer", View, lambda view: {"origin": (moved(view.origin[0]), view.origin[1])},
     lambda view: view.slots > 1, "not filled with the elements"),
    ("fused", Write, lambda _: {"guard": Immediate(0)}, None, "is never filled"),
    ("float sum", Share, lambda share: {"chunk": moved(share.chunk)},
     lambda share: not share.chunk.const, "is run 0 times"),
    ("sum", Share, lambda share: {"every": share.every + 1}, None, "each chunk of their loop once"),
    ("sum", Fold, lambda _: {"lanes": 2}, None, "equivalence"),
    ("sum", Carry, lambda _: {"init": Immediate(1)}, None, "'s' is no reduction"),
    ("last value", Carry, lambda _: {"init": Immediate(5)}, is_stamp, "is no reduction"),
    ("argmin", Fold, lambda _: {"op": "max"}, lambda fold: fold.op == "min", "equivalence"),
]
# fmt: on


@pytest.mark.parametrize(("name", "kind", "change", "where", "message"), BROKEN, ids=[case[-1] for case in BROKEN])
def test_a_broken_rule_is_named(name, kind, change, where, message):
    everywhere = kind is not Cell
    certificate = certify(spoiled(shape(name)[0], kind, change, where or (lambda _: True), everywhere))
    assert not certificate.rechecked
    assert message in certificate.failures[0]


@pytest.mark.parametrize(
    ("name", "table", "field", "value", "message"),
    [
        ("recurrence", "pcu", "stages", 4, "stages, and has 4"),
        ("argmin", "pcu", "registers", 1, "registers after stage"),
        ("in place", "pmu", "stages", 9, "is due in cycle"),
        ("recurrence", "funcs", "Rem", FuncUnit(4, 50), "takes 50 cycles a trip"),
    ],
)
def test_the_budgets_are_the_targets(name, table, field, value, message):
    design, _ = shape(name)
    old = getattr(design.target, table)
    new = old | {field: value} if isinstance(old, dict) else replace(old, **{field: value})
    assert message in certify(replace(design, target=replace(design.target, **{table: new}))).failures[0]


def test_operands_do_not_stream_on_the_scalar_network():
    design, _ = shape("histogram")
    (phase,) = design.phases
    (compute,) = computes(phase)
    send = next(each for each in compute.sends if each.network == "vector" and phase.units[each.unit].kind == "pmu")
    net = next(
        net for net in phase.nets if (net.network, net.root.unit, net.root.port) == ("vector", send.unit, send.port)
    )
    root, (leaf,) = replace(net.root, port=3), net.leaves
    design = spoiled(
        design,
        type(net),
        lambda _: {"network": "scalar", "root": root, "leaves": (replace(leaf, port=3),)},
        lambda each: each is net,
    )
    design = spoiled(design, type(send), lambda _: {"network": "scalar", "port": 3}, lambda each: each == send)
    words = {Input("vector", leaf.port, word): Input("scalar", 3, word) for word in range(len(send.values))}
    design = spoiled(
        design,
        Cell,
        lambda cell: {"args": tuple(words.get(arg, arg) for arg in cell.args)},
        lambda cell: cell.unit == leaf.unit,
        everywhere=True,
    )
    assert "streams on the scalar network" in certify(design).failures[0]
