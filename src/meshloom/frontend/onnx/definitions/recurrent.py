"""RNN, GRU and LSTM, unrolled over time. One product takes the inputs of all the steps; each step adds its state's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.onnx.call import Unsupported
from meshloom.frontend.onnx.definitions.writer import FunctionWriter, OperatorDefinition

MAX_SEQUENCE = 4096
USUAL_ACTIVATIONS = {"RNN": [b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "LSTM": [b"Sigmoid", b"Tanh", b"Tanh"]}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
PLAIN = {name.lower().encode(): name for name in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")}


class _Direction(NamedTuple):
    """`recurrence` is [hidden, gates x hidden]. `bias` is the recurrence's where it is not already in the inputs."""

    recurrence: str
    bias: str
    peepholes: Sequence[str]
    activations: Sequence[str]
    clipped: Callable[[str], str]
    hidden: int


def _layer(f: FunctionWriter) -> list[str]:
    x, weights, recurrences, biases, lengths, *rest = f.inputs(3, 8 if f.op == "LSTM" else 6)
    starts, peepholes = (rest[:2], rest[2]) if f.op == "LSTM" else (rest, "")
    batch_first, way = f.attribute("layout", 0), f.attribute("direction", b"forward")
    steps, batch = f.shape(x, 3)[1::-1] if batch_first else f.shape(x, 3)[:2]
    directions, width, hidden = f.shape(recurrences, 3)
    expected = GATES[f.op] * hidden, hidden, 1 + (way == b"bidirectional")
    if (width, f.attribute("hidden_size", hidden), directions) != expected:
        raise BadInput(f"its recurrent weights of shape {list(f.shape(recurrences))} do not fit its attributes")
    if not 0 < steps <= MAX_SEQUENCE:
        raise BadInput(f"it has {steps:,} steps; from 1 to {MAX_SEQUENCE:,} are read")
    f.refuse(input_forget=0)
    f.ignore("activation_alpha", "activation_beta")
    activations, limit = _activations(f, directions), f.attribute("clip", 0.0)
    late = f.op == "GRU" and f.attribute("linear_before_reset", 0)
    cell = _gru_linear_first if late else _CELLS[f.op]
    if batch_first:
        x, *starts = (each and f.Transpose(each, perm=[1, 0, 2]) for each in (x, *starts))
    sequences, finals = [], []
    for side in range(directions):
        own, recurrent = f.several("Split", 2, f.Gather(biases, side), num_outputs=2) if biases else ("", "")
        own = own if late or not own else f.Add(own, recurrent)
        inputs = f.plus(f.MatMul(x, f.Transpose(f.Gather(weights, side))), own)
        direction = _Direction(
            f.Transpose(f.Gather(recurrences, side)),
            recurrent if late else "",
            f.several("Split", 3, f.Gather(peepholes, side), num_outputs=3) if peepholes else ("", "", ""),
            activations[side],
            lambda each: f.Clip(each, -limit, limit) if limit else each,
            hidden,
        )
        state = [f.Gather(start, side) if start else f.ConstantOfShape([batch, hidden]) for start in starts]
        outputs = [""] * steps
        for step in range(steps)[:: -1 if side or way == b"reverse" else 1]:
            new = cell(f, direction, f.Gather(inputs, step), *state)
            if lengths:
                running = f.Less(np.int32(step), f.Unsqueeze(lengths, [1]))
                state = [f.Where(running, *pair) for pair in zip(new, state, strict=True)]
                outputs[step] = f.Where(running, new[0], 0.0)
            else:
                state, outputs[step] = new, new[0]
        sequences.append(_stacked(f, outputs, 0))
        finals.append(state)
    sequence = _stacked(f, sequences, 1)
    last = [_stacked(f, each, int(bool(batch_first))) for each in zip(*finals, strict=True)]
    return [f.Transpose(sequence, perm=[2, 0, 1, 3]) if batch_first else sequence, *last]


def _activations(f: FunctionWriter, directions: int) -> list[list[str]]:
    each = len(USUAL_ACTIVATIONS[f.op])
    names = [name.lower() for name in f.attribute("activations", USUAL_ACTIVATIONS[f.op] * directions)]
    if len(names) < each * directions:
        raise BadInput(f"it needs {each * directions} activations")
    if not PLAIN.keys() >= set(names):
        raise Unsupported("an activation with parameters")
    return [[PLAIN[name] for name in names[side * each : (side + 1) * each]] for side in range(directions)]


def _stacked(f: FunctionWriter, parts: Sequence[str], axis: int) -> str:
    return f.Concat(*(f.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def _gate(f: FunctionWriter, direction: _Direction, activation: int, x: str) -> str:
    return f.node(direction.activations[activation], direction.clipped(x))


def _rnn(f: FunctionWriter, direction: _Direction, x: str, h: str) -> list[str]:
    return [_gate(f, direction, 0, f.Add(f.MatMul(h, direction.recurrence), x))]


def _gru(f: FunctionWriter, direction: _Direction, x: str, h: str) -> list[str]:
    sizes = [2 * direction.hidden, direction.hidden]
    (x_gates, x_new), (r_gates, r_new) = (
        f.several("Split", 2, each, sizes, axis=1) for each in (x, direction.recurrence)
    )
    gates = _gate(f, direction, 0, f.Add(f.MatMul(h, r_gates), x_gates))
    update, reset = f.several("Split", 2, gates, axis=1, num_outputs=2)
    return _blended(f, update, h, _gate(f, direction, 1, f.Add(f.MatMul(f.Mul(reset, h), r_new), x_new)))


def _gru_linear_first(f: FunctionWriter, direction: _Direction, x: str, h: str) -> list[str]:
    recurrent = f.plus(f.MatMul(h, direction.recurrence), direction.bias)
    xs, hs = (f.several("Split", 3, each, axis=1, num_outputs=3) for each in (x, recurrent))
    update, reset = (_gate(f, direction, 0, f.Add(xs[gate], hs[gate])) for gate in range(2))
    return _blended(f, update, h, _gate(f, direction, 1, f.Add(f.Mul(reset, hs[2]), xs[2])))


def _blended(f: FunctionWriter, share: str, old: str, new: str) -> list[str]:
    return [f.Add(f.Mul(f.Sub(old, new), share), new)]


def _lstm(f: FunctionWriter, direction: _Direction, x: str, h: str, c: str) -> list[str]:
    """The gates are in the order input, output, forget, cell."""
    gates = f.several("Split", 4, f.Add(f.MatMul(h, direction.recurrence), x), axis=1, num_outputs=4)

    def gate(number: int, cell: str) -> str:
        peephole = direction.peepholes[number]
        return _gate(f, direction, 0, f.plus(gates[number], peephole and f.Mul(peephole, cell)))

    c = f.Add(f.Mul(gate(2, c), c), f.Mul(gate(0, c), _gate(f, direction, 1, gates[3])))
    return [f.Mul(gate(1, c), f.node(direction.activations[2], c)), c]


_CELLS: dict[str, Callable[..., list[str]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}
DEFINITIONS: dict[str, OperatorDefinition] = dict.fromkeys(_CELLS, _layer)
