"""The sweep command."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from meshloom import progress
from meshloom.cli import options
from meshloom.errors import BadInput, CheckFailed, flag_of


@click.command()
@click.option(
    "--vary",
    multiple=True,
    metavar="KEY=V1,V2,...",
    help="An option's name or a --set key, and its values. Repeat it for every combination.",
)
@options.compiling
@options.language_model
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE|DIR",
    help="A .csv or .jsonl file that gets each row as it finishes, or a folder for results.csv, report.json and "
    "report.html. The same command resumes from it.",
)
@options.force
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, and not on the local cores.")
def sweep(
    vary: tuple[str, ...], targets: tuple[str, ...], changes: dict[str, str], as_json: bool, **given: Any
) -> None:
    """Map every combination of some options and target fields.

    \b
    Try:  meshloom sweep gemm:640x640x640 --vary dram.gbps=25,50,100 --vary par=16,32,auto
    """
    from meshloom import sweeps

    progress.show()
    try:
        lists = options.pairs(vary)
    except ValueError as error:
        raise BadInput(f"--vary: {error}", field="vary") from None
    values = {key: [_value(key, text) for text in _split(texts)] for key, texts in lists.items()}
    result = sweeps.sweep(vary=values, target=targets, set=changes, **given)
    if all(point.status == "bad_input" for point in result.points):
        raise BadInput(f"no point is valid: {result.points[0].reason}")
    failed = [point for point in result.points if point.status == "check_failed"]
    if not (failed and as_json):
        click.echo(result.to_json() if as_json else str(result), nl=not as_json)
    if failed:
        raise CheckFailed(f"{len(failed)} of the points failed a check; at {failed[0].label}: {failed[0].reason}")


def _split(text: str) -> Iterator[str]:
    """A comma inside brackets belongs to its value."""
    start = depth = 0
    for at, character in enumerate(text):
        depth += (character in "[{") - (character in "]}")
        if character == "," and not depth:
            yield text[start:at].strip()
            start = at + 1
    yield text[start:].strip()


def _value(key: str, text: str) -> Any:
    """An option reads its own text. A target's field gets a number where the text is one, as `--set` would read it."""
    context = click.get_current_context()
    head, _, entry = key.partition(".")
    option = next((each for each in context.command.params if flag_of(head) in each.opts), None)
    if not text or (option and "=" in text):
        advice = f"; to vary one entry, write {head}.NAME=V1,V2" if text else ""
        raise BadInput(f"--vary {key}: '{text}' is not a value{advice}", field=key)
    if not option or head == "target":
        return text if option else _number(text)
    if text.lower() == "auto":
        return None
    if entry and head not in ("arg", "dim", "tier", "dtype"):
        return text
    spelled = f"{entry}={text}" if entry else text
    value = option.process_value(context, [spelled] if option.multiple else spelled)
    return next(iter(value.values())) if entry else value


def _number(text: str) -> Any:
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int | float) else text
