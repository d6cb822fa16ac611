"""Many candidates at once, as named columns."""

from collections.abc import Sequence

import numpy as np

from meshloom.cost.matmul.problem import Many
from meshloom.ir.formats import Array


class CandidateTable:
    def __init__(self, **columns: Many) -> None:
        self.columns: dict[str, Array] = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))

    def __getattr__(self, name: str) -> Many:
        return self.columns[name]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Array) -> "CandidateTable":
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return CandidateTable(**{name: column[rows] for name, column in self.columns.items()})

    def joined(self, other: "CandidateTable") -> "CandidateTable":
        return CandidateTable(
            **{name: np.concatenate([column, other.columns[name]]) for name, column in self.columns.items()}
        )

    def having(self, **columns: Many) -> "CandidateTable":
        return CandidateTable(**self.columns | columns)

    def times(self, names: str, choices: Sequence[Sequence[Many]]) -> "CandidateTable":
        """Each row once for each choice of values for the new columns `names`. A row's equal choices count once."""
        values = np.array([[np.broadcast_to(value, len(self)) for value in choice] for choice in choices], np.int64)
        fresh = np.ones((len(choices), len(self)), bool)
        for later in range(1, len(choices)):
            fresh[later] = (values[:later] != values[later]).any(axis=1).all(axis=0)
        choice, row = np.nonzero(fresh)
        return self[row].having(**dict(zip(names.split(), values[choice, :, row].T, strict=True)))
