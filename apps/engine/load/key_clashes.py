"""Refuses distinct keys of a source that the target takes for one, such as a and A in `citext`.

Their rows would share one row of the target, and overwrite each other on every run.
"""

from apps.engine.compare.differences import Differences
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import quote
from apps.engine.errors import StepError
from apps.engine.load.plan import Plan
from apps.engine.load.staging import LOOSELY_MATCHED


def check_staged_keys(
    plan: Plan, stage: TempTable, found: Differences | None = None, *, holds_extra: bool = False
) -> None:
    """Raise if two staged keys clash, or if one clashes with a key that `found` has on both sides.

    With `holds_extra`, the keys that the source has lost count too, since they are deleted after the merge.
    """
    database = stage.database
    loose = [
        quote(column.name)
        for column in plan.key_columns
        if column.kind in LOOSELY_MATCHED and column.name not in plan.scope
    ]
    # A merge into MySQL matches keys exactly, and the table's unique index rejects the second row.
    if not loose or database.system == "mysql":
        return
    differs = database.render_difference([f"t.{name}" for name in loose], [f"s.{name}" for name in loose])

    def join(other: str) -> str:
        return f"FROM {stage.name.sql} AS s JOIN {other} AS t ON {stage.same_key} WHERE {differs}"

    key = ", ".join(map(quote, plan.key))
    repeated = f"(SELECT {key} FROM {stage.name.sql} GROUP BY {key} HAVING count(*) > 1)"
    has_clash = bool(database.query(f"SELECT 1 {join(repeated)} LIMIT 1"))
    if holds_extra and not has_clash:
        has_clash = bool(database.query(f"SELECT 1 {join(stage.target.sql)} LIMIT 1"))
    elif found and not has_clash:
        # A row whose key the source has lost may be overwritten: its key has changed from a to A.
        sql = f"SELECT {', '.join(f't.{quote(name)}' for name in plan.names)} {join(stage.target.sql)}"
        has_clash = found.has_source_key(database.read_stored(sql, {}, plan.targets))
    if has_clash:
        raise StepError(
            "key_not_unique",
            f"The source has keys that {plan.table.name} takes for the same, such as a and A, or 1.0 and "
            f"1.00, so nothing was loaded. Give {', '.join(plan.key)} a type and a collation that tell them "
            "apart, or name another `key`.",
        )
