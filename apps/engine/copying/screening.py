"""Casts a batch to its target's columns, and takes out the rows that would not arrive exact."""

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Reject
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.copying.plan import Plan
from apps.engine.values.casts import Problem, cast

NULL_KEY = Problem("null_key", "The value is missing, and the column is part of the key.")


def screen(batch: Batch, plan: Plan, target: Database) -> Batch:
    target.monitor.check()
    arrays = []
    # For each bad row, its first bad column and what is wrong with it.
    faults: dict[int, tuple[str, Problem]] = {}
    for values, source, column in zip(batch.data.columns, plan.sources, plan.targets, strict=True):
        result = cast(values, source, column)
        arrays.append(result.values)
        for index, problem in (result.problems | target.find_altered(result.values, column)).items():
            null_key = problem.code == "not_null" and column.name in plan.key
            faults.setdefault(index, (source.name, NULL_KEY if null_key else problem))
    names = [source.name for source in plan.sources]
    data = pa.record_batch(arrays, names)
    if not faults:
        return Batch(data, batch.lines, batch.file, batch.rejects)

    bad = pc.is_in(number_rows(0, len(data)), pa.array(list(faults), pa.int64()))
    rows = batch.data.rename_columns(names).filter(bad).to_pylist()
    lines = batch.lines.filter(bad).to_pylist()
    rejects = [
        Reject(problem.code, problem.reason, name, row[name], batch.file, line, row)
        for (_, (name, problem)), row, line in zip(sorted(faults.items()), rows, lines, strict=True)
    ]
    good = pc.invert(bad)
    return Batch(data.filter(good), batch.lines.filter(good), batch.file, (*batch.rejects, *rejects))
