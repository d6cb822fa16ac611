"""A language model as the workload of a sweep."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.errors import BadInput, flag_of
from meshloom.frontend.llm.architecture import Architecture
from meshloom.report.language_model import SHOWN
from meshloom.report.sweep import by_part
from meshloom.sweeps.resources import resources
from meshloom.target.families import AnyTarget

MODEL_OPTIONS = ("prompt", "generate", "as_vendor")
_TAKEN = (*MODEL_OPTIONS, "batch", "dtype", "chips", "pipeline", "minimize", "seed")


class ModelJob(NamedTuple):
    """Stands where a `jobs.Job` does. `formats` has the batch and the formats."""

    workload: Architecture
    formats: Mapping[str, Any]
    sources: tuple[Path, ...]
    args: Mapping[str, Any] = {}


def is_model(workload: Any) -> bool:
    """A saved design is never swept, so any JSON file is taken for a model's."""
    named = isinstance(workload, str | Path)
    return named and (Path(workload).suffix.lower() in (".json", ".gguf") or Path(workload).is_dir())


def read_model(path: Path, keywords: Mapping[str, Any]) -> ModelJob:
    from meshloom.frontend.llm import read_architecture

    try:
        return ModelJob(read_architecture(path), keywords, (path,))
    except BadInput as error:
        if "no 'model_type'" in error.message:
            error.message += ". A saved design has its target and its schedule; sweep its source"
        raise


def check_keywords(names: Mapping[str, Any], of_model: bool) -> None:
    for name in names:
        applies = name in _TAKEN if of_model else name not in MODEL_OPTIONS
        if not applies:
            kind = "a language model" if of_model else "anything but a language model"
            raise BadInput(f"{flag_of(name)} does not apply to {kind}", field=name)


def model_figures(job: ModelJob, target: AnyTarget, options: Mapping[str, Any]) -> dict[str, Any]:
    """Time, traffic and energy are those of a step of decoding."""
    from meshloom.language_models import llm

    result = llm(job.workload, target, **job.formats, **options)
    row, blocks = result.llm, result.rows
    step_us = 1e6 / row.tokens_per_s_per_user
    return {
        "time_us": step_us,
        "modeled_cycles": target.cycles_in(step_us),
        "dram_bytes": row.dram_bytes_per_step,
        **resources(blocks, target, row.chips),
        "proved": all(block.certificate for block in blocks),
        "limited_by": row.decode_limited_by,
        "notes": " ".join((f"Shown: {SHOWN[row.shown]}.", *row.notes)),
        "energy_uj": row.joules_per_token and row.joules_per_token * row.batch * 1e6,
        "power_w": row.joules_per_token and row.joules_per_token * row.tokens_per_s,
        "area_mm2": blocks[0].area_mm2,
        **by_part(blocks[0].area, "mm2"),
        **{
            name: getattr(row, name)
            for name in ("ttft_ms", "tokens_per_s_per_user", "tokens_per_s", "joules_per_token")
        },
    }
