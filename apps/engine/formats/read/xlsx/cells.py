"""The cells of a sheet's rows, as arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.formats.read.source import BATCH_CHARACTERS, Origin
from apps.engine.formats.read.xlsx.elements import Indexes

SheetRow = tuple[int, dict[int, str]]  # a row's number, and its cells by their columns


@dataclass(frozen=True)
class Cells:
    lines: Indexes  # each row's number in the sheet
    # The others have an entry for each cell, in the order of the rows.
    rows: Indexes  # its row's place in `lines`
    columns: Indexes  # from 0
    texts: pa.StringArray
    origins: NDArray[np.int8]

    def slice(self, start: int, stop: int) -> "Cells":
        """Return a range of the rows."""
        own = slice(*np.searchsorted(self.rows, [start, stop]).tolist())
        lines, rows = self.lines[start:stop], self.rows[own] - start
        return Cells(lines, rows, self.columns[own], self.texts[own], self.origins[own])

    def with_texts(self, texts: pa.StringArray) -> "Cells":
        """Return the cells with these texts, without the empty ones and without the blank rows."""
        is_filled = np.asarray(pc.binary_length(texts).fill_null(0)) > 0
        is_written = is_filled & ~np.asarray(pc.utf8_is_space(texts).fill_null(False))
        has_text = np.bincount(self.rows[is_written], minlength=len(self.lines)) > 0
        return replace(self, texts=texts)._keep_cells(is_filled).keep_rows(has_text)

    def keep_rows(self, mask: NDArray[np.bool_]) -> "Cells":
        if mask.all():
            return self
        kept = self._keep_cells(mask[self.rows])
        return replace(kept, lines=self.lines[mask], rows=(np.cumsum(mask) - 1)[kept.rows])

    def _keep_cells(self, mask: NDArray[np.bool_]) -> "Cells":
        if mask.all():
            return self
        return Cells(
            self.lines, self.rows[mask], self.columns[mask], self.texts.filter(mask), self.origins[mask]
        )

    def list_rows(self) -> Iterator[SheetRow]:
        for index, line in enumerate(self.lines.tolist()):
            start, stop = np.searchsorted(self.rows, [index, index + 1]).tolist()
            yield (
                line,
                dict(zip(self.columns[start:stop].tolist(), self.texts[start:stop].to_pylist(), strict=True)),
            )

    def lay_out(self, columns: range) -> tuple[list[pa.StringArray], list[pa.Int8Array]]:
        """Return the texts and the origins of each of these columns."""
        inside = np.flatnonzero((self.columns >= columns.start) & (self.columns < columns.stop))
        grid = np.full((len(columns), len(self.lines)), -1)
        grid[self.columns[inside] - columns.start, self.rows[inside]] = inside
        texts = [self.texts.take(pa.array(cells, mask=cells < 0)) for cells in grid]
        return texts, list(map(pa.array, np.append(self.origins, np.int8(Origin.WRITTEN))[grid]))


def join_cells(runs: Iterable[Cells], rows: int) -> Iterator[Cells]:
    """Regroup the cells into batches of that many rows, or of fewer where the rows are long."""
    held: list[Cells] = []
    count = size = 0
    for run in runs:
        start = 0
        while start < len(run.lines):
            held.append(part := run.slice(start, start + rows - count))
            start, count = start + len(part.lines), count + len(part.lines)
            size += part.texts.nbytes
            if count == rows or size > BATCH_CHARACTERS:
                yield _concatenate(held)
                held, count, size = [], 0, 0
    if held:
        yield _concatenate(held)


def _concatenate(runs: Sequence[Cells]) -> Cells:
    starts = np.cumsum([0, *(len(run.lines) for run in runs)])
    return Cells(
        np.concatenate([run.lines for run in runs]),
        np.concatenate([run.rows + start for run, start in zip(runs, starts, strict=False)]),
        np.concatenate([run.columns for run in runs]),
        pa.concat_arrays([run.texts for run in runs]),
        np.concatenate([run.origins for run in runs]),
    )
