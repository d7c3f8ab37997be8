"""Checks that a column's values survive a new type, by the rules that a copy casts by."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import Database
from apps.engine.connectors.reader import CursorReader
from apps.engine.errors import StepError
from apps.engine.values.casts import cast
from apps.engine.values.typed import from_arrow, to_arrow


def convert_column(database: Database, reader: CursorReader, new: Column) -> Iterator[pa.RecordBatch]:
    """Yield the reader's rows with the first column cast. Raise at the first value that would change."""
    reader.keeps_snapshot = True
    old, *_ = reader.select(dict.fromkeys(reader.names) | {reader.names[0]: new})
    for batch in reader.batches():
        values = batch.data.column(0)
        result = cast(values, old, new)
        problems = result.problems or database.find_altered(result.values, new)
        reasons = [one.reason for one in problems.values()] + [one.reason for one in batch.rejects]
        if result.values.null_count > values.null_count:
            reasons.append("The value would become NULL.")
        to_number = old.kind is Kind.TEXT and new.kind in (Kind.INTEGER, Kind.DECIMAL, Kind.FLOAT)
        if to_number and pc.any(pc.match_substring_regex(values, r"^\s*[-+]?0\d")).as_py():
            reasons.append("The value would lose its leading zeros.")
        if reasons:
            raise refuse_retyping(new, reasons[0])
        yield batch.data.set_column(0, new.name, result.values)


def check_conversion(database: Database, reader: CursorReader, old: Column, new: Column) -> None:
    """Raise unless each value equals the system's own cast of it. The reader yields both."""
    # Text can write one value in several ways, so values are compared in the other type.
    common = old if new.kind is Kind.TEXT else new
    reader.keeps_snapshot = True
    columns = reader.select(dict(zip(reader.names, (old, new), strict=True)))
    for batch in reader.batches():
        results = [
            cast(values, column, common) for values, column in zip(batch.data.columns, columns, strict=True)
        ]
        ours, theirs = (from_arrow(to_arrow(result.values, common)) for result in results)
        if batch.rejects or any(result.problems for result in results) or not ours.equals(theirs):
            raise refuse_retyping(new, f"{database.endpoint.kind.title} would make another value of it.")


def refuse_retyping(new: Column, reason: str) -> StepError:
    return StepError(
        "would_lose_values",
        f"A value of {new.name} does not fit {new.native_type}, so nothing was changed. "
        f"{reason} Fix such values first, or choose a wider type.",
    )
