"""Reads the keys that changed from the binary log. The server keeps nothing for a step, and knows of none."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import ChangeLog, LoggedTable, Position, Requirement, Stretch, refuse
from apps.engine.cdc.mysql.cascades import Cascades
from apps.engine.cdc.mysql.catalog import LOGGED_ENGINES, find_merged, read_definitions
from apps.engine.cdc.mysql.events import Event, LogUnreadable, read_events
from apps.engine.cdc.mysql.position import SLACK_SECONDS, BinlogPosition, Place
from apps.engine.cdc.mysql.requirements import list_requirements
from apps.engine.cdc.mysql.server import Server
from apps.engine.cdc.mysql.statements import find_changed, read_query
from apps.engine.cdc.mysql.tables import Tables, is_named
from apps.engine.cdc.mysql.transactions import AFTER_ALL, QUERIES, Transactions
from apps.engine.connectors.mysql.database import MySQL
from apps.engine.connectors.tables import TableName
from apps.engine.errors import SourceMoved, StepError, Stopped

ANOTHER_SERVER = "the connection now leads to another server"
UNREADABLE = "the binary log is off, or the user may not read it"
REPLACED = "the binary log was reset, restored or damaged"


class BinaryLog(ChangeLog):
    def __init__(self, source: MySQL) -> None:
        self.source, self.server = source, Server(source.session)
        self._files: dict[str, int] = {}
        self._is_readable = False

    def prepare(self, tables: Sequence[TableName], joining: Sequence[TableName] = ()) -> Position:
        if lacking := self.list_requirements(tables):
            raise refuse(self.source.endpoint.name, lacking)
        return str(self.server.find_committed())

    def list_requirements(self, tables: Sequence[TableName] = ()) -> list[Requirement]:
        self.server = Server(self.source.session)
        return list_requirements(self.server, tables)

    def open_snapshot(self, tables: Sequence[TableName]) -> dict[TableName, LoggedTable]:
        server = self.server
        self._is_readable = server.shows_log
        # The snapshot holds all that is before the one place, and nothing that is after the other.
        if self._is_readable:
            self._committed = server.find_committed()
        self.source.begin_reading()
        if self._is_readable:
            self._end, self._files = server.find_end(), {}
        self._definitions = read_definitions(server, tables)
        unlogged = "" if server.logs_replicated_changes else server.variables.get("gtid_slave_pos", "")
        logged = {name: definition.describe(unlogged) for name, definition in self._definitions.items()}
        for table in find_merged(server, self._definitions):
            logged[table] = replace(logged[table], obstacle="it may be written through a MERGE table")
        if self._is_readable and any(server.filters):
            cascades = Cascades(server, self._definitions)
            for parent in (parent for parent in cascades.keys if not server.logs_schema(parent.schema)):
                obstacle = f"its foreign keys lead to {parent}, which the binary log leaves out"
                for child in cascades.follow_any(parent) & logged.keys():
                    logged[child] = replace(logged[child], obstacle=obstacle)
        folded = {table: server.fold_table(table.schema, table.name) for table in tables}
        return {table: logged[name] for table, name in folded.items() if name in logged}

    def explain_lost(self, position: Position) -> str:
        if not self._is_readable:
            return UNREADABLE
        start, now = BinlogPosition.parse(position), self._committed
        if not start or start.server != now.server:
            return ANOTHER_SERVER
        if start.host != now.host and self.server.started_at < start.taken_at - SLACK_SECONDS:
            return ANOTHER_SERVER
        if start.stem != now.stem or start.place > self._end:
            return REPLACED
        if start.place[0] == self._end[0]:
            return ""
        self._files = self._files or self.server.list_files()
        if (file := start.name_file(start.place[0])) not in self._files:
            return f"the server has purged {file} from its binary log"
        return REPLACED if start.place[1] > self._files[file] else ""

    def read(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> Stretch:
        if not self._is_readable:
            changes.lose(UNREADABLE)
            return Stretch("")
        now = self._committed
        parsed = {text: start for text in set(starts.values()) if (start := BinlogPosition.parse(text))}
        if not parsed:
            return Stretch(str(now))
        if all(map(self._is_current, parsed.values())):
            fullest = max(parsed, key=lambda text: (len(parsed[text].prepared), text))
            return Stretch(fullest, is_silent=self._logs_everything())
        # Every position was safe when it was taken, and still is.
        now = replace(now, place=max(now.place, *(start.place for start in parsed.values())))
        places = {table: parsed[text].place for table, text in starts.items()}
        tables = Tables(self.server, self._definitions, places, changes)
        found = Transactions(tables, list(parsed.values()), now)
        try:
            with closing(self._read(found.first, self._end)) as events:
                found.read(events)
        except LogUnreadable:
            changes.lose(REPLACED)
            return Stretch(str(self._committed))
        if spans := found.earlier:
            try:
                with closing(self._read(min(spans)[0], max(spans)[1])) as events:
                    found.read_earlier(events)
            except LogUnreadable:
                tables.note_unknown(
                    "the rows of an XA transaction were purged from the binary log", AFTER_ALL
                )
        end = replace(now, prepared=found.list_prepared())
        return Stretch(str(end), found.count, found.first_commit_at, self._count_bytes(found.first, end))

    def _count_bytes(self, start: Place, end: BinlogPosition) -> int:
        files = map(end.name_file, range(start[0], end.place[0]))
        return max(0, sum(self._files.get(file, 0) for file in files) - start[1] + end.place[1])

    def _logs_everything(self) -> bool:
        engines = {definition.engine.lower() for definition in self._definitions.values()}
        return not any(self.server.filters) and engines <= {*LOGGED_ENGINES, "memory", ""}

    def _is_current(self, start: BinlogPosition) -> bool:
        """Return whether nothing has been logged since a position. A new log can reach the same place."""
        return (
            (start.place, start.resets) == (self._end, self._committed.resets)
            and self.server.started_at <= start.taken_at + SLACK_SECONDS
            and all(xid for xid, _, _ in start.prepared)
        )

    def _read(self, start: Place, end: Place) -> Generator[Event, None, None]:
        return read_events(self.source.session, self._committed, start, end)

    def check_snapshot(self, tables: Sequence[TableName]) -> None:
        if self.source.session.is_snapshot_too_old:
            raise SourceMoved(tables[0] if len(tables) == 1 else "A table")
        # A table that has been read cannot be altered until the snapshot ends, so later events do not matter.
        if not (tables and self._is_readable) or (end := self.server.find_end()) == self.server.logged:
            return
        try:
            with closing(self._read(self.server.logged, end)) as events:
                queries = (read_query(kind, body) for kind, _, _, body in events if kind in QUERIES)
                names = {name for database, text in queries for name in find_changed(text, database) or ()}
        except LogUnreadable:
            raise SourceMoved(tables[0]) from None
        for table in tables:
            if is_named(self.server, self.server.fold_table(table.schema, table.name), names):
                raise SourceMoved(table)

    def confirm(self, position: Position) -> None:
        with suppress(StepError, Stopped):
            self.source.query("ROLLBACK")

    def format_position(self, position: Position) -> str:
        found = BinlogPosition.parse(position)
        return f"{found.name_file(found.place[0])}:{found.place[1]}" if found else position
