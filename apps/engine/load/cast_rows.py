"""Casts batches to the target's column types, and rejects rows whose values would not be stored exactly."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Kind
from apps.engine.connectors.database import Database
from apps.engine.load.plan import Plan
from apps.engine.values.arrays import keep
from apps.engine.values.casts import Fit, Problem, cast
from apps.engine.values.guessed import find_changed
from apps.engine.values.numbers import holds_nan
from apps.engine.values.row_errors import RowErrors

NULL_KEY = Problem("null_key", "The value is missing, and the column is part of the key.")


def cast_batches(batches: Iterable[Batch], plan: Plan, target: Database) -> Generator[Batch, None, None]:
    """Cast batches lazily. The target is queried up front, so another thread may consume the result."""
    fits = [target.plan_fit(*pair) for pair in zip(plan.sources, plan.targets, strict=True)]
    return (_cast_batch(batch, plan, target, fits) for batch in batches)


def _cast_batch(batch: Batch, plan: Plan, target: Database, fits: Sequence[Fit | None]) -> Batch:
    target.monitor.check()
    arrays, faults = [], RowErrors()
    for values, source, column, fit in zip(batch.data.columns, plan.sources, plan.targets, fits, strict=True):
        if source.kind is Kind.FLOAT and not source.native_type and column.name in plan.guessed:
            # In a text file NaN stands for a missing number. The reader could not know this new column.
            values = values if holds_nan(column) else keep(values, pc.not_equal(values, "NaN"))
        result = cast(values, source, column)
        problems = result.problems | target.find_altered(result.values, column)
        if column.name in plan.guessed and source.kind is not column.kind:
            problems |= find_changed(values, result.values, column)
        if fit:
            result = fit(result.values)
            problems |= result.problems
        arrays.append(result.values)
        if column.name in plan.key:
            problems = {at: NULL_KEY if found.code == "not_null" else found for at, found in problems.items()}
        faults.note(source.name, problems, values)
    data = pa.record_batch(arrays, [source.name for source in plan.sources])
    return faults.remove(replace(batch, data=data, original=batch.source_rows))
