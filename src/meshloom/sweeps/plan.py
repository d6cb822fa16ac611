"""A sweep's plan: all that decides its points, read and checked before the first is mapped."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import msgspec
import numpy as np

from meshloom import jobs, progress
from meshloom.design.design import Design
from meshloom.errors import BadInput, suggest
from meshloom.ir.network import Network
from meshloom.jobs import LOADING
from meshloom.report.sweep import Setting
from meshloom.sweeps.axes import KEYWORDS, SweepAxis, axis, listed
from meshloom.sweeps.models import MODEL_OPTIONS, ModelJob, check_keywords, is_model, read_model
from meshloom.target.base import Target
from meshloom.target.families import AnyTarget
from meshloom.target.load import load_target, preset_names

OPTIONAL_TABLES = ("energy", "area", "interconnect", "runtime")
MAX_TRIES = 64
"""A value is bad input if it is invalid in this many points, drawn from those that have it."""

TargetName = str | Path | Target
SweptJob = jobs.Job | ModelJob
Combination = tuple[int, ...]
"""The number of a value on each axis."""


class PointRequest(NamedTuple):
    job: SweptJob
    target: AnyTarget
    options: dict[str, Any]


@dataclass(frozen=True)
class SweepPlan:
    """It needs no file, so it can be sent to another machine.

    `loaded` has the workload, or what is wrong with it, for each combination on the axes that change it.
    """

    id: str
    axes: tuple[SweepAxis, ...]
    targets: tuple[AnyTarget, ...]
    changes: dict[str, Any]
    keywords: dict[str, Any]
    loaded: dict[Combination, SweptJob | BadInput]

    @property
    def valid_jobs(self) -> list[SweptJob]:
        return [job for job in self.loaded.values() if not isinstance(job, BadInput)]

    @property
    def name(self) -> str:
        return _name(self.valid_jobs[0])

    @property
    def sources(self) -> set[Path]:
        return {path for job in self.valid_jobs for path in job.sources}

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(each.key for each in self.axes)

    @property
    def size(self) -> int:
        return prod(len(each.values) for each in self.axes)

    def combination(self, index: int) -> Combination:
        """The last axis changes fastest."""
        found: list[int] = []
        for each in reversed(self.axes):
            index, at = divmod(index, len(each.values))
            found.insert(0, at)
        return tuple(found)

    def settings(self, combination: Combination) -> dict[str, Setting]:
        return {each.key: each.label(at) for each, at in zip(self.axes, combination, strict=True)}

    def names(self, combination: Combination) -> tuple[str, str]:
        """The workload's and the target's."""
        job = self._job(combination)
        target = self.settings(combination).get("target", self.targets[0].name)
        return _name(job) if not isinstance(job, BadInput) else self.name, str(target)

    def request(self, combination: Combination) -> PointRequest:
        """Raises BadInput where the values do not go together."""
        picks, job = list(zip(self.axes, combination, strict=True)), self._job(combination)
        if isinstance(job, BadInput):
            raise job.with_traceback(None)
        base = next((self.targets[at] for each, at in picks if each.kind == "target"), self.targets[0])
        changes = self.changes | {each.key: each.values[at] for each, at in picks if each.kind == "field"}
        options = {name: value for name, value in _keywords(self.keywords, picks).items() if name not in LOADING}
        jobs.make_options({name: value for name, value in options.items() if name not in MODEL_OPTIONS})
        return PointRequest(job, load_target(base, changes) if changes else base, options)

    def _job(self, combination: Combination) -> SweptJob | BadInput:
        return self.loaded[
            tuple(at for each, at in zip(self.axes, combination, strict=True) if each.keyword in LOADING)
        ]


def make_plan(
    workload: Any,
    vary: Mapping[str, Iterable[Any]],
    target: TargetName | Sequence[TargetName] | None,
    changes: Mapping[str, Any],
    keywords: Mapping[str, Any],
) -> SweepPlan:
    """Several targets are one more axis."""
    named = [target] if isinstance(target, TargetName) else list(target or ())
    if named and "target" in vary:
        raise BadInput("target is both given and varied", field="target")
    values = listed({"target": named, **vary} if len(named) > 1 else vary)
    if not values:
        raise BadInput("a sweep needs something to vary, such as --vary dram.gbps=25,50,100", field="vary")
    targets = tuple(map(_target, values.get("target") or named or [jobs.DEFAULT_TARGET]))
    axes = tuple(axis(key, each, targets) for key, each in values.items())
    fixed = {name: value for name, value in keywords.items() if _is_given(value)}
    _check_keys(axes, changes, fixed)
    check_keywords(fixed | {each.keyword: each for each in axes if each.kind == "keyword"}, is_model(workload))
    plan = SweepPlan("", axes, targets, dict(changes), fixed, _load(workload, axes, fixed))
    with progress.step("checking the sweep's values"):
        _check_values(plan)
        return replace(plan, id=_fingerprint(workload, plan))


def _target(name: Any) -> AnyTarget:
    return load_target(name if isinstance(name, TargetName) else str(name))


def _name(job: SweptJob) -> str:
    assert not isinstance(job.workload, Design)
    return job.workload.name


def _is_given(value: Any) -> bool:
    return bool(value) if isinstance(value, bool | tuple | list | dict | None) else True


def _keywords(fixed: Mapping[str, Any], picks: Iterable[tuple[SweepAxis, int]]) -> dict[str, Any]:
    """Where one operand's format is varied, a format that was given for both stays the other's."""
    found = dict(fixed)
    for each, at in picks:
        if each.kind != "keyword" or (value := each.values[at]) is None:
            continue
        if each.entry:
            others = found.get(each.keyword, {})
            value = {**(dict.fromkeys("AB", others) if isinstance(others, str) else others), each.entry: value}
        found[each.keyword] = value
    return found


def _check_keys(axes: Sequence[SweepAxis], changes: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """No value may hide another."""
    for name in fixed.keys() - KEYWORDS:
        raise BadInput(f"unknown option '{name}'; {suggest(name, KEYWORDS)}", field=name)
    for number, each in enumerate(axes):
        if each.kind == "field":
            is_given = each.key in changes
        elif each.entry:
            is_given = isinstance(entries := fixed.get(each.keyword), Mapping) and each.entry in entries
        else:
            is_given = each.keyword in fixed
        if is_given:
            raise BadInput(f"{each.key} is both given and varied", field=each.key)
        for other in axes[:number]:
            if other.keyword == each.keyword and not (each.entry and other.entry and each.entry != other.entry):
                raise BadInput(f"{other.key} and {each.key} vary the same thing", field=each.key)


def _load(workload: Any, axes: Sequence[SweepAxis], fixed: Mapping[str, Any]) -> dict[Combination, SweptJob | BadInput]:
    loading = [each for each in axes if each.keyword in LOADING]
    loaded: dict[Combination, SweptJob | BadInput] = {}
    with progress.step("reading the workload"):
        for combination in product(*(range(len(each.values)) for each in loading)):
            keywords = _keywords(fixed, zip(loading, combination, strict=True))
            try:
                loaded[combination] = _read(workload, {name: keywords[name] for name in LOADING if name in keywords})
            except BadInput as error:
                loaded[combination] = error
    return loaded


def _read(workload: Any, keywords: dict[str, Any]) -> SweptJob:
    if is_model(workload):
        return read_model(Path(workload), keywords)
    job = jobs.job_of(workload, **keywords)
    if isinstance(job.workload, Design):
        raise BadInput("a saved design has its target and its schedule; sweep its source", field="workload")
    return job


def _check_values(plan: SweepPlan) -> None:
    """A value that is invalid whatever goes with it is bad input. One that fails only in some points gets rows."""
    pick = Random(0).randrange
    for number, at in ((number, at) for number, each in enumerate(plan.axes) for at in range(len(each.values))):
        errors = []
        for _ in range(MAX_TRIES):
            try:
                plan.request(tuple(at if n == number else pick(len(each.values)) for n, each in enumerate(plan.axes)))
                break
            except BadInput as error:
                errors.append(error)
        else:
            raise max(errors, key=lambda error: sum(other.message == error.message for other in errors))


def _fingerprint(workload: Any, plan: SweepPlan) -> str:
    """Files count by what they hold, so a sweep resumes from another folder, and not after an edit."""
    source: Any = [(_described(job.workload), job.formats) for job in plan.valid_jobs]
    if isinstance(workload, str | Path) and Path(workload).is_file():
        with Path(workload).open("rb") as file:
            source = plan.name, hashlib.file_digest(file, "sha256").digest()
    keywords = {name: value for name, value in plan.keywords.items() if name != "args"}
    axes = [(each.key, each.values) for each in plan.axes]
    parts = (
        source,
        [job.args for job in plan.valid_jobs],
        axes,
        [*map(_deciding_fields, plan.targets)],
        plan.changes,
        keywords,
    )
    # The letter keeps a spreadsheet from reading it as a number.
    return "s" + hashlib.sha256(msgspec.json.encode(parts, enc_hook=_plain, order="sorted")).hexdigest()[:16]


def _deciding_fields(target: AnyTarget) -> dict[str, Any]:
    """A preset's own optional tables do not count, so that a sweep which was begun without them resumes."""
    fields: dict[str, Any] = msgspec.to_builtins(target)
    preset = load_target(target.name) if target.name in preset_names() else None
    own = [name for name in OPTIONAL_TABLES if (getattr(target, name) or None) in (None, getattr(preset, name, None))]
    fields["provenance"] = [each for each in target.provenance if not "".join(each.keys).startswith(tuple(own))]
    return {name: value for name, value in fields.items() if name not in own}


def _described(workload: Any) -> Any:
    """A network's weights decide no point."""
    return (workload.graph, workload.precision) if isinstance(workload, Network) else workload


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, str(value.dtype), hashlib.sha256(np.ascontiguousarray(value).view(np.uint8).data).digest()
    return dict(value) if isinstance(value, Mapping) else str(value)
