"""Language models: their shapes, their weights, and the graphs of their layers. Reading one runs none of its code."""

from pathlib import Path

from meshloom.errors import BadInput, Span
from meshloom.frontend.llm.architecture import Architecture


def read_architecture(path: Path) -> Architecture:
    """From a Hugging Face config.json under any name, a folder that holds one, or a GGUF file's header."""
    file = path / "config.json" if path.is_dir() else path
    name = file.absolute().parent.name if file.name == "config.json" else file.stem
    try:
        if file.suffix.lower() == ".gguf":
            from meshloom.frontend.llm.gguf import read_gguf

            return read_gguf(file, name)
        from meshloom.frontend.llm.config import read_config

        return read_config(file, name)
    except BadInput as error:
        if "file" in error.details:
            raise
        raise BadInput(error.message, Span(str(file)), field=error.details.get("field")) from None
