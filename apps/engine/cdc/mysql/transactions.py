"""Goes through a stretch of the log, transaction by transaction.

An XA transaction's rows are logged when it is prepared, and become visible at a later commit. So a position
remembers where the rows of the undecided ones are, and they are read again once the commit is in the log.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from hashlib import sha256

from apps.engine.cdc.mysql.events import CRASH, FORMAT_DESCRIPTION, Event, LogUnreadable
from apps.engine.cdc.mysql.position import BinlogPosition, Place, Prepared
from apps.engine.cdc.mysql.rows import CHANGES
from apps.engine.cdc.mysql.statements import COMPRESSED_QUERY, find_changed, read_query
from apps.engine.cdc.mysql.tables import Tables

QUERIES = (2, COMPRESSED_QUERY)
XID, LOAD_QUERY, TABLE_MAP, INCIDENT, XA_PREPARE = 16, 18, 19, 26, 38
GTIDS = frozenset((33, 34, 42, 162))  # one of these begins each transaction
# Markers and comments, and values for a statement that follows.
WITHOUT_ROWS = frozenset((3, 4, 5, 9, 11, 13, 14, 17, 28, 29, 35, 36, 37, 160, 161, 163))
AS_STATEMENT = "a session logged a statement in place of its rows. Check its binlog_format"
MOST_PREPARED = 100
AFTER_ALL: Place = (2**63, 0)


class Transactions:
    def __init__(self, tables: Tables, starts: Sequence[BinlogPosition], committed: BinlogPosition) -> None:
        self.tables, self.starts, self.committed = tables, starts, committed
        self.count = 0
        self.first_commit_at: datetime | None = None
        self.first = self._began = min(start.place for start in starts)
        carried = {span for start in starts for span in start.prepared}
        self._spans = {xid: (begin, end) for xid, begin, end in carried if xid}
        self._undecided = dict(self._spans)
        self._just_committed: list[Prepared] = []
        # The rows of XA transactions that have committed, and are in an earlier stretch.
        self.earlier = {(begin, end) for xid, begin, end in carried if not xid}
        self._xid, self._last_at = "", 0

    def list_prepared(self) -> tuple[Prepared, ...]:
        """Return what the next position must remember. A commit that it has forgotten compares all tables."""
        undecided = [(xid, *span) for xid, span in self._undecided.items()]
        return (*undecided[-MOST_PREPARED:], *self._just_committed)

    def read(self, events: Iterable[Event]) -> None:
        tables, previous = self.tables, self.first
        for kind, at, place, body in events:
            if kind in CHANGES:
                tables.note_rows(kind, body, place)
            elif kind == TABLE_MAP:
                tables.note_map(body)
            elif kind in GTIDS:
                self._end_transaction()
                self._began = previous
            elif kind == XID:
                pass
            elif kind in QUERIES:
                self._read_query(kind, body, place)
            elif kind == XA_PREPARE:
                if not body[0]:  # or else it has committed in one phase
                    self._spans[self._xid] = self._began, place
                    if place <= self.committed.place:
                        self._undecided[self._xid] = self._began, place
            else:
                self._read_other(kind, at, place)
                previous = place
                continue
            previous, self._last_at = place, at
        self._end_transaction()

    def read_earlier(self, events: Iterable[Event]) -> None:
        """Take the rows of the `earlier` transactions from events that span them."""
        spans = sorted(self.earlier, reverse=True)
        for kind, _, place, body in events:
            while spans and place > spans[-1][1]:
                spans.pop()
            if not spans or place <= spans[-1][0]:
                continue
            if kind in CHANGES:
                self.tables.note_rows(kind, body, AFTER_ALL)
            elif kind == TABLE_MAP:
                self.tables.note_map(body)
            elif kind == LOAD_QUERY or (
                kind in QUERIES and find_changed(read_query(kind, body)[1], "") is None
            ):
                self.tables.note_unknown(AS_STATEMENT, AFTER_ALL)

    def _end_transaction(self) -> None:
        if self.tables.is_touched:
            self.count += 1
            self.first_commit_at = self.first_commit_at or datetime.fromtimestamp(self._last_at, UTC)
        self.tables.end_transaction()

    def _read_query(self, kind: int, body: bytes, place: Place) -> None:
        database, statement = read_query(kind, body)
        if statement.startswith(b"XA "):
            _, verb, xid = statement.split(b" ", 2)
            self._xid = sha256(xid).hexdigest()[:16]
            if verb in (b"COMMIT", b"ROLLBACK"):
                self._decide(place, commits=verb == b"COMMIT")
        elif statement != b"BEGIN":
            if (names := find_changed(statement, database)) is None:
                self.tables.note_unknown(AS_STATEMENT, place)
            elif names:
                self.tables.note_defined(names, place)

    def _decide(self, place: Place, *, commits: bool) -> None:
        span, is_passed = self._spans.pop(self._xid, None), place <= self.committed.place
        if is_passed:
            self._undecided.pop(self._xid, None)
        if not commits:
            return
        if not span:
            self.tables.note_unknown("an XA transaction has committed whose rows were logged earlier", place)
            return
        if any(span[0] < start.place < place for start in self.starts):
            self.earlier.add(span)
        if is_passed:
            # MariaDB counts an XA commit as visible a moment before it is, so the next run looks again.
            self._just_committed = [*self._just_committed[1 - MOST_PREPARED :], ("", *span)]

    def _read_other(self, kind: int, at: int, place: Place) -> None:
        if kind == FORMAT_DESCRIPTION:
            starts = (start for start in self.starts if start.place[0] == place[0])
            if not all(start.is_in_file(at, self.committed.resets) for start in starts):
                raise LogUnreadable
        elif kind == CRASH:
            if not self.tables.server.is_durable:
                reason = (
                    "the server has crashed, and its settings let a crash lose part of the log or the rows"
                )
                self.tables.note_unknown(reason, place)
        elif kind == INCIDENT:
            self.tables.note_unknown("the server has reported changes that it could not log", place)
        elif kind == LOAD_QUERY:
            self.tables.note_unknown(AS_STATEMENT, place)
        elif kind not in WITHOUT_ROWS:
            self.tables.note_unknown(f"the binary log has an event of the unknown type {kind}", place)
