"""Running a command and reporting its error. Each command imports what it needs when it runs, so help comes at once."""

import json
from typing import Any

import click

from meshloom import __version__
from meshloom.cli import INTERRUPTED, PIPE_CLOSED
from meshloom.cli.commands import COMMANDS
from meshloom.errors import BadInput, MeshloomError, Span, out_of_memory, printable


@click.group(commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="meshloom")
def cli() -> None:
    """Compile a loop, a GEMM or a network onto a spatial dataflow chip.

    \b
    Try:  meshloom simulate gemm:640x640x640
    """


def run_command(arguments: list[str]) -> int:
    as_json = "--json" in arguments  # the error may come before the options are parsed
    try:
        return cli.main(arguments, "meshloom", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as usage:
        usage.show()
        return usage.exit_code
    except click.UsageError as usage:
        field = getattr(getattr(usage, "param", None), "name", None)
        return _report(BadInput(usage.format_message(), field=field), as_json)
    except MeshloomError as error:
        return _report(error, as_json)
    except MemoryError:
        return _report(out_of_memory("this"), as_json)
    except OSError as error:
        place = Span(str(error.filename or "standard output"))
        return _report(BadInput(error.strerror or str(error), place), as_json and bool(error.filename))
    except click.Abort:
        return INTERRUPTED
    except SystemExit:  # click's answer to a closed pipe
        return PIPE_CLOSED


def _report(error: MeshloomError, as_json: bool) -> int:
    click.echo(f"error: {printable(error.message)}", err=True)
    if as_json:
        click.echo(json.dumps({"error": error.as_dict()}, default=_plain))
    return error.exit_code


def _plain(value: Any) -> Any:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=lambda array: array.tolist())
