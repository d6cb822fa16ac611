"""The command line. Each command imports what it needs when it runs, so that help comes at once."""

import json
import os
import sys
from typing import Any

import click

from meshloom import __version__
from meshloom.cli.commands import COMMANDS
from meshloom.errors import BadInput, MeshloomError, printable

INTERRUPTED = 130


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="meshloom")
def cli() -> None:
    """Compile a loop, a GEMM or a network onto a spatial dataflow chip.

    \b
    Try:  meshloom simulate gemm:640x640x640
    """


def run(arguments: list[str]) -> int:
    """Runs a command, reports its error if it has one, and gives the exit code."""
    try:
        return cli.main(arguments, "meshloom", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        return usage.exit_code
    except click.UsageError as usage:
        field = getattr(getattr(usage, "param", None), "name", None)
        return _report(BadInput(usage.format_message(), field=field), "--json" in arguments)
    except MeshloomError as error:
        return _report(error, "--json" in arguments)
    except click.Abort:
        return INTERRUPTED


def main() -> None:
    # A design's blocks are small, so more BLAS threads would only spin; networks and sweeps use processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.exit(run(sys.argv[1:]))


def _report(error: MeshloomError, as_json: bool) -> int:
    click.echo(f"error: {printable(error.message)}", err=True)
    if as_json:
        click.echo(json.dumps({"error": error.as_dict()}, default=_plain))
    return error.exit_code


def _plain(value: Any) -> Any:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
