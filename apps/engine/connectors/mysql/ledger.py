"""The ledger, and the tables and columns that a claim made ahead of its commit.

DDL would commit the load, so another session runs it. What it makes carries the claim in its comment, and is
dropped again, while still empty, by the step that fails or by whoever settles its claim.
"""

from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any
from uuid import UUID

from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.mysql.session import Session
from apps.engine.connectors.sql.ledger import LedgerTable, tag
from apps.engine.connectors.tables import TableName, quote
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError, Stopped
from apps.engine.job import Outcome
from apps.engine.ledger import Record
from apps.engine.monitor import Monitor

if TYPE_CHECKING:
    from apps.engine.connectors.mysql.database import MySQL

MAX_STREAM = 760
# Under a time limit, a session does not wait for a free connection.
CLEANUP_SECONDS = 300
LIST_MADE = """
    SELECT table_name, NULL FROM information_schema.tables
    WHERE table_schema = :schema AND table_comment = :tag
    UNION ALL SELECT table_name, column_name FROM information_schema.columns
    WHERE table_schema = :schema AND column_comment = :tag
"""
LIST_SCHEMAS = """
    SELECT schema_name FROM information_schema.schemata
    WHERE schema_name NOT IN ('information_schema', 'performance_schema', 'mysql', 'sys')
"""


def drop_unused(endpoint: Endpoint, mark: str, schemas: set[str] | None = None) -> None:
    """Drop the empty tables and columns that a claim created. This never fails, since they are harmless."""
    # With a monitor of its own, since it must also run after Stop.
    monitor = Monitor()
    with (
        suppress(StepError, Stopped),
        monitor.stopping_after(CLEANUP_SECONDS),
        closing(Session(endpoint, monitor)) as session,
    ):
        session.query("SET SESSION lock_wait_timeout = 3")
        for schema in schemas or [name for (name,) in session.query(LIST_SCHEMAS)]:
            for name, column in session.query(LIST_MADE, schema=schema, tag=mark):
                table = TableName(schema, name).sql
                used = f"{quote(column)} IS NOT NULL" if column else "TRUE"
                # The lock waits for other writers, and keeps them out until the drop.
                try:
                    session.query(f"LOCK TABLES {table} WRITE")
                except StepError as error:
                    if error.code != "insufficient_privilege":
                        raise
                if not session.query(f"SELECT 1 FROM {table} WHERE {used} LIMIT 1"):
                    session.query(
                        f"ALTER TABLE {table} DROP {quote(column)}" if column else f"DROP TABLE {table}"
                    )
                session.query("UNLOCK TABLES")


class MySQLLedger(LedgerTable):
    database: "MySQL"
    length = "char_length"

    def render_definition(self) -> str:
        definition = (
            f"CREATE TABLE {self.table} (claim VARCHAR(64) PRIMARY KEY, outcome VARCHAR(8) NOT NULL, "
            f"stream VARCHAR({MAX_STREAM}), seq BIGINT, state LONGTEXT, counts LONGTEXT, "
            "claimed_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP, UNIQUE (stream, seq)) "
        )
        return self.database.session.from_standard(definition + self.database.table_options, {})

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        self.database.check_writable(self.name)
        return super().claim(claim, transactional=transactional)

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        outcome, summary = super().settle(claim)
        if outcome == "fenced":
            drop_unused(self.database.endpoint, tag(claim))
        return outcome, summary

    def _store(self, row: str, record: Record, keep: int) -> None:
        if len(record.stream) > MAX_STREAM:
            message = f"The names of the workflow, step, table and loop item pass {MAX_STREAM} characters."
            raise StepError("name_too_long", f"{message} Shorten them.")
        super()._store(row, record, keep)

    def _enter(self, claim: str, outcome: Outcome) -> int:
        sql = f"INSERT INTO {self.table} (claim, outcome) VALUES (:claim, :outcome)"
        try:
            return self.database.execute(sql, claim=claim, outcome=outcome)
        except RowRefused as refusal:
            if refusal.code != "unique_violation":
                raise
            return 0
