"""Records the rows that a load adds and removes, in the load's own transaction. An update does both."""

from collections.abc import Mapping

from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo, quote, quote_all
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.ledger import Entry
from apps.engine.load.cascades import find_cascade
from apps.engine.undo.journal import Journal, Load


class Recorder:
    """Records one load's changes. On SQLite, temporary triggers do it.

    On PostgreSQL a trigger would lock readers out, so there each statement returns the rows that it wrote.
    """

    def __init__(self, database: Database, stream: Stream, job: Job) -> None:
        assert stream.table
        self.database, self.job = database, job
        self.journal = Journal(database)
        prior = stream.latest.seq if stream.latest else 0
        self.load = Load(job.claim.hex, stream.name, stream.table.text, prior, dict(stream.state) or None)
        self.rows = self.journal.name_rows(self.load.claim)
        self.needs_statements = database.system == "postgresql"

    def watch(self, table: TableInfo, key: list[str], *, replaces: bool, scope: Mapping[str, str]) -> None:
        database, load = self.database, self.load
        self.table = table
        if not self.needs_statements and not database.query(
            "SELECT 1 FROM sqlite_master WHERE name = :name AND rootpage > 0", name=table.name.name
        ):
            load.obstacle = f"{table.name} is a view or a virtual table."
            return
        load.columns = [[column.name, column.native_type] for column in table.columns]
        load.key, load.replaces, load.scope = key, replaces, dict(scope)
        names = {f"c{index}": quote(column.name) for index, column in enumerate(table.columns)}
        if self.needs_statements:
            chosen = ", ".join(f"{name} AS {kept}" for kept, name in names.items())
            database.execute(
                f"CREATE TABLE {self.rows} AS SELECT 0 AS sign, {chosen} FROM {table.name.sql} LIMIT 0"
            )
            return
        # Columns with no type convert nothing.
        database.execute(f"CREATE TABLE {self.rows} (sign, {', '.join(names)})")
        old, new = (
            f"INSERT INTO {self.rows} VALUES ({sign}, {', '.join(f'{row}.{n}' for n in names.values())});"
            for sign, row in ((-1, "OLD"), (1, "NEW"))
        )
        for event, body in (("INSERT", new), ("UPDATE", old + new), ("DELETE", old)):
            on = f"AFTER {event} ON main.{table.name.sql}"
            database.execute(f"CREATE TEMP TRIGGER towpath_{event}_{load.claim} {on} BEGIN {body} END")

    def render_recorded(self, sql: str, sign: int, returned: str = "*") -> str:
        """Wrap a statement so that it also records the rows that it writes."""
        if not self.needs_statements:
            return sql
        keeping = f"INSERT INTO {self.rows} SELECT {sign}, * FROM towpath_written"
        return f"WITH towpath_written AS ({sql} RETURNING {returned}) {keeping}"

    def update(self, sql: str, chosen: str) -> int:
        """Run and record an UPDATE. `chosen` is the FROM and WHERE of the rows `t` that it changes."""
        if not self.needs_statements:
            return self.database.execute(sql)
        kept = self.database.execute(
            f"INSERT INTO {self.rows} SELECT -1, t.* {chosen} FOR NO KEY UPDATE OF t"
        )
        if (updated := self.database.execute(self.render_recorded(sql, 1, "t.*"))) != kept:
            self.load.obstacle = f"A trigger or another program interfered with updating {self.table.name}."
        return updated

    def check_cascades(self, keys: str) -> None:
        to_delete = f"({quote_all(self.load.key)}) IN (SELECT {quote_all(self.load.key)} FROM {keys})"
        if child := find_cascade(self.database, self.table, to_delete):
            self.load.obstacle = f"Its deletions also changed rows of {child}, through a foreign key."

    def conclude(self, entry: Entry) -> None:
        load, keeping = self.load, self.job.keeping
        assert keeping
        load.head = entry.records[0].seq if entry.records else load.prior
        if load.obstacle:
            self.job.monitor.log(f"This load cannot be undone. {load.obstacle}")
        # The transaction may go on to load other tables.
        for event in ("INSERT", "UPDATE", "DELETE") if load.columns and not self.needs_statements else ():
            self.database.execute(f"DROP TRIGGER temp.towpath_{event}_{load.claim}")
        if load.columns and (load.obstacle or not self.database.query(f"SELECT 1 FROM {self.rows} LIMIT 1")):
            self.database.execute(f"DROP TABLE {self.rows}")
            load.columns = []
        if self.job.is_idle and not (load.columns or load.obstacle):
            # It must neither push earlier runs out of the journal nor stand in the way of their undo.
            self.journal.move_head(load.stream, load.prior, load.head)
            return
        entry.notes["kept_for"] = self.job.run_id
        self.journal.add(load, keeping.prefix, self.job.run_id)
        self.journal.prune(keeping.prefix, keeping.runs)
