"""Casts a batch to its target's columns, and takes out the rows that would not arrive exact."""

from dataclasses import replace

import pyarrow as pa

from apps.engine.columns import Batch
from apps.engine.connectors.database import Database
from apps.engine.copying.plan import Plan
from apps.engine.values.casts import Problem, cast
from apps.engine.values.faults import Faults

NULL_KEY = Problem("null_key", "The value is missing, and the column is part of the key.")


def screen(batch: Batch, plan: Plan, target: Database) -> Batch:
    target.monitor.check()
    arrays, faults = [], Faults()
    for values, source, column in zip(batch.data.columns, plan.sources, plan.targets, strict=True):
        result = cast(values, source, column)
        arrays.append(result.values)
        problems = result.problems | target.find_altered(result.values, column)
        if column.name in plan.key:
            problems = {at: NULL_KEY if found.code == "not_null" else found for at, found in problems.items()}
        faults.note(source.name, problems, values)
    data = pa.record_batch(arrays, [source.name for source in plan.sources])
    return faults.remove(replace(batch, data=data, original=batch.source_rows))
