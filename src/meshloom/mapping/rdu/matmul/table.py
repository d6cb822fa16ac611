"""Many candidates at once, as named columns."""

from collections.abc import Sequence

import numpy as np

from meshloom.cost.matmul.problem import Many
from meshloom.ir.formats import Array


class CandidateTable:
    """Its columns are arrays of one length."""

    def __init__(self, **columns: Array) -> None:
        self.columns = columns

    def __getattr__(self, name: str) -> Many:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Array) -> "CandidateTable":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return CandidateTable(**{name: column.take(rows) for name, column in self.columns.items()})

    def joined(self, other: "CandidateTable") -> "CandidateTable":
        return CandidateTable(
            **{name: np.concatenate([column, other.columns[name]]) for name, column in self.columns.items()}
        )

    def where(self, chosen: Array, other: "CandidateTable") -> "CandidateTable":
        """Its own `chosen` rows, and the other's for the rest."""
        return CandidateTable(
            **{name: np.where(chosen, column, other.columns.get(name, column)) for name, column in self.columns.items()}
        )

    def having(self, **columns: Many) -> "CandidateTable":
        """With these columns too. A number stands for a column of it."""
        size = len(self)
        full = {name: value if np.shape(value) == (size,) else np.full(size, value) for name, value in columns.items()}
        return CandidateTable(**self.columns | full)

    def times(self, names: str, choices: Sequence[Sequence[Many]]) -> "CandidateTable":
        """Each row once for each choice of values for the new columns `names`. A row's equal choices count once."""
        values = np.empty((len(choices), len(choices[0]), len(self)), np.int64)
        for choice, columns in zip(choices, values, strict=True):
            for value, column in zip(choice, columns, strict=True):
                column[:] = value
        fresh = np.ones((len(choices), len(self)), bool)
        for later in range(1, len(choices)):
            fresh[later] = (values[:later] != values[later]).any(axis=1).all(axis=0)
        chosen = {name: values[:, index][fresh] for index, name in enumerate(names.split())}
        return self[np.nonzero(fresh)[1]].having(**chosen)
