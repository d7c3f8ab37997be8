"""The column in which `deletes: mark` records when a row was found to be deleted at the source."""

from dataclasses import replace
from datetime import UTC, datetime

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import Database
from apps.engine.definition.copy import DELETED_AT, CopySpec
from apps.engine.errors import StepError
from apps.engine.load.history import TargetHistory
from apps.engine.load.plan import Plan
from apps.engine.load.scope import find_column


def find_mark_column(plan: Plan) -> Column | None:
    """Return the table's `_deleted_at`, unless the source fills it or it could not have been a mark."""
    column = find_column(plan.table, DELETED_AT)
    if not column or column.name in (*plan.names, *plan.table.computed) or not column.nullable:
        return None
    return column if column.kind in (Kind.TIMESTAMP, Kind.TIMESTAMPTZ, Kind.TEXT) else None


def may_have_marks(spec: CopySpec, history: TargetHistory) -> bool:
    """Return whether `_deleted_at` is Towpath's. A table may have such a column of its own."""
    return bool(spec.replica or spec.deletes != "keep" or history.state.get("has_marks"))


def add_mark_column(target: Database, plan: Plan) -> Plan:
    """Return the plan with a table that has `_deleted_at`, which is added if it is missing."""
    name = plan.table.name
    if find_mark_column(plan):
        return plan
    if column := find_column(plan.table, DELETED_AT):
        problem = f"{name} has it as {column.native_type}. Make it a timestamp that may be NULL"
        if column.name in plan.names:
            problem = "the source has a column of that name. Give that another with `rename`, or `exclude` it"
        raise StepError("bad_mark_column", f"`deletes: mark` needs the column {DELETED_AT}, and {problem}.")
    target.add_column(name, Column(DELETED_AT, Kind.TIMESTAMPTZ))
    target.monitor.log(f"Adding the column {DELETED_AT} to {name}, to mark deleted rows.")
    table = target.inspect(name)
    assert table is not None
    return replace(plan, table=table)


def render_now(column: Column) -> str:
    """Return a SQL literal for the present time in UTC, in whole seconds, which fit any precision."""
    has_zone = column.kind is not Kind.TIMESTAMP and column.system != "mysql"
    return f"'{datetime.now(UTC):%Y-%m-%d %H:%M:%S}{'+00:00' if has_zone else ''}'"
