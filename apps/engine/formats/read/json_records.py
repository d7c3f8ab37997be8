"""JSON records in blocks, as every source of them yields them, and the columns that a block makes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from apps.engine.columns import Reject, fold_name
from apps.engine.values.json_items import Items, Type, read_values, split_objects
from apps.engine.values.json_marks import Indexes, read_texts

BATCH_ROWS = 10_000
# With larger blocks, the system spends more time on fresh memory than is saved.
BLOCK_BYTES = 1_000_000
# Far more than other formats have, since a key that a record lacks costs little, and each column costs much.
BATCH_SPARSE_CELLS = 4_000_000


@dataclass(frozen=True)
class Records:
    lines: Indexes  # on which each record starts
    members: Items
    rejects: tuple[Reject, ...] = ()  # the records that could not be read, in the order of their lines

    def divide(self, width: int) -> Iterator["Records"]:
        """Yield parts that each make one batch of so many columns."""
        rows = min(BATCH_ROWS, BATCH_SPARSE_CELLS // max(width, 1))
        if len(self.lines) <= rows:
            yield self
            return
        starts = np.arange(0, len(self.lines) + rows, rows)
        members = self.members.owners.searchsorted(starts)
        rejects = [0, *np.searchsorted([one.line or 0 for one in self.rejects], self.lines[rows::rows]), None]
        for part, start in enumerate(starts[:-1]):
            own = self.members.pick(slice(members[part], members[part + 1]))
            yield Records(
                self.lines[start : start + rows],
                replace(own, owners=own.owners - start),
                self.rejects[rejects[part] : rejects[part + 1]],
            )

    def list_types(self, counted: NDArray[np.bool_]) -> Iterator[tuple[str, Type]]:
        """Yield the types that the counted members have under each key."""
        members = self.members
        for pair in np.flatnonzero(np.bincount((members.keys * len(Type) + members.types)[counted])).tolist():
            yield members.names[pair // len(Type)], Type(pair % len(Type))


def split_records(
    texts: pa.StringArray, lines: Indexes, path: str, rejects: Iterable[Reject] = ()
) -> Records:
    """Take the valid JSON of some records. One that is not an object joins the rejects."""
    data, bounds = read_texts(texts)
    if (data.take(bounds[:-1]) != ord("{")).any():
        values = read_values(texts)
        is_object = values.are(Type.OBJECT)
        like = Reject("not_a_record", "The record is not a JSON object with named values.", file=path)
        rejects = [*rejects, *reject_values(values.pick(~is_object), lines[~is_object], like)]
        texts, lines = values.pick(is_object).texts, lines[is_object]
    return Records(lines, split_objects(texts), tuple(sorted(rejects, key=lambda one: one.line or 0)))


def free_name(key: str, taken: Collection[str]) -> str:
    """Return the key, with an underscore after it if an added column has taken its folded name."""
    return f"{key}_" if fold_name(key) in taken else key


def reject_values(values: Items, lines: Indexes, like: Reject) -> list[Reject]:
    texts = values.normalize().quote().to_pylist()
    return [replace(like, value=text, line=line) for text, line in zip(texts, lines.tolist(), strict=True)]


class Cells:
    """Which member of a block fills each cell. Of several for one cell, the last does."""

    def __init__(self, records: Records, places: Sequence[int], width: int) -> None:
        """`places` gives the column for each of the members' names."""
        self._members = members = records.members
        self._columns = np.array(places, np.intp).take(members.keys)
        cells = self._columns * len(records.lines) + members.owners
        numbers = np.arange(len(members), dtype=np.int32)
        # One past the last member stands for a key that the record lacks.
        self._grid = np.full((width, len(records.lines)), len(members), np.int32)
        self._grid.ravel()[cells] = numbers
        winners = self._grid.take(cells)
        self.is_repeat = np.zeros(len(members), np.bool_)  # for each member: whether it displaced another
        self.is_repeat[winners[winners != numbers]] = True

    def read_texts(self, are_json: Sequence[bool]) -> list[pa.StringArray]:
        """Return the columns. A string has its quotes in a column of JSON, and under a repeated key."""
        members = self._members
        texts = members.quote(np.array(are_json, np.bool_).take(self._columns) | self.is_repeat)
        is_null = self.arrange(members.are(Type.NULL) & ~self.is_repeat, True)
        return [
            pc.take(texts, pa.array(column, mask=nulls if nulls.any() else None), boundscheck=False)
            for column, nulls in zip(self._grid, is_null, strict=True)
        ]

    def arrange(self, values: NDArray[Any], missing: object) -> NDArray[Any]:
        """Return the columns, given a value for each member and one for the cells without a member."""
        return np.append(values, np.array(missing, values.dtype))[self._grid]
