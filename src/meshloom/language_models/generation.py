"""Greedy decoding on the simulator. The host here only chooses addresses, and the largest logit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshloom import progress
from meshloom.analysis.masks import HIDING
from meshloom.errors import CheckFailed
from meshloom.frontend.llm import rotary
from meshloom.frontend.llm.weights import Checkpoint
from meshloom.ir.formats import Array
from meshloom.ir.graph import Graph
from meshloom.language_models.request import stages
from meshloom.language_models.steps import MappedBlock, ModelDesigns, ModelStep
from meshloom.sim.collectives import run_collective
from meshloom.sim.run import run


class Generator:
    """One user's run. `cycles` counts the simulated time so far."""

    def __init__(self, designs: ModelDesigns, checkpoint: Checkpoint) -> None:
        self.designs, self.checkpoint, self.request, self.cycles = designs, checkpoint, designs.request, 0
        model, rows = self.request.model, max(step.bound for step in (*designs.prefill, *designs.decode))
        shape = model.layers, rows, checkpoint.sizes.kv_heads * model.head_width
        self.logits: list[Array] = []
        self.cache = {name: np.zeros(shape, np.float32) for name in ("keys", "values")}

    def generate(self, prompt: Sequence[int]) -> list[int]:
        chunk, found = self.request.chunk, list[int]()
        with progress.step(f"simulating the prompt's {len(prompt)} tokens"):
            for start in range(0, len(prompt), chunk):
                x = self._forward(self.designs.prefill, prompt[start : start + chunk], start, len(prompt))
        found.append(self._pick(x))
        while len(found) < self.request.generate:
            with progress.step(f"simulating token {len(found) + 1} of {self.request.generate}"):
                context = len(tokens := [*prompt, *found])
                for start in range(0 if rotary.angles_change(self.request.model, context) else context - 1, context):
                    x = self._forward(self.designs.decode, tokens[start : start + 1], start, context)
                found.append(self._pick(x))
        return found

    def _pick(self, x: Array) -> int:
        logits = self._run(self.designs.first_head, {"normed": x})["logits"].reshape(-1)[
            : self.request.model.vocabulary
        ]
        if not np.isfinite(logits).all():
            raise CheckFailed("a logit is not finite: the model overflows these formats; try a wider --dtype")
        self.logits.append(logits)
        return int(logits.argmax())

    def _forward(self, steps: Sequence[ModelStep], ids: Sequence[int], start: int, context: int) -> Array:
        """The last token's normalised hidden state, with the angles for a sequence of `context` tokens. A short chunk
        is filled up with tokens that nothing sees."""
        model = self.request.model
        step = next(each for each in steps if start + each.tokens <= each.bound)
        stop, padded = start + step.tokens, np.resize(np.asarray(ids, np.int32), step.tokens)
        positions = np.minimum(np.arange(start, stop), start + len(ids) - 1)
        known: dict[str, Any] = {"ids": padded}
        known |= {"x": np.zeros((step.tokens, model.hidden)), "affinities": np.zeros((step.tokens, model.experts))}
        if model.rotary:
            known |= rotary.tables(model, positions, context)
        else:
            known["places"] = self.checkpoint.weight("places")[positions]
        known |= self._run(step.embedding, known)
        openers = [stage.start for stage in stages(model.layers, self.request.pipeline)[1:]]
        for layer, window in enumerate(model.windows):
            if step.send and layer in openers:
                sent = np.concatenate([known["x"], known["normed"]], axis=None)
                arrived, cycles, _ = run_collective(step.send.design, [sent] * self.request.stage_chips)
                (known["x"], known["normed"]), self.cycles = np.split(arrived[0], 2), self.cycles + cycles
            known |= self._run(step.projection, known, layer)
            capacity = _tensor_shape(step.attention[window], "keys")[1]
            first = max(0, stop - capacity)
            for name, rows in self.cache.items():
                rows[layer, start:stop] = known[name].reshape(step.tokens, -1)
                known[name] = rows[layer, first : first + capacity]
            known |= {"start": start - first, "mask": np.where(np.arange(first, first + capacity) < stop, 0, HIDING)}
            known |= self._run(step.attention[window], known, layer)
            if step.experts:
                known |= self._experts(step, known, layer)
        last: Array = known["normed"].reshape(step.tokens, -1)[len(ids) - 1]
        return last

    def _experts(self, step: ModelStep, known: Mapping[str, Any], layer: int) -> dict[str, Array]:
        """Each expert runs as often as it takes for the tokens that chose it."""
        assert step.experts
        (load, expert, mixture), model = step.experts, self.request.model
        chosen = known["gates"].reshape(step.tokens, model.experts) >= 0
        answers, slots, used = np.zeros((load.slots, model.hidden), np.float32), np.zeros(chosen.shape, np.int32), 0
        for number, tokens in enumerate(map(np.flatnonzero, chosen.T)):
            for routed in (tokens[at : at + load.share] for at in range(0, len(tokens), load.share)):
                given = {"normed": known["normed"], "routed": np.resize(routed, load.share)}
                answers[used : used + load.share] = self._run(expert, given, layer, number)["answers"].reshape(
                    load.share, -1
                )
                slots[routed, number], used = used + np.arange(len(routed)), used + load.share
        return self._run(
            mixture, {**known, "answers": answers, "slots": slots[chosen], "picks": np.flatnonzero(chosen)}, layer
        )

    def _run(self, block: MappedBlock, known: Mapping[str, Any], *place: int) -> dict[str, Array]:
        graph = block.design.workload
        assert isinstance(graph, Graph)
        weights = {each.name: self.checkpoint.weight(each.name, *place) for each in graph.tensors if each.weight}
        done = run(block.design, {**known, **weights})
        self.cycles += done.cycles + self.request.target.reconfigure_cycles
        return {name: done.outputs[tensor] for name, tensor in block.outputs.items()}


def _tensor_shape(block: MappedBlock, name: str) -> tuple[int, ...]:
    assert isinstance(block.design.workload, Graph)
    return next(tensor.shape for tensor in block.design.workload.tensors if tensor.name == name)
