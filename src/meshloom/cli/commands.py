"""The commands."""

from pathlib import Path
from typing import Any

import click

from meshloom.cli import options
from meshloom.cli.llm import llm
from meshloom.cli.sweep import sweep

_what_if = click.option("--what-if", is_flag=True, help="Map again with each of the chip's resources doubled.")
_show = click.option(
    "--show",
    type=options.choice("graph", "loops", "design"),
    help="Also print that form of the program, and the transformations applied and declined.",
)
_output = click.option(
    "-o", "--output", type=options.FOLDER, metavar="DIR", help="Write design.json, report.json and report.html here."
)


@click.command("map")
@options.compiling
@_what_if
@_show
@_output
@options.force
def map_(**given: Any) -> None:
    """Compile, place, route, prove and model WORKLOAD.

    WORKLOAD is gemm:MxNxK, a .lg or .py function, an .onnx or .csv network, a .dot graph, a .toml suite, or a saved
    design.json.
    """
    from meshloom.cli import running

    running.report(simulate=False, **given)


@click.command()
@options.compiling
@_what_if
@_show
@_output
@options.force
def simulate(**given: Any) -> None:
    """Map WORKLOAD, then run it with values against the reference."""
    from meshloom.cli import running

    running.report(simulate=True, **given)


@click.command()
@options.compiling
@click.option("-o", "--output", type=options.FOLDER, metavar="DIR", required=True, help="The folder for the code.")
@options.force
def emit(**given: Any) -> None:
    """Write the chip's code: TT-Metalium, or Verilog for a CGRA."""
    from meshloom.cli import running

    running.emit(**given)


@click.command()
@click.argument("design", type=click.Path(path_type=Path))
@click.option(
    "--smt", type=click.Path(dir_okay=False, path_type=Path), help="Also write a loop's obligation as SMT-LIB."
)
@options.force
@options.as_json
def verify(**given: Any) -> None:
    """Recheck a saved design, searching for nothing."""
    from meshloom.cli import running

    running.verify(**given)


@click.command("run")
@click.argument("file")
@options.program
@click.option("--patient", is_flag=True, help="Let a loop that shows no progress go on, up to the limit of steps.")
@options.as_json
def run_(file: str, fn: str | None, args: dict[str, Any], patient: bool, as_json: bool) -> None:
    """Run a program's Main, or --fn, in the reference interpreter."""
    import json

    from meshloom import progress
    from meshloom.frontend.reference import run_source
    from meshloom.jobs import read_arguments, read_source
    from meshloom.report import SCHEMA

    progress.show()
    lines: list[str] = []
    run_source(read_source(file), fn, read_arguments(args), lines.append if as_json else click.echo, patient)
    if as_json:
        click.echo(json.dumps({"schema": SCHEMA, "output": lines}))


@click.command()
@click.argument("name", required=False)
@options.changes
@options.as_json
def targets(name: str | None, changes: dict[str, str], as_json: bool) -> None:
    """List the targets, or print one as TOML that -t reads back."""
    import msgspec

    from meshloom.report import SCHEMA
    from meshloom.target.load import load_target, preset_names, to_toml

    found = [load_target(each, changes) for each in ([name] if name else preset_names())]
    if as_json:
        click.echo(msgspec.json.encode({"schema": SCHEMA, "targets": found}))
    elif name:
        click.echo(to_toml(found[0]), nl=False)
    else:
        click.echo("\n".join(f"{each.name:17}{each.family:8}{each.description}" for each in found))


COMMANDS = [map_, simulate, emit, verify, run_, llm, sweep, targets]
