"""The llm command."""

from pathlib import Path
from typing import Any

import click

from meshloom.cli import options


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-t", "--target", metavar="NAME|FILE", help="The target (plasticine).")
@options.changes
@options.several_chips
@click.option("--batch", type=int, metavar="N", help="Users at once (1).")
@options.language_model
@options.model_formats
@click.option("--simulate", is_flag=True, help="Also decode greedily on the simulator, with the folder's weights.")
@options.ids
@options.minimize
@click.option("--seed", type=int, metavar="N", help="Seeds placement (0).")
@options.as_json
@click.option("-o", "--output", type=options.FOLDER, metavar="DIR", help="Write the report.")
@options.force
def llm(changes: dict[str, str], output: Path | None, force: bool, as_json: bool, **given: Any) -> None:
    """Time a language model: its first token, and its tokens a second.

    MODEL is a Hugging Face config.json under any name, a folder that holds one, or a GGUF file's header.
    """
    from meshloom import language_models, progress

    progress.show()
    result = language_models.llm(set=changes, **given)
    if output:
        result.save(output, force)
    click.echo(result.report.to_json() if as_json else str(result), nl=not as_json)
