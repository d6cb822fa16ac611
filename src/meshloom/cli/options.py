"""The options that commands share, and how their text becomes values."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def sizes(text: str) -> list[int]:
    """T or MxN."""
    if not re.fullmatch(r"-?\d{1,18}(x-?\d{1,18})?", text.lower()):
        raise ValueError(f"'{text}' is not a size, such as 64 or 64x32")
    return [int(part) for part in text.lower().split("x")]


def pairs(items: Iterable[str], value: Callable[[str], Any] = str) -> dict[str, Any]:
    found = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (name and equals and text):
            raise ValueError(f"'{item}' is not of the form NAME=VALUE")
        if name in found:
            raise ValueError(f"{name} is given twice")
        found[name] = value(text)
    return found


def formats(items: Sequence[str]) -> str | dict[str, str] | None:
    """One format, or A=...,B=... in one option or in several."""
    if any("=" in item for item in items):
        return pairs(_listed(items))
    return items[-1] if items else None


def _argument(text: str) -> Any:
    if text.lower().endswith(".npy") or re.fullmatch(r"[A-Za-z][\w.]*\s*\[[^\]]*\]", text):
        return text
    try:
        if not isinstance(value := json.loads(text.lower() if text.lower() in ("true", "false") else text), str):
            return value
    except (ValueError, RecursionError):
        pass
    if text.lstrip("+-").isdigit() and len(text) > sys.get_int_max_str_digits():
        raise ValueError(f"an integer has more than the limit of {sys.get_int_max_str_digits():,} digits")
    for number in (lambda digits: int(digits, 0), float, complex):
        try:
            return number(text)
        except ValueError:
            continue
    raise ValueError(f"'{text[:80]}' is not a number, a JSON list, a .npy file or a shape such as float32[64,32]")


def _listed(items: Iterable[str]) -> list[str]:
    return [part for item in items for part in item.split(",")]


def _option(*names: str, read: Callable[[Any], Any] | None = None, **settings: Any) -> Decorator:
    def callback(_context: click.Context, _option: click.Parameter, given: Any) -> Any:
        try:
            return read(given) if read and given is not None else given
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return click.option(*names, callback=callback, **settings)


def choice(*names: str) -> click.Choice[str]:
    return click.Choice(names, case_sensitive=False)


def _all(*decorators: Decorator) -> Decorator:
    def apply(command: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


FOLDER = click.Path(file_okay=False, path_type=Path)
as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
force = click.option(
    "--force", is_flag=True, help="Let an output replace an input, an edited file, or one that meshloom did not write."
)
changes = _option(
    "--set", "changes", multiple=True, read=pairs, metavar="KEY=VALUE", help="Change a field of the target."
)

program = _all(
    _option("--fn", metavar="NAME", help="The function, where the file has several."),
    _option("--arg", "args", multiple=True, read=lambda items: pairs(items, _argument), metavar="NAME=VALUE",
            help="An argument: a number, a JSON list, a .npy file, or a shape as in float32[64,32]."),
)  # fmt: skip

minimize = _option("--minimize", type=choice("time", "energy", "edp"), help="What the search prefers (time).")

several_chips = _all(
    _option("--chips", type=int, metavar="N", help="Chips of the target that share the work."),
    _option("--pipeline", type=int, metavar="S", help="Pipeline stages among those chips (1)."),
)

language_model = _all(
    _option("--prompt", type=int, metavar="N", help="A language model's tokens in, for each user (128)."),
    _option("--generate", type=int, metavar="N", help="A language model's tokens out, for each user (128)."),
    _option("--as-vendor", is_flag=True, help="Time a language model as the chip's own software runs it."),
)
model_formats = _option(
    "--dtype",
    multiple=True,
    read=formats,
    metavar="FORMAT",
    help="One, or some of weights=,gate_up=,down=,kv=,activations=.",
)
ids = _option("--ids", read=lambda text: [*map(int, text.split(","))], metavar="ID,...", help="The prompt's tokens.")

compiling = _all(
    click.argument("workload"),
    _option("-t", "--target", "targets", multiple=True, metavar="NAME|FILE",
            help="The target (plasticine); repeat it to compare."),
    changes,
    program,
    _option("--dim", "dims", multiple=True, read=lambda items: pairs(_listed(items), int), metavar="NAME=N",
            help="Bind a network's symbolic size."),
    _option("--skip", multiple=True, read=_listed, metavar="OP", help="Leave an ONNX operator out."),
    _option("--dtype", multiple=True, read=formats, metavar="FORMAT",
            help="int8 int16 int32 int64 fp8 bf16 fp16 fp32 bfp8 bfp4, or A=bf16,B=bfp8."),
    _option("--out-dtype", metavar="FORMAT", help="The result's format."),
    _option("--transpose", multiple=True, read=_listed, metavar="A|B", help="An operand that is stored transposed."),
    _option("--batch", type=int, metavar="N", help="Products at once."),
    _option("--bias", is_flag=True, help="Add a row vector, the argument 'bias', to a product."),
    _option("--relu", is_flag=True, help="Clamp a product at zero."),
    _option("--tile", read=sizes, metavar="T|MxN", help="The output block, or the loop chunk, of one instance."),
    _option("--tile-k", type=int, metavar="K", help="The reduction chunk of one instance."),
    _option("--par", type=int, metavar="P", help="Instances side by side."),
    _option("--lanes", type=int, metavar="L", help="Lanes of each load, datapath and store."),
    _option("--dataflow", type=choice("reduction", "output-stationary", "weight-stationary"),
            help="How a compute unit multiplies."),
    _option("--tier", multiple=True, read=lambda items: pairs(_listed(items), str.lower), metavar="NAME=sram|hbm|ddr",
            help="Where an operand starts, or the result ends."),
    _option("--subblock", read=sizes, metavar="HxW", help="Tensix: tiles in the accumulator."),
    _option("--fidelity", type=choice("lofi", "hifi2", "hifi3", "hifi4"), help="Tensix: passes of a multiply."),
    _option("--acc", type=choice("native"), help="Tensix: a 16-bit accumulator."),
    _option("--ordered-floats", is_flag=True, help="Never reassociate a float sum."),
    _option("--as-written", is_flag=True, help="Never reorder or reassociate a loop."),
    _option("--no-fuse", is_flag=True, help="An operator at a time, with its element-wise epilogue, through DRAM."),
    several_chips,
    minimize,
    _option("--seed", type=int, metavar="N", help="Seeds placement and random operands (0)."),
    as_json,
)  # fmt: skip
