"""What a user asks of a language model, checked: the formats, the lengths, and whether it fits the chips."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from math import ceil, prod

from meshloom.errors import BadInput, Refused, suggest
from meshloom.frontend.llm.architecture import Architecture
from meshloom.frontend.llm.blocks import ModelFormats
from meshloom.frontend.llm.padding import evened
from meshloom.frontend.llm.weight_shapes import (
    SHARDED,
    WeightShapes,
    attention_shapes,
    head_shapes,
    network_shapes,
    table_shapes,
)
from meshloom.ir.precision import Precision, precision_named
from meshloom.ir.rounding import ceil_div
from meshloom.report.words import size
from meshloom.target.families import AnyTarget
from meshloom.target.system import MAX_CHIPS
from meshloom.target.tensix import TILE

MAX_CONTEXT = 2**22
MAX_BATCH = 2**14
MAX_CHUNK = 2048
"""The most tokens of a prompt that go through the layers together."""


@dataclass(frozen=True)
class ModelRequest:
    """`batch` users each give a `prompt` of so many tokens, and get `generate` more."""

    model: Architecture
    target: AnyTarget
    formats: ModelFormats
    chips: int
    pipeline: int
    batch: int
    prompt: int
    generate: int

    @property
    def stage_chips(self) -> int:
        return self.chips // self.pipeline

    @property
    def context(self) -> int:
        return self.prompt + self.generate

    @property
    def chunk(self) -> int:
        """A long prompt is cut into equal chunks of whole tiles."""
        chunks = ceil_div(self.prompt, MAX_CHUNK)
        return self.prompt if chunks == 1 else ceil_div(self.prompt, TILE * chunks) * TILE

    def weight_bytes(self, chips: int = 1, pipeline: int = 1, experts: int | None = None) -> int:
        """On the fullest of `chips` x `pipeline` chips. With `experts`, only what a step reads, if so many work."""
        model, sizes = self.model, evened(self.model, chips)

        def held(shapes: WeightShapes) -> float:
            own = {name: prod(shape) * self.formats.of(name).bytes for name, shape in shapes.items()}
            return sum(own.pop(name, 0) for name in SHARDED) / chips + sum(own.values())

        networks = max(1, model.experts if experts is None else experts)
        layer = held(attention_shapes(model, sizes)) + networks * held(network_shapes(model, sizes))
        tables = table_shapes(model, sizes)
        if model.tied and chips == pipeline == 1:
            del tables["table"]
        head, table = held(head_shapes(model, sizes)), held(tables)
        ends = head if experts is not None else head + table if pipeline == 1 else max(head, table)
        return ceil(ceil_div(model.layers, pipeline) * layer + ends)

    def kv_bytes(self, chips: int = 1, pipeline: int = 1, context: float | None = None) -> int:
        """Likewise. A layer with a window gives back the rows that have left it."""
        rows = [min(context or self.context, window or self.context) for window in self.model.windows]
        fullest = max(sum(rows[stage.start : stage.stop]) for stage in stages(self.model.layers, pipeline))
        row = 2 * evened(self.model, chips).kv_heads * self.model.head_width * self.formats.kv.bytes / chips
        return ceil(self.batch * row * fullest)

    def working_experts(self, rows: int) -> int:
        """Tokens are taken to spread over as many as they can. A layer without experts has one network."""
        return max(1, min(self.model.experts, rows * self.model.chosen))

    def waiting(self, microbatches: int, layers: float, head: float) -> float:
        """How long a step waits for the pipeline's slowest stage, if each microbatch takes so long in the layers and
        in the head."""
        times = [layers * len(stage) / self.model.layers for stage in stages(self.model.layers, self.pipeline)]
        return max(0, microbatches * max(*times, times[-1] + head) - layers - head)

    def microbatch_size(self) -> int:
        """The users that go through a pipeline together. Smaller microbatches keep more stages busy, but each
        reads the weights anew. The size is the best by the chip's peak rates."""
        model, target = self.model, self.target
        gmacs = target.peak_macs(self.formats.activations) * target.sustained_ghz
        head_bytes = model.vocabulary * model.hidden * self.formats.weights.bytes
        # The time of a user's multiply-adds, as a share of the time to read their weights.
        multiplying = target.dram.gbps / self.formats.weights.bytes / gmacs

        def step(users: int) -> float:
            read, used = (self.weight_bytes(experts=self.working_experts(each)) - head_bytes for each in (users, 1))
            layers = read + users * (used * multiplying + self.kv_bytes() / self.batch)
            head = head_bytes * (1 + users * multiplying)
            return layers + head + self.waiting(ceil_div(self.batch, users), layers, head)

        return min((ceil_div(self.batch, count) for count in range(self.pipeline, 0, -1)), key=step)

    def fits(self) -> bool:
        return not self._room or self._chip_bytes() <= self._room

    @property
    def _room(self) -> int | None:
        """The bytes of a chip's DRAM, where the target gives them."""
        return getattr(self.target.dram, "bytes", None)

    def _chip_bytes(self) -> int:
        """With a chunk's activations, of which the widest are alive three at a time."""
        shares = self.stage_chips, self.pipeline
        widest = max(self.model.hidden, self.model.intermediate // self.stage_chips)
        activations = 3 * max(self.chunk, self.batch) * widest * self.formats.activations.bytes
        return self.weight_bytes(*shares) + self.kv_bytes(*shares) + ceil(activations)

    def check(self) -> None:
        for name, limit in (("batch", MAX_BATCH), ("prompt", MAX_CONTEXT), ("generate", MAX_CONTEXT)):
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise BadInput(f"--{name} must be a whole number from 1 to {limit:,}, not {value!r}", field=name)
        model, target = self.model, self.target
        if not model.rotary and self.context - 1 > model.positions:
            raise BadInput(f"{model.name} has {model.positions:,} positions, and not {self.context:,}", field="prompt")
        if self.pipeline > model.layers:
            raise BadInput(
                f"{model.name} has {model.layers} layers, too few for {self.pipeline} stages", field="pipeline"
            )
        if not self.fits():
            tier, room = target.dram.tier.upper(), self._room  # type: ignore[union-attr]
            raise Refused(
                f"{model.name} has {size(self.weight_bytes())} of weights and {size(self.kv_bytes())} of cache. A chip "
                f"would hold {self._chip_bytes():,} bytes, and {target.name} has {room:,} in its {tier}. "
                + self._advice(),
                [f"{tier} bytes: {self._chip_bytes()} > {room}"],
            )

    def _advice(self) -> str:
        if cures := list(self._cures()):
            return f"It fits with {' or with '.join(cures)}"
        least, lower = replace(self, batch=1, prompt=1, generate=1), "Lower --batch, --prompt or --generate"
        if least.fits():
            return lower
        if cures := list(least._cures()):
            return f"{lower}; the weights alone need {' or '.join(cures)}"
        return "The weights alone are too large"

    def _cures(self) -> Iterator[str]:
        counts = range(self.chips + self.pipeline, MAX_CHIPS + 1, self.pipeline) if self.target.interconnect else ()
        if fewest := next((chips for chips in counts if replace(self, chips=chips).fits()), None):
            yield f"--chips {fewest}"
        elif self.target.interconnect:
            deeper = (
                replace(self, chips=chips, pipeline=pipeline)
                for chips in range(2, MAX_CHIPS + 1)
                for pipeline in range(2, min(self.model.layers, chips) + 1)
                if not chips % pipeline
            )
            if fitting := next(filter(ModelRequest.fits, deeper), None):
                yield f"--chips {fitting.chips} --pipeline {fitting.pipeline}"
        floats = sorted((each for each in self.target.precisions if each.is_float), key=lambda each: -each.bytes)
        for each in floats:
            if replace(self, formats=model_formats(each, self.target)).fits():
                yield f"--dtype {each}"
                return


def stages(layers: int, pipeline: int) -> list[range]:
    """The layers of each stage. The first stages take those that are left over, since the last has the head."""
    fewest, longer = divmod(layers, pipeline)
    return [range(*ends) for ends in pairwise(stage * fewest + min(stage, longer) for stage in range(pipeline + 1))]


def model_formats(dtype: str | Mapping[str, str] | None, target: AnyTarget) -> ModelFormats:
    """bf16 where the target multiplies it. One format is for all, but activations keep at least 16 bits."""
    usual = Precision.Bf16 if Precision.Bf16 in target.precisions else target.usual_precision
    if isinstance(dtype, str):
        narrow = precision_named(dtype, "dtype").bits < 16
        dtype = {"weights": dtype, "kv": dtype, "activations": usual if narrow else dtype}
    given = {name.lower(): precision_named(value, "dtype") for name, value in (dtype or {}).items()}
    for name, precision in given.items():
        if name not in ModelFormats._fields:
            raise BadInput(f"--dtype has no part '{name}'; {suggest(name, ModelFormats._fields)}", field="dtype")
        if not precision.is_float:
            raise BadInput(f"a language model runs in float formats, and not in {precision}", field="dtype")
        if precision not in target.precisions:
            raise Refused(f"{target.name} does not multiply {precision}", [f"Precision({precision.name})"])
    activations = given.get("activations", usual)
    weights = given.get("weights", activations)
    return ModelFormats(
        weights, given.get("gate_up", weights), given.get("down", weights), given.get("kv", activations), activations
    )
