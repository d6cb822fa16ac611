"""What every result can do: print itself, save its report, and show in a notebook."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from meshloom.design.design import Design
from meshloom.report.document import Report, Section

if TYPE_CHECKING:
    from meshloom.report.forms import ShownForm


@dataclass(frozen=True, repr=False)
class Reported:
    """Anything that makes a section of a report: it prints, saves, and shows in a notebook.

    `sources` are the files that it was made from, which saving it must not replace.
    """

    sources: tuple[Path, ...] = field(default=(), kw_only=True, compare=False)

    def made_from(self, sources: tuple[Path, ...]) -> Self:
        return dataclasses.replace(self, sources=sources)

    @property
    def section(self) -> Section:
        raise NotImplementedError

    @property
    def report(self) -> Report:
        return Report([self.section])

    def to_dataframe(self) -> Any:
        """Its rows, as a pandas DataFrame."""
        from meshloom.report.table import dataframe

        return dataframe([entry.row for entry in self.report.entries])

    def save(self, folder: str | Path, force: bool = False) -> None:
        """Writes what `-o` writes."""
        from meshloom.report.files import save
        from meshloom.report.output import Destination

        save(self.report, Destination(Path(folder), self.sources, force), beside=True)

    def _write_code(
        self, files: Mapping[str, str | bytes], design: Design, folder: str | Path, force: bool
    ) -> list[Path]:
        from meshloom.design.storage import dumps
        from meshloom.report.output import Destination

        Destination(Path(folder), self.sources, force).write_folder("code", files.items(), dumps(design), beside=True)
        return [Path(folder, name) for name in files]

    def show(self, form: "ShownForm") -> str:
        """The "graph", the "loops" or the "design" as text, with the transformations applied and those declined."""
        from meshloom.report.forms import shown

        designs = (
            [each.design] if each.design else [at.design for at in each.entries] for each in self.report.sections
        )
        return "\n\n".join(shown(design, form) for each in designs for design in each if design)

    def __str__(self) -> str:
        from meshloom.report.text import summary

        return summary(self.report)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {str(self).splitlines()[0]}>"

    def _repr_html_(self) -> str:
        from meshloom.report.html import fragment

        return fragment(self.report)
