"""Restores a table to the rows that it had before one load, or raises."""

from collections.abc import Iterable

from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo, TableName, quote, quote_all
from apps.engine.errors import StepError
from apps.engine.load.cascades import find_cascade
from apps.engine.load.scope import match_scope
from apps.engine.monitor import Counts
from apps.engine.undo.journal import Load


def restore(database: Database, load: Load, rows: str) -> Counts:
    table = database.inspect(TableName.parse(load.table))
    if table is None:
        raise StepError("table_gone", f"{load.table} is gone, so its load cannot be undone.")
    types = {column.name: column.native_type for column in table.columns}
    if altered := [name for name, native in load.columns if types.get(name) != native]:
        raise StepError(
            "columns_changed",
            f"Since the load, {', '.join(altered)} of {table.name} has been dropped, renamed or retyped. "
            "Change it back first.",
        )
    return _Restorer(database, load, table, rows).run()


class _Restorer:
    """Reverts one load. In its statements, `t` is the table and `s` holds the recorded rows."""

    def __init__(self, database: Database, load: Load, table: TableInfo, rows: str) -> None:
        self.database, self.load, self.table, self.rows = database, load, table, rows
        self.target, self.is_sqlite = table.name.sql, database.system == "sqlite"
        self.kept = {name: f"c{index}" for index, (name, _) in enumerate(load.columns)}
        self.writable = [name for name in self.kept if name not in table.computed]
        self.key = list(table.key) if set(table.key) <= set(self.kept) else []
        self.address = list(map(quote, self.key)) or (["_rowid_"] if self.is_sqlite else ["tableoid", "ctid"])
        self.work, self.found = (f"{database.temporary_schema}.towpath_{name}" for name in ("work", "found"))

    def run(self) -> Counts:
        database, counts = self.database, Counts()
        if not self.is_sqlite:
            # Other programs may go on reading, but must not write between the check and the change.
            database.execute(f"LOCK TABLE {self.target} IN SHARE ROW EXCLUSIVE MODE")
        self._pair()
        if missing := self._find(1):
            raise self._refuse(f"{missing:,} of the rows that the run wrote to {self.table.name} changed")
        scope = match_scope(self.load.scope)
        replaced = f"{self.target} WHERE {scope.sql}"
        if self.load.replaces and self._count(replaced, **scope.values) != self._count(self.found):
            raise self._refuse(f"Rows were added to {self.table.name}")
        if self.load.key and self.table.refers_to_itself:
            # A row must be there for as long as another refers to it.
            counts.inserted, counts.updated, counts.deleted = self._insert(), self._update(), self._delete()
        else:
            counts.deleted, counts.updated, counts.inserted = self._delete(), self._update(), self._insert()
        database.execute(f"DROP TABLE {self.found}")
        if self._find(-1) or self._count(self.found) != counts.inserted + counts.updated:
            raise StepError(
                "not_exact",
                f"The rows of {self.table.name} would not return exactly as they were. "
                "If a trigger changes them, switch it off for the undo.",
            )
        for name in (self.found, self.work):
            database.execute(f"DROP TABLE {name}")
        return counts

    def _refuse(self, what: str) -> StepError:
        advice = "Take that change back in the database first, or correct the rows with another load."
        return StepError("rows_changed", f"{what} after the load, and undoing it would lose that. {advice}")

    def _count(self, rows: str, **parameters: str) -> int:
        return int(self.database.query(f"SELECT count(*) FROM {rows}", **parameters)[0][0])

    def _render_image(self, values: Iterable[str]) -> str:
        """Return SQL for text that is equal only for identical rows, whatever their types and collations."""
        if not self.is_sqlite:
            return f'ROW({", ".join(values)})::text COLLATE "C"'
        return " || ".join(f"iif(typeof({v}) = 'text', 't' || hex({v}), ',' || quote({v}))" for v in values)

    def _render_same(self, names: Iterable[str]) -> str:
        return " AND ".join(f"t.{quote(name)} = s.{self.kept[name]}" for name in names)

    def _pair(self) -> None:
        """Pair each key's old and new row, to update it in place, since other rows may refer to it."""
        paired = "0"
        if self.load.key:
            fixed = [name for name in self.kept if name in {*self.load.key, *self.table.insert_only}]
            same = f"OVER (PARTITION BY {', '.join(self.kept[name] for name in fixed)})"
            paired = f"CASE WHEN count(*) {same} = 2 AND sum(sign) {same} = 0 THEN 1 ELSE 0 END"
        image = self._render_image(self.kept.values())
        self.database.execute(
            f"CREATE TABLE {self.work} AS SELECT *, {paired} AS paired, {image} AS image FROM {self.rows}"
        )
        if not self.is_sqlite:
            self.database.execute(f"ANALYZE {self.work}")

    def _find(self, sign: int) -> int:
        """Find a table row for each recorded row of that sign, and return how many have none."""
        wanted = f"{self.work} WHERE sign = {sign}"
        image = self._render_image(f"t.{quote(name)}" for name in self.kept)
        address = ", ".join(f"t.{part} AS a{index}" for index, part in enumerate(self.address))
        near = ""
        if key := self.key or self.load.key:
            near = (
                f"WHERE ({quote_all(key)}) IN (SELECT {', '.join(self.kept[n] for n in key)} FROM {wanted})"
            )
        # Of identical rows, only as many are taken as the load wrote.
        self.database.execute(
            f"CREATE TABLE {self.found} AS SELECT * FROM ("
            "SELECT p.*, w.paired, w.copies, row_number() OVER (PARTITION BY p.image ORDER BY a0 DESC) AS n "
            f"FROM (SELECT {address}, {image} AS image FROM {self.target} t {near}) p "
            f"JOIN (SELECT image, max(paired) AS paired, count(*) AS copies FROM {wanted} GROUP BY image) w "
            "ON w.image = p.image) ranked WHERE n <= copies"
        )
        return self._count(wanted) - self._count(self.found)

    def _delete(self) -> int:
        table = self.table
        listed = ", ".join(f"a{index}" for index in range(len(self.address)))
        to_delete = f"({', '.join(self.address)}) IN (SELECT {listed} FROM {self.found} WHERE paired = 0)"
        provided = {*self.kept, *table.defaulted, *table.computed}
        for name in (column.name for column in table.columns if column.name not in provided):
            if self._count(f"{self.target} WHERE {quote(name)} IS NOT NULL AND {to_delete}"):
                raise self._refuse(f"The new column {name} of {table.name} was filled")
        if child := find_cascade(self.database, table, to_delete):
            raise self._refuse(f"Rows of {child} came to refer to the run's rows in {table.name}")
        self.database.execute(f"DELETE FROM {self.target} WHERE {to_delete}")
        if self._count(f"{self.target} WHERE {to_delete}"):
            message = f"A trigger or a policy keeps rows of {table.name} from being deleted. Switch it off."
            raise StepError("not_exact", message)
        return self._count(f"{self.found} WHERE paired = 0")

    def _update(self) -> int:
        names = [name for name in self.writable if name not in self.table.insert_only]
        if not self.load.key:
            return 0
        if not names:
            return self._count(f"{self.work} WHERE sign = -1 AND paired = 1")
        values = ", ".join(f"{quote(name)} = s.{self.kept[name]}" for name in names)
        return self.database.execute(
            f"UPDATE {self.database.on_conflict} {self.target} AS t SET {values} FROM {self.work} AS s "
            f"WHERE s.sign = -1 AND s.paired = 1 AND {self._render_same(self.load.key)}"
        )

    def _insert(self) -> int:
        lost = "s.sign = -1 AND s.paired = 0"
        if (key := self.load.key) and self._count(
            f"{self.work} s JOIN {self.target} t ON {self._render_same(key)} WHERE {lost}"
        ):
            raise self._refuse(f"Keys that the run deleted from {self.table.name} were used again")
        return self.database.execute(
            f"INSERT {self.database.on_conflict} INTO {self.target} ({quote_all(self.writable)}) "
            f"{self.database.insert_override} "
            f"SELECT {', '.join(self.kept[name] for name in self.writable)} FROM {self.work} s WHERE {lost}"
        )
