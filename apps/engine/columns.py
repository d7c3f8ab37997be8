"""How rows travel between a source and a target.

Every value travels as Arrow text in its kind's canonical format, so nothing is rounded on the way and any
source can meet any target. NULL is an Arrow null.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import pairwise
from typing import TYPE_CHECKING

from apps.engine.errors import StepError

if TYPE_CHECKING:  # Definitions import this module, and reading one need not wait for Arrow.
    import pyarrow as pa

# Where at most one value in this many changes, copying the runs between them is faster than filtering each.
SPARSE = 200


class Kind(StrEnum):
    """A column's family of types. Each comment shows the canonical format."""

    TEXT = "text"
    INTEGER = "integer"  # -12
    DECIMAL = "decimal"  # -12.50, with any number of digits
    FLOAT = "float"  # the shortest text that reads back as the same value, NaN, Infinity or -Infinity
    BOOLEAN = "boolean"  # t or f
    DATE = "date"  # 2024-03-10
    TIME = "time"  # 02:30:00, then a fraction if there is one
    TIMESTAMP = "timestamp"  # 2024-03-10 02:30:00, then a fraction if there is one
    TIMESTAMPTZ = "timestamptz"  # the same in UTC, then +00
    BINARY = "binary"  # \x00ff
    JSON = "json"
    UUID = "uuid"  # lower case, with hyphens
    OTHER = "other"  # whatever the source's server prints; only a server can validate it


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind = Kind.TEXT
    nullable: bool = True
    length: int | None = None  # characters of text, or bytes of binary
    bits: int = 64  # of an integer or a float
    precision: int | None = None  # digits of a decimal
    scale: int | None = None  # digits after the point, of a decimal or of seconds
    # The system that the column lives in and its own name for the type, such as postgresql and int4range.
    system: str = ""
    native_type: str = ""
    # What a list or an array holds. One of kind OTHER comes as JSON if it is selected for a JSON column.
    element: "Column | None" = None
    # True where `scale` allows more than microseconds, but no value has more. It guides a new column's type.
    fits_microseconds: bool = False
    # True where only values can show the type, and there are none. It is then the declared one, or text.
    is_untyped: bool = False


@dataclass(frozen=True)
class Reject:
    """A row that could not be loaded. `reason` never quotes a value; `value` and `row` hold those."""

    code: str
    reason: str
    column: str = ""
    value: str | None = None
    file: str = ""
    line: int | None = None
    row: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch:
    data: "pa.RecordBatch"
    # For each row, the line of the file on which it starts, or its position in a query's result.
    lines: "pa.Int64Array"
    file: str = ""
    # Rows that the source itself could not read. They were received, and are not in `data`.
    rejects: tuple[Reject, ...] = ()
    # The same rows as the source gave them, once `data` differs from that. A reject is made from these.
    original: "pa.RecordBatch | None" = None
    # How many rows the row filter took out. They too were received.
    skipped: int = 0

    @property
    def source_rows(self) -> "pa.RecordBatch":
        return self.data if self.original is None else self.original

    def filter(self, mask: "pa.BooleanArray") -> "Batch":
        original = None if self.original is None else _filter_rows(self.original, mask)
        data, lines = _filter_rows(self.data, mask), self.lines.filter(mask)
        return replace(self, data=data, lines=lines, original=original)


def _filter_rows(rows: "pa.RecordBatch", mask: "pa.BooleanArray") -> "pa.RecordBatch":
    import pyarrow as pa
    import pyarrow.compute as pc

    if mask.true_count == len(rows):
        return rows
    if mask.null_count or not rows.num_columns or not 0 < mask.false_count * SPARSE <= len(rows):
        return rows.filter(mask)
    dropped = pc.indices_nonzero(pc.invert(mask)).to_pylist()
    runs = pairwise([-1, *dropped, len(rows)])
    return pa.concat_batches([rows.slice(last + 1, stop - last - 1) for last, stop in runs])


def fold_name(name: str) -> str:
    """Normalise a column name for comparison: letter case and surrounding spaces do not count."""
    return name.strip().casefold()


def find_name(name: str, among: Sequence[str]) -> str | None:
    """Return the exact match, or else the only name that differs just in case or surrounding spaces."""
    if name in among:
        return name
    alike = [other for other in among if fold_name(other) == fold_name(name)]
    if len(alike) > 1:
        raise StepError("ambiguous_column", f"Column {name} could be {' or '.join(alike)}. Spell it exactly.")
    return alike[0] if alike else None
