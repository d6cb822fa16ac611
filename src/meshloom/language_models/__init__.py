"""Language models on one chip or many: the time of the first token and of each later one, and the tokens themselves."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import index
from pathlib import Path
from typing import Any

from msgspec import structs

from meshloom import progress
from meshloom.errors import BadInput, Refused
from meshloom.frontend.llm import read_architecture
from meshloom.frontend.llm.architecture import Architecture
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options
from meshloom.jobs import DEFAULT_TARGET, make_options
from meshloom.language_models.request import ModelRequest, model_formats
from meshloom.language_models.result import ModelResult
from meshloom.language_models.steps import ModelDesigns
from meshloom.pipeline.families import family
from meshloom.pipeline.graphs.chips import check_chips
from meshloom.pipeline.objective import Spending
from meshloom.target.base import Target
from meshloom.target.load import load_target

DEFAULT_LENGTH = 128


def llm(
    model: str | Path | Architecture,
    target: str | Path | Target | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    chips: int | None = None,
    pipeline: int | None = None,
    batch: int | None = None,
    prompt: int | None = None,
    generate: int | None = None,
    dtype: str | Mapping[str, str] | None = None,
    as_vendor: bool = False,
    simulate: bool = False,
    ids: Sequence[int] | None = None,
    minimize: str | None = None,
    seed: int | None = None,
) -> ModelResult:
    """Maps, proves and times a language model, for `batch` users who each give `prompt` tokens and get `generate`.

    With `simulate`, the designs also decode greedily from the tokens `ids`, on the weights in the model's folder.
    """
    shape = model if isinstance(model, Architecture) else read_architecture(Path(model))
    chip = load_target(DEFAULT_TARGET if target is None else target, set)
    if Graph not in family(chip).takes:
        raise Refused(f"{chip.name} runs loops, and no language model", ["Workload(Graph)"])
    if as_vendor and not chip.runtime:
        raise Refused(
            f"{chip.name} has no [runtime] table, so its vendor's limits are unknown", ["Option(--as-vendor)"]
        )
    options = make_options({"chips": chips, "pipeline": pipeline, "minimize": minimize, "seed": seed})
    check_chips(chip, options)
    tokens = _tokens(ids, shape, simulate, prompt, batch)
    lengths = (DEFAULT_LENGTH if each is None else each for each in (len(tokens) or prompt, generate))
    formats, users = model_formats(dtype, chip), 1 if batch is None else batch
    request = ModelRequest(shape, chip, formats, options.chips, options.pipeline, users, *lengths)
    request.check()
    checkpoint = _checkpoint(model, request) if simulate else None
    with progress.step(f"mapping {shape.name} onto {chip.name}"):
        result = _preferred(request, options, as_vendor)
    if checkpoint:
        from meshloom.language_models.generation import Generator

        generator = Generator(result.designs, checkpoint)
        generated = generator.generate(tokens)
        result = replace(result, generated=generated, logits=generator.logits, simulated_cycles=generator.cycles)
    return result if isinstance(model, Architecture) else result.made_from((Path(model),))


def _preferred(request: ModelRequest, options: Options, as_vendor: bool) -> ModelResult:
    """Thriftier blocks are kept only if a token of decoding gains by them."""
    found = ModelResult(ModelDesigns(request, options), as_vendor)
    if options.minimize == "time":
        return found
    fastest = ModelResult(ModelDesigns(request, structs.replace(options, minimize="time")), as_vendor)
    usual, spent = (Spending(each.llm.joules_per_token or 0, 1 / each.llm.tokens_per_s) for each in (fastest, found))
    return found if spent.improves(usual, options.minimize) else fastest


def _tokens(ids: Any, model: Architecture, simulate: bool, prompt: int | None, batch: int | None) -> list[int]:
    try:
        tokens = [index(each) for each in (() if ids is None else ids)]
    except TypeError:
        raise BadInput("--ids are whole numbers, such as 5,17,3", field="ids") from None
    if simulate and not tokens:
        raise BadInput("--simulate needs the prompt's tokens, such as --ids 5,17,3", field="ids")
    if simulate and batch not in (None, 1):
        raise BadInput("--simulate decodes one sequence, so --batch must be 1", field="batch")
    if tokens and prompt not in (None, len(tokens)):
        raise BadInput(f"--prompt is {prompt}, but --ids has {len(tokens)} tokens", field="prompt")
    for token in tokens:
        if not 0 <= token < model.vocabulary:
            raise BadInput(f"{model.name} has the tokens 0 to {model.vocabulary - 1}, and not {token}", field="ids")
    return tokens


def _checkpoint(model: str | Path | Architecture, request: ModelRequest) -> Any:
    from meshloom.frontend.llm.padding import evened
    from meshloom.frontend.llm.weights import Checkpoint

    path = Path(request.model.name if isinstance(model, Architecture) else model)
    folder = path.parent if path.name == "config.json" else path
    return Checkpoint(folder, request.model, evened(request.model, request.stage_chips))
