"""The ledger of a database with transactions: one table, written together with the rows."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from apps.engine.connectors.database import RowRefused, Transactional
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.job import Outcome
from apps.engine.ledger import IDLE, NAME, REPEATABLE, Ledger, Record, refuse_overtaken

COLUMNS = (
    "claim TEXT PRIMARY KEY, outcome TEXT NOT NULL, stream TEXT, seq BIGINT, state TEXT, counts TEXT, "
    "claimed_at TIMESTAMP WITH TIME ZONE NOT NULL DEFAULT CURRENT_TIMESTAMP, UNIQUE (stream, seq)"
)
PRUNE_EVERY = 20  # records of a stream


def tag(claim: UUID) -> str:
    return f"towpath {claim}"


class LedgerTable(Ledger):
    length = "length"  # the function that counts characters

    def __init__(self, database: Transactional) -> None:
        self.database = database
        self.name = database.locate(NAME)
        self.table = self.name.sql
        self.found = False
        self.transactional = True

    def claim(self, claim: UUID, *, transactional: bool) -> Outcome | None:
        self.prepare()
        self.transactional = transactional
        if transactional:
            self.database.begin()
        self.database.tag_session(tag(claim))
        return None if self._enter(str(claim), "open") else self._read(claim)[0]

    def read_each(self, streams: Sequence[str]) -> list[Record | None]:
        names = {f"stream{place}": stream for place, stream in enumerate(streams)}
        sql = " UNION ALL ".join(
            f"SELECT * FROM (SELECT stream, seq, state, counts FROM {self.table} "
            f"WHERE stream = :{name} ORDER BY seq DESC LIMIT 1) AS {name}"
            for name in names
        )
        found = {record.stream: record for record in self._query(sql, **names)}
        return [found.get(stream) for stream in streams]

    def read_since(self, stream: str, claim: UUID) -> list[Record]:
        first = f"SELECT seq FROM {self.table} WHERE claim = :claim AND stream = :stream"
        sql = f"SELECT stream, seq, NULL, counts FROM {self.table} WHERE stream = :stream"
        return self._query(f"{sql} AND seq >= ({first}) ORDER BY seq", stream=stream, claim=str(claim))

    def list_streams(self, prefix: str) -> list[str]:
        if not self._exists():
            return []
        start = f"substr(stream, 1, {self.length}(:prefix))"
        sql = f"SELECT stream FROM ({self.render_streams()}) AS listed WHERE {start} = :prefix"
        found = self.database.query(sql, prefix=prefix, end=prefix + chr(sys.maxunicode))
        return sorted(stream for (stream,) in found)

    def render_streams(self) -> str:
        """Return a query for distinct streams that has all from `:prefix` to `:end`, and reads few rows."""
        return f"SELECT DISTINCT stream FROM {self.table} WHERE stream >= :prefix AND stream < :end"

    def commit(self, claim: UUID, summary: dict[str, Any], records: Sequence[Record], *, keep: int) -> None:
        counts = json.dumps(summary)
        if not self.database.execute(
            f"UPDATE {self.table} SET outcome = 'done', counts = :counts WHERE claim = :claim",
            claim=str(claim),
            counts=counts,
        ):
            message = f"The step removed its own entry from {NAME}. Leave that table alone."
            raise StepError("ledger_changed", message)
        for index, record in enumerate(records):
            # A row holds one stream, and a reset writes many.
            row = f"{claim}/{index}" if index else str(claim)
            if index:
                self._enter(row, "done")
            self._store(row, record, 1 if record.is_part else keep)
        if self.transactional:
            self.database.commit()
        if summary.get(IDLE) or summary.get(REPEATABLE):
            self._prune([record for record in records if record.seq % PRUNE_EVERY == 0], keep)

    def _prune(self, records: Sequence[Record], keep: int) -> None:
        """Delete the streams' older rows whose loads do no harm if repeated. It follows the commit."""
        with suppress(StepError, Stopped):  # The connection's user need not be allowed to delete.
            for record in records:
                self.database.execute(
                    f"DELETE FROM {self.table} WHERE stream = :stream AND seq <= :seq "
                    "AND (counts IS NULL OR counts LIKE :idle OR counts LIKE :repeatable)",
                    stream=record.stream,
                    seq=record.seq - keep,
                    idle=f'%"{IDLE}": true}}',
                    repeatable=f'%"{REPEATABLE}": true}}',
                )

    def settle(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        self.database.end_session(tag(claim))
        self.prepare()
        self.database.begin(short_wait=True)
        self._enter(str(claim), "fenced")
        found = self._read(claim)
        try:
            self.database.commit()
        except CommitInDoubt as doubt:
            raise StepError("connection_failed", str(doubt), transient=True) from None
        return found

    def render_definition(self) -> str:
        return f"CREATE TABLE {self.table} ({COLUMNS})"

    def _store(self, row: str, record: Record, keep: int) -> None:
        try:
            self.database.execute(
                f"UPDATE {self.table} SET stream = :stream, seq = :seq, state = :state WHERE claim = :claim",
                claim=row,
                stream=record.stream,
                seq=record.seq,
                state=None if record.state is None else json.dumps(record.state),
            )
        except RowRefused:
            raise refuse_overtaken() from None
        if record.seq <= keep:
            return
        # The rows stay, since each is the only proof that its claim committed.
        self.database.execute(
            f"UPDATE {self.table} SET state = NULL "
            "WHERE stream = :stream AND seq <= :seq AND state IS NOT NULL",
            stream=record.stream,
            seq=record.seq - keep,
        )

    def _query(self, sql: str, **parameters: str) -> list[Record]:
        if not self._exists():
            return []
        return [
            Record(stream, seq, json.loads(held or "null"), json.loads(summary or "{}"))
            for stream, seq, held, summary in self.database.query(sql, **parameters)
        ]

    def _enter(self, claim: str, outcome: Outcome) -> int:
        return self.database.execute(
            f"INSERT INTO {self.table} (claim, outcome) VALUES (:claim, :outcome) "
            "ON CONFLICT (claim) DO NOTHING",
            claim=claim,
            outcome=outcome,
        )

    def _read(self, claim: UUID) -> tuple[Outcome, dict[str, Any] | None]:
        [(outcome, summary)] = self.database.query(
            f"SELECT outcome, counts FROM {self.table} WHERE claim = :claim", claim=str(claim)
        )
        return outcome, json.loads(summary or "null")

    def _exists(self) -> bool:
        self.found = self.found or self.database.has_table(self.name)
        return self.found

    def prepare(self) -> None:
        """Create the ledger table if it is missing. Call this before any write, outside its transaction."""
        if self._exists():
            return
        definition = self.render_definition()
        message = (
            f"Connection {self.database.endpoint.name} may not create the table in which Towpath records "
            f"what it has committed. Grant its user CREATE on the schema {self.name.schema}, which Undo and "
            f"Repair need too. Or have the database's owner run: {definition}; "
            "and grant SELECT, INSERT, UPDATE and DELETE on it to the connection's user."
        )
        self.database.create_own_table(self.name, definition, StepError("no_ledger", message))
