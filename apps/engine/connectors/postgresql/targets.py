"""Writes to a view, or to a table with row-level security or a trigger that routes rows to its children."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.postgresql import writer
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.connectors.sql.statements import scan
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import Condition, TableName, quote, quote_all
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

# In tgtype, 7 is BEFORE INSERT FOR EACH ROW and 69 is INSTEAD OF INSERT.
DESCRIBE = Prepared("""
    SELECT row_security_active(oid),
        relkind = 'v' AND NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgtype & 69 = 69),
        relkind <> 'v' AND relhasrules
            OR EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgtype & 7 = 7)
    FROM pg_class c WHERE oid = to_regclass(:name)
""")
COUNT_INSERTED = """
    WITH RECURSIVE family(member) AS (
        SELECT to_regclass(:name)::oid
        UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member
    )
    SELECT sum(pg_stat_get_xact_tuples_inserted(member))::bigint FROM family
"""
# Without a size, so that a value which is too long is refused where a cast would cut it.
LIST_TYPES = """
    SELECT attname, format_type(atttypid, -1) FROM pg_attribute WHERE attrelid = to_regclass(:name)
"""


class Target:
    def __init__(self, database: "PostgreSQL", name: TableName) -> None:
        self.database, self.name = database, name
        is_temporary = name.schema == database.temporary_schema
        found = [] if is_temporary else database.query(DESCRIBE, name=name.sql)
        self.is_secured, self.is_view, self.may_route = map(bool, found[0] if found else (False,) * 3)
        # A view may hide rows by its own condition, or by the policies of its table.
        self.may_hide = self.is_secured or self.is_view
        self._emptied: Condition | None = None

    def insert(self, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        offered = 0

        def offer() -> Iterator[pa.RecordBatch]:
            nonlocal offered
            for batch in batches:
                offered += len(batch)
                yield batch

        def add() -> int:
            if self.may_hide:  # COPY takes neither
                return self._insert_arrays(columns, offer())
            return writer.copy_in(self.database, self.name, columns, offer())

        return self.count_added(add, lambda: offered)

    def _insert_arrays(self, columns: Sequence[Column], batches: Iterable[pa.RecordBatch]) -> int:
        database, names = self.database, [column.name for column in columns]
        types = dict(database.query(LIST_TYPES, name=self.name.sql))
        aliases = [f"c{place}" for place in range(len(names))]
        values = ", ".join(f"{alias}::{types[name]}" for alias, name in zip(aliases, names, strict=True))
        arrays = ", ".join(f":{alias}::text[]" for alias in aliases)
        sql = (
            f"INSERT INTO {self.name.sql} ({quote_all(names)}) {database.insert_override} "
            f"SELECT {values} FROM unnest({arrays}) given({', '.join(aliases)})"
        )
        try:
            return sum(
                database.execute(sql, **batch.rename_columns(aliases).to_pydict()) for batch in batches
            )
        except StepError as error:
            # Types such as tsvector and hstore raise these for a value that they cannot read, and quote it.
            is_unreadable = error.code in ("syntax_error", "internal_error_")
            if not is_unreadable or all(column.kind is not Kind.OTHER for column in columns):
                raise
            reason = "A value is not written as its column's type needs."
            raise RowRefused(error.code, reason, reason=reason) from None

    def count_added(self, add: Callable[[], int], count_offered: Callable[[], int]) -> int:
        """Count the rows added. The server's count omits those that a trigger or a rule put in a child."""
        if not self.may_route:
            return add()
        before, added = self._count_inserted(), add()
        arrived = min(self._count_inserted() - before, count_offered())
        if arrived > added and (recorder := self.database.recorder):
            recorder.load.obstacle = f"A trigger put its rows in the child tables of {self.name}."
        return max(added, arrived)

    def _count_inserted(self) -> int:
        count: int = self.database.query(COUNT_INSERTED, name=self.name.sql)[0][0]
        return count

    def check_emptied(self, scope: Condition) -> None:
        """Raise if rows are left, since a policy that forbids deleting a row raises no error."""
        if not self.may_hide:
            return
        if self._count_visible(scope):
            raise self.refuse("lets it see rows that it may not delete", "DELETE")
        self._emptied = scope
        if self.is_secured:
            self.database.monitor.log(
                f"Row-level security is on for {self.name}, so rows that the connection cannot see stay."
            )

    def check_replaced(self) -> None:
        if self._emptied and self._count_visible(self._emptied) < self.database.monitor.counts.inserted:
            raise self.refuse("hides rows that it adds, so the next replace would double them", "SELECT")

    def _count_visible(self, scope: Condition) -> int:
        sql = f"SELECT count(*) FROM {self.name.sql} WHERE {scope.sql}"
        count: int = self.database.query(sql, **scope.values)[0][0]
        return count

    def refuse(self, cause: str, command: str) -> StepError:
        culprit, advice = (
            "row-level security on",
            f"Give its user a policy for {command} that covers those rows.",
        )
        if self.is_view:
            culprit, advice = "the view", "Load the view's table instead."
        message = (
            f"Connection {self.database.endpoint.name} changed nothing, since {culprit} {self.name} {cause}."
        )
        return StepError("row_security", f"{message} {advice}")


