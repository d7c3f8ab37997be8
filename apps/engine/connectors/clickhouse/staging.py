"""A table's next version, which is built under another name and takes its place in one statement."""

import re
from dataclasses import dataclass
from uuid import UUID

from apps.engine.connectors.clickhouse.session import Session
from apps.engine.connectors.clickhouse.types import quote
from apps.engine.connectors.database import TableName
from apps.engine.errors import StepError

PARTS = "FROM system.parts WHERE database = :schema AND table = :name AND active"
MUTATIONS = "FROM system.mutations WHERE database = :schema AND table = :name"
TABLE = "FROM system.tables WHERE database = :schema AND name = :name"


@dataclass(frozen=True)
class Swap:
    schema: str
    target: str
    stage: str
    identity: str  # the staged table's UUID, which stays with it under any name
    before: str  # the target's fingerprint when staging began; empty if there was no such table


def name_stage(claim: UUID | str, number: int | str = "") -> str:
    return f"towpath_stage_{UUID(str(claim)).hex}_{number}"


def spell(schema: str, name: str) -> str:
    return f"{quote(schema)}.{quote(name)}"


def find_identity(session: Session, schema: str, name: str) -> str:
    found = session.query(f"SELECT toString(uuid) {TABLE}", schema=schema, name=name)
    return found[0][0] if found else ""


def take_fingerprint(session: Session, schema: str, name: str) -> str:
    """Changes with any insert, mutation or new column, and not when the server merges parts."""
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
    [(engine, views)] = session.query(f"SELECT engine, dependencies_table {TABLE}", **place)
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


def link_rows(session: Session, table: TableName, stage: str) -> None:
    """Give the stage the table's rows. The server links their files, and copies nothing."""
    place = {"schema": table.schema, "name": table.name}
    for (partition,) in session.query(f"SELECT DISTINCT partition_id {PARTS}", **place):
        session.query(
            f"ALTER TABLE {spell(table.schema, stage)} ATTACH PARTITION ID :partition "
            f"FROM {spell(table.schema, table.name)}",
            partition=partition,
        )
