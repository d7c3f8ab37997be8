"""Reads a target's rows from inside a load's transaction."""

from collections.abc import Iterator

from apps.engine.columns import Batch
from apps.engine.connectors.database import Database, quote_all
from apps.engine.definition.copy import SourceSpec
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope


def read_target(target: Database, plan: Plan) -> Iterator[Batch]:
    """Yield the plan's target columns, for the rows of its scope."""
    rows, spec = (
        match_scope(plan.scope),
        SourceSpec(connection=target.endpoint.name, table=plan.table.name.text),
    )
    if plan.scope:
        query = f"SELECT {quote_all(plan.names)} FROM {plan.table.name.sql} WHERE {rows.sql}"
        spec = SourceSpec(connection=target.endpoint.name, query=query)
    reader = target.read(spec, rows.values)
    reader.keeps_snapshot = True
    reader.select(dict(zip(plan.names, plan.targets, strict=True)))
    return reader.batches()