class TargetTempTable(TempTable):
    def __init__(self, target: Target, name: TableName, key: Sequence[Column]) -> None:
        super().__init__(target.database, name, target.name, key)
        self.table = target
        self.matched = f"FROM {self.target.sql} AS t JOIN {name.sql} AS s ON {self.same_key}"

    def clear(self, columns: Sequence[Column], extras: Sequence[Column] = ()) -> None:
        # Each table that is created would hold its locks until the transaction ends.
        self.database.execute(f"TRUNCATE {self.name.sql}")

    def insert_into_target(self, sql: str) -> int:
        database, table = self.database, self.table
        rows = sql[next(token.start() for token in scan(sql, database.dialect) if token[0] == "SELECT") :]
        offered = database.query(f"SELECT count(*) FROM ({rows}) offered")[0][0] if table.may_route else 0
        added = table.count_added(lambda: self._insert(sql), lambda: offered)
        if table.is_view and self.key and database.query(f"{rows} LIMIT 1"):
            reason = f"The view {table.name} does not show the row, so the next merge would add it again."
            raise RowRefused("hidden_row", reason, reason=reason)
        return added

    def _insert(self, sql: str) -> int:
        """Insert under row-level security, where the server refuses to return a row that is hidden."""
        database, recorder = self.database, self.database.recorder
        if self.table.is_secured and self.key and not recorder:
            # The next merge would double such a row.
            sql += f" RETURNING {quote(self.key[0].name)} IS NULL"
        if not self.table.is_secured or self.key or not recorder:
            return super().insert_into_target(sql)
        try:
            with database.savepoint():
                return super().insert_into_target(sql)
        except RowRefused as refusal:
            if refusal.code != "row_security":
                raise
        added = database.execute(sql)
        recorder.load.obstacle = f"Row-level security on {self.table.name} hides some of its rows."
        return added

    def update_target(self, names: Sequence[str], condition: str) -> int:
        if self.table.may_hide and self._is_update_forbidden(condition):
            reason = "A row-level security policy does not let the connection's user update the row."
            raise RowRefused("row_security", reason, reason=reason)
        return super().update_target(names, condition)

    def _is_update_forbidden(self, condition: str) -> bool:
        """Test the UPDATE policy by locking the rows, since the UPDATE itself would skip them silently."""
        rows = f"SELECT {self.matched} WHERE {condition}"
        try:
            with self.database.savepoint():
                [(is_forbidden,)] = self.database.query(
                    f"SELECT (SELECT count(*) FROM ({rows}) seen) > "
                    f"(SELECT count(*) FROM ({rows} FOR NO KEY UPDATE OF t) locked)"
                )
        except StepError as error:
            # A view with an outer join or a GROUP BY cannot lock its rows, yet a rule may update them.
            if error.code != "feature_not_supported":
                raise
            self.database.roll_back_savepoint()
            return False
        return bool(is_forbidden)

    def delete_from_target(self) -> int:
        deleted = super().delete_from_target()
        if self.table.may_hide and self.database.query(f"SELECT {self.matched} LIMIT 1"):
            raise self.table.refuse("lets it see rows that it may not delete", "DELETE")
        return deleted
