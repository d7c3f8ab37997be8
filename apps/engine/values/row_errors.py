"""Collects the errors in a batch's rows, and rejects those rows."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Reject
from apps.engine.values.rules import Problem


class RowErrors:
    def __init__(self) -> None:
        # For each bad row: its first bad column, the value there and what is wrong with it.
        self.found: dict[int, tuple[str, str | None, Problem]] = {}

    def note(
        self, column: str, problems: Mapping[int, Problem], values: pa.StringArray | None = None
    ) -> None:
        for index, problem in problems.items():
            if index not in self.found:
                self.found[index] = column, None if values is None else values[index].as_py(), problem

    def remove(self, batch: Batch) -> Batch:
        """Return the batch with its bad rows moved to its rejects."""
        if not self.found:
            return batch
        places = pc.cumulative_sum(pa.repeat(1, len(batch.lines)), start=-1)
        bad = pc.is_in(places, pa.array(list(self.found), pa.int64()))
        rows, lines = batch.source_rows.filter(bad).to_pylist(), batch.lines.filter(bad).to_pylist()
        errors = (self.found[index] for index in sorted(self.found))
        rejects = [
            Reject(problem.code, problem.reason, column, value, batch.file, line, row)
            for (column, value, problem), row, line in zip(errors, rows, lines, strict=True)
        ]
        return replace(batch.filter(pc.invert(bad)), rejects=(*batch.rejects, *rejects))
