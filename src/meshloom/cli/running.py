"""What the commands that compile do with their options, and how they print."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from meshloom import jobs, progress
from meshloom.errors import BadInput, CheckFailed, MeshloomError
from meshloom.ir.workload import Options
from meshloom.report import SCHEMA
from meshloom.report.document import Report
from meshloom.report.text import summary, verdict

if TYPE_CHECKING:
    from meshloom.report.forms import ShownForm


def report(
    simulate: bool, show: "ShownForm | None", output: Path | None, force: bool, as_json: bool, **given: Any
) -> None:
    progress.show()
    if output:
        from meshloom.report.files import REPORTS, save
        from meshloom.report.output import Destination

        Destination(output, force=force).check("report", REPORTS)
    document, sources = Report(), set()
    for result, name in _compiled(**given):
        if show:
            click.echo(f"{result.show(show)}\n", err=as_json)
        section = (result.simulate() if simulate else result).section
        document.sections.append(section.named(name) if name else section)
        sources.update(result.sources)
    if output:
        save(document, Destination(output, sources, force))
    runs = [(entry.row.name, entry.row.simulation) for entry in document.entries]
    runs += [(section.name, getattr(section.total, "simulation", None)) for section in document.sections]
    wrong = [f"{name}: {run.reason}" for name, run in runs if run and run.matches_reference is False]
    if not (wrong and as_json):
        _print(document, as_json)
    if wrong:
        more = f" (and {len(wrong) - 1} more)" if len(wrong) > 1 else ""
        raise CheckFailed(f"the simulation differs from the reference: {wrong[0]}{more}")


def emit(output: Path, force: bool, as_json: bool, **given: Any) -> None:
    from meshloom.design.storage import dumps
    from meshloom.report.files import design_file
    from meshloom.report.output import Destination

    progress.show()
    (result, _), *others = _compiled(**given)
    if others or not hasattr(result, "code"):
        raise BadInput("emit takes one product, kernel or network, and one target", field="workload")
    code, document, folder = result.code(), Report([result.section]), Destination(output, result.sources, force)
    files = [*code.items(), design_file("design.json", result.design, folder), ("report.json", document.to_json())]
    folder.write_folder("code", files, dumps(result.design))
    _print(document, as_json)
    click.echo(f"wrote {_listed(list(code))} in {output}", err=True)


def _listed(files: list[str]) -> str:
    """Many kernels are counted, and not named."""
    kernels = [name for name in files if name.startswith("kernels/")]
    if len(kernels) < 8:
        return ", ".join(files)
    return ", ".join([f"{len(kernels)} kernels", *(name for name in files if name not in kernels)])


def verify(design: Path, smt: Path | None, force: bool, as_json: bool) -> None:
    from meshloom.design.storage import read_design
    from meshloom.pipeline.families import family
    from meshloom.verify import certify

    progress.show()
    source = design / "design.json" if design.is_dir() else design
    saved = read_design(source)
    with progress.step(f"checking {design}"):
        certificate = certify(saved)
    if smt:
        from meshloom.report.output import Destination

        Destination(smt, [source], force).write_file(family(saved.target).obligation(saved), comment=";")
    if not certificate.rechecked:
        raise CheckFailed(f"{design}: {certificate.complaint}", certificate=certificate)
    row = {
        "name": saved.workload.name,
        "target": saved.target.name,
        "certificate": certificate,
        "certificate_omitted": None,
    }
    click.echo(
        msgspec.json.encode({"schema": SCHEMA, "rows": [row], "total": None}) if as_json else verdict(certificate)
    )


def _print(document: Report, as_json: bool) -> None:
    click.echo(document.to_json() if as_json else summary(document), nl=not as_json)


def _compiled(
    workload: str, targets: tuple[str, ...], changes: dict[str, str], what_if: bool = False, **given: Any
) -> Iterator[tuple[Any, str | None]]:
    """Each workload on each target, with the name that a suite gives it. All are read before the first is mapped."""
    entries: dict[str, dict[str, Any]] = {"": given | {"source": workload}}
    chips: list[Any] = list(targets)
    if workload.lower().endswith(".toml"):
        from meshloom.frontend.suite import read_suite

        suite = read_suite(workload)
        entries = {
            f"{workload}: workloads[{index}]: ": _merged(given, msgspec.to_builtins(entry))
            for index, entry in enumerate(suite.workloads)
        }
        chips = chips or list(suite.targets)
    loaded = {}
    for place, entry in entries.items():
        with _naming(place):
            loaded[place] = jobs.load(entry["source"], **{key: entry[key] for key in jobs.LOADING})
    for place, entry in entries.items():
        options: dict[str, Any] = {key: entry.get(key) for key in Options.__struct_fields__}
        for chip in chips or [None]:
            with _naming(place):
                result = jobs.compile(loaded[place], chip, set=changes, what_if=what_if, **options)
            yield result, entry.get("name")


@contextmanager
def _naming(place: str) -> Iterator[None]:
    try:
        yield
    except MeshloomError as error:
        error.message = place + error.message
        raise


def _merged(given: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """What a suite's entry says comes before the command line's options: in a table, name by name."""
    tables = {key: given[key] | entry[key] for key in ("args", "dims", "tier") if key in entry}
    return given | entry | tables | {"skip": [*entry.get("skip", ()), *given["skip"]]}
