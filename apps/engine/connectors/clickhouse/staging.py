"""A load is built in a table of its own, which is then moved into the target or takes its place."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from threading import Event
from uuid import UUID

from apps.engine.connectors.clickhouse.session import Session
from apps.engine.connectors.clickhouse.types import quote
from apps.engine.connectors.tables import Condition, TableName
from apps.engine.errors import StepError

PREFIX = "towpath_stage_"
PARTS = "FROM system.parts WHERE database = :schema AND table = :name AND active"
MUTATIONS = "FROM system.mutations WHERE database = :schema AND table = :name"
TABLE = "FROM system.tables WHERE database = :schema AND name = :name"
LIST_STORED = """
    SELECT name FROM system.columns
    WHERE database = :schema AND table = :name AND default_kind NOT IN ('ALIAS', 'EPHEMERAL')
"""


@dataclass(frozen=True)
class Stage:
    schema: str
    target: str
    name: str
    identity: str = ""  # its UUID, which stays with it under any name
    before: str = ""  # the target's fingerprint when staging began; empty if there was no such table
    appends: bool = False  # whether its rows join the target's, and do not replace them
    new_columns: Sequence[str] = ()  # the declarations that the target lacks

    @property
    def due(self) -> str:
        """The name whose adoption commits an append."""
        return f"{self.name}_due"

    @property
    def replaces(self) -> bool:
        return bool(self.before) and not self.appends

    def check_target(self, session: Session) -> None:
        """Raise if the target changed. Others may add rows during an append, but a swap would drop them."""
        if take_fingerprint(session, self.schema, self.target, rows=not self.appends) != self.before:
            change = "altered" if self.appends else "wrote to"
            message = (
                f"Something else {change} {self.target} during the load, so nothing was written. Run again."
            )
            raise StepError("table_changed", message, transient=True)


def name_stage(claim: UUID | str, number: int | str = "") -> str:
    return f"{PREFIX}{UUID(str(claim)).hex}_{number}"


def find_claim(name: str) -> str:
    """Return the claim in a stage's name, or "" for any other name."""
    found = re.match(f"{PREFIX}([0-9a-f]{{32}})_", name)
    return str(UUID(found[1])) if found else ""


def quote_table(schema: str, name: str) -> str:
    return f"{quote(schema)}.{quote(name)}"


def find_identity(session: Session, schema: str, name: str) -> str:
    found = session.query(f"SELECT toString(uuid) {TABLE}", schema=schema, name=name)
    return found[0][0] if found else ""


def take_fingerprint(session: Session, schema: str, name: str, *, rows: bool = True) -> str:
    """Hash a table's definition and, with `rows`, its inserts and mutations. A merge changes nothing."""
    if not rows:
        sql = f"SELECT concat(toString(uuid), hex(SHA256(create_table_query))) {TABLE}"
        return "".join(text for (text,) in session.query(sql, schema=schema, name=name))
    [row] = session.query(
        f"SELECT (SELECT toString(groupArray((uuid, metadata_modification_time))) {TABLE}), "
        f"(SELECT max(mutation_id) {MUTATIONS}), (SELECT sum(cityHash64(partition_id, top)) "
        f"FROM (SELECT partition_id, max(max_block_number) AS top {PARTS} GROUP BY partition_id))",
        schema=schema,
        name=name,
    )
    return "" if row[0] == "[]" else " ".join(map(str, row))


def check_database(session: Session, schema: str) -> None:
    found = session.query("SELECT engine FROM system.databases WHERE name = :schema", schema=schema)
    if found != [["Atomic"]]:
        state = f"has the engine {found[0][0]}" if found else "is not there"
        raise StepError(
            "unsafe_target",
            f"The database {schema} {state}. A load can be published at once only in an Atomic database.",
        )


def check_table(session: Session, table: TableName) -> None:
    place = {"schema": table.schema, "name": table.name}
    if not (found := session.query(f"SELECT engine, dependencies_table {TABLE}", **place)):
        return
    [(engine, views)] = found
    if not re.fullmatch(r"(?!Replicated|Shared)\w*MergeTree", engine):
        cause = f"has the engine {engine}, which cannot take a whole load at once"
    elif views:
        cause = f"feeds the materialized view {', '.join(views)}, which would not see the rows"
    elif session.query(f"SELECT 1 {MUTATIONS} AND NOT is_done", **place):
        message = f"A mutation of {table} is still running. Try again when it has ended."
        raise StepError("table_busy", message, transient=True)
    else:
        return
    message = f"{table} {cause}, so nothing was written. Load into a MergeTree table of Towpath's own."
    raise StepError("unsafe_target", message)


def await_last_use(session: Session, schema: str, name: str, *, seconds: float, stopped: Event) -> bool:
    """Wait for statements that opened a table under its earlier name. Return False if it stays detached.

    A user cannot list others' statements, but the server attaches no table that one of them still holds.
    """
    table, deadline = quote_table(schema, name), time.monotonic() + seconds
    session.query(f"DETACH TABLE IF EXISTS {table}")
    while True:
        try:
            session.query(f"ATTACH TABLE IF NOT EXISTS {table}")
        except StepError as error:
            if error.code == "table_already_exists":
                if time.monotonic() > deadline or stopped.wait(0.1):
                    return False
                continue
            if error.code not in ("cannot_get_create_table_query", "unknown_table"):
                raise
        return True


def copy_other_rows(session: Session, table: TableName, stage: str, scope: Condition) -> None:
    """Copy the rows outside a scope into a stage, which is given as SQL."""
    place = {"schema": table.schema, "name": table.name}
    names = ", ".join(quote(name) for (name,) in session.query(LIST_STORED, **place))
    [(engine,)] = session.query(f"SELECT engine {TABLE}", **place)
    # Which of two versions of a row is the later can lie in the order of their parts, which a copy loses.
    final = "" if engine == "MergeTree" else "FINAL"
    session.query(
        f"INSERT INTO {stage} ({names}) SELECT {names} FROM {table.sql} {final} "
        f"WHERE NOT ifNull({scope.sql}, false) SETTINGS insert_allow_materialized_columns = 1",
        **scope.values,
    )


def hand_over(session: Session, stage: Stage) -> None:
    """Move a committed append into its target. Anyone may repeat this, since a partition moves only once."""
    due, target = quote_table(stage.schema, stage.due), quote_table(stage.schema, stage.target)
    try:
        for declaration in stage.new_columns:
            session.query(f"ALTER TABLE {target} ADD COLUMN IF NOT EXISTS {declaration}")
        for (partition,) in session.query(
            f"SELECT DISTINCT partition_id {PARTS}", schema=stage.schema, name=stage.due
        ):
            session.query(
                f"ALTER TABLE {due} MOVE PARTITION ID :partition TO TABLE {target}", partition=partition
            )
    except StepError as error:
        # Whoever finishes first drops it.
        if find_identity(session, stage.schema, stage.due):
            message = f"Committed rows wait in {stage.due} for {stage.target} to take them. {error.message}"
            raise StepError(error.code, message, transient=error.transient) from None
