"""What each system needs, beyond SQLAlchemy's dialect, for a complete and exact read."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.alchemy import values
from apps.engine.connectors.alchemy.policies import PolicyCheck, PostgreSQLPolicyCheck
from apps.engine.connectors.alchemy.query import Query
from apps.engine.connectors.mysql import timeouts
from apps.engine.connectors.mysql.dialect import MYSQL, NO_LIMIT, keep_order
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.postgresql.session import SETTINGS
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.pushdown import Bound
from apps.engine.connectors.sql.sql_lineage import list_possible_tables
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

ROW_VERSION = "rowversion"
READ_ONLY = "SET TRANSACTION READ ONLY"


@dataclass(frozen=True)
class Conversion:
    """How a column is read whose values the driver would change."""

    column: Column | None  # None where only the values can tell
    select: Callable[[Any], Any]
    formatter: Callable[[Any], str | None] = values.format_value
    # Of what `select` returns, a condition for the values that have more than microseconds.
    is_fine: Callable[[Any], Any] | None = None


def declare(kind: Kind, **details: Any) -> Column:
    return Column("", kind, system=values.SYSTEM, **details)


def format_as_python(text: str | None) -> str | None:
    """Format a time as `str` would, keeping any digits beyond the sixth. Row hashes depend on this."""
    if text is None:
        return None
    text = re.sub(r"(\.\d{6}\d*?)0*(?!\d)", r"\1", text.strip())
    return re.sub(r"\.0{6}(?!\d)| (?=[+-])", "", text)


def refuse_inexact(names: Sequence[str], cause: str) -> StepError:
    message = f"The driver may change the values of {', '.join(names)}, and {cause}."
    return StepError("inexact_column", f"{message} Convert them to text in the query, or read a view.")


def keep_named(tables: Iterable[Sequence[str]], names: set[TableName]) -> list[TableName]:
    """Return the (schema, table) pairs that are among the names. A name with no schema matches any."""
    return [
        TableName(schema, name)
        for schema, name in sorted(set(map(tuple, tables)))
        if names & {TableName(schema.upper(), name.upper()), TableName("", name.upper())}
    ]


class Dialect:
    lexer = SqlDialect()
    has_regexp = False
    policy_check = PolicyCheck

    def begin(self, connection: sa.Connection) -> None:
        """Set up a transaction that has just begun."""

    def parse_query(self, sql: str, parameters: Mapping[str, Any]) -> Query:
        return Query.parse(sql, self.lexer, parameters)

    def render_query(self, query: Query) -> str:
        """Return the query's text, as `list_filtered` needs it."""
        return query.text

    def list_named(self, connection: sa.Connection, sql: str) -> set[TableName]:
        """Return the tables of this database that the SQL may read, in upper case."""
        names = list_possible_tables(sql, self.lexer, connection.engine.url.database or "")
        return {TableName(one.schema.upper(), one.name.upper()) for one in names}

    def list_filtered(self, connection: sa.Connection, sql: str) -> list[TableName]:
        """Return the tables that the SQL reads and that have a policy in the catalog."""
        return []

    def convert_declared(self, declared: Any) -> Conversion | None:
        """Return the conversion for a table's column, given its SQLAlchemy type."""
        return None

    def convert_described(self, field: Sequence[Any]) -> Conversion | None:
        """Return the conversion for a query's column, given the driver's description."""
        return None

    def convert_query(
        self, connection: sa.Connection, query: Query, fields: Sequence[Sequence[Any]]
    ) -> list[Conversion | None]:
        """Return a conversion for each field, or an empty list where the types are unknown."""
        return [*map(self.convert_described, fields)]

    def keep_order(self, query: Query) -> str | None:
        """Return what to append to keep a query's order as a subquery, or None if nothing can."""
        return None

    def convert_whole(self, connection: sa.Connection, query: Query, names: Sequence[str]) -> Any:
        """Return a statement that converts these columns of a query which cannot be a subquery."""
        raise refuse_inexact(names, "the query cannot stand inside another that converts them")

    def render_condition(self, value: Any, column: Column, bound: Bound | None) -> Any:
        """Return the condition for the rows to read, or None for all."""
        match bound:
            case datetime() if bound.year > 1900:
                # The margin covers the session's time zone, whatever it is.
                kept = value >= self.render_moment(bound.replace(microsecond=0) - timedelta(days=1))
            case int():
                kept = value >= sa.literal_column(str(bound))
            case bytes():
                kept = self.render_versions(value, column, bound)
            case list() if self.has_regexp:
                text = sa.cast(value, sa.String(40))
                below = (
                    sa.and_(text.regexp_match(one.pattern), text < one.before if one.before else sa.true())
                    for one in bound
                )
                kept = sa.not_(sa.or_(*below))
            case _:
                kept = None
        return None if kept is None else sa.or_(kept, value.is_(None))

    def render_moment(self, moment: datetime) -> Any:
        return sa.literal(moment)

    def render_versions(self, value: Any, column: Column, lowest: bytes) -> Any:
        return None

    def find_settled_version(self, connection: sa.Connection, origin: Any, name: str) -> bytes | None:
        """Return the highest row version at or below which no transaction can still commit a row.

        `origin` is the Query or the SELECT of a view that has the column, or None for a table.
        """
        return None


class Standard(Dialect):
    """The systems that have read-only transactions and regular expressions."""

    has_regexp = True

    def begin(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(READ_ONLY)

    def keep_order(self, query: Query) -> str:
        return ""

    def render_versions(self, value: Any, column: Column, lowest: bytes) -> Any:
        return sa.or_(value >= sa.literal(lowest, sa.types.NullType()), sa.func.length(value) != len(lowest))


class PostgreSQL(Standard):
    lexer = POSTGRESQL
    policy_check = PostgreSQLPolicyCheck
    INTERVAL = 1186
    WANTED = ", ".join(map(str, {**SETTINGS, "transaction_timeout": "0"}.items()))
    # Each server has only some of them.
    SET_LOCAL = f"""
        SELECT set_config(name, value, true)
        FROM pg_settings JOIN (VALUES {WANTED}) wanted (name, value) USING (name)
    """

    def begin(self, connection: sa.Connection) -> None:
        super().begin(connection)
        connection.exec_driver_sql(self.SET_LOCAL).close()

    def convert_declared(self, declared: Any) -> Conversion | None:
        if isinstance(declared, sa.LargeBinary):
            return None
        # The server's own text holds intervals, arrays and far dates, as Python's types do not.
        return Conversion(values.read_declared(declared), lambda value: sa.cast(value, sa.Text))

    def convert_described(self, field: Sequence[Any]) -> Conversion | None:
        return self.convert_declared(sa.Text()) if field[1] == self.INTERVAL else None


def _format_single(value: float | None) -> str | None:
    return None if value is None else str(float(pa.scalar(value, pa.float32()).cast(pa.string()).as_py()))


class MySQL(Standard):
    lexer = MYSQL
    FLOAT = 4
    # The server prints only six digits of a FLOAT.
    SINGLE = Conversion(declare(Kind.FLOAT), lambda value: value + sa.literal_column("0e0"), _format_single)

    def begin(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql(f"SET SESSION sql_select_limit = {NO_LIMIT}")
        found = connection.exec_driver_sql(timeouts.render_show()).scalars().all()
        connection.exec_driver_sql(timeouts.render_lift(found))
        super().begin(connection)

    def convert_declared(self, declared: Any) -> Conversion | None:
        return self.SINGLE if isinstance(declared, sa.FLOAT) else None

    def convert_described(self, field: Sequence[Any]) -> Conversion | None:
        return self.SINGLE if field[1] == self.FLOAT else None

    def keep_order(self, query: Query) -> str:
        return keep_order(query.words)


class Oracle(Standard):
    """Oracle, whose driver cuts times to microseconds, and returns a zoned time as local with no zone."""

    lexer = SqlDialect(sqlglot="oracle")
    # The sign makes a year before 1 a rejected row.
    FORMAT = sa.literal_column("'SYYYY-MM-DD HH24:MI:SS.FF9'", sa.String)
    LIST_SECURED = "SELECT object_owner, object_name FROM all_policies WHERE enable = 'YES' AND sel = 'YES'"
    LIST_UNDERLYING = """
        SELECT referenced_owner, referenced_name FROM all_dependencies
        WHERE name = :name AND owner = coalesce(:holder, owner) AND type IN ('VIEW', 'SYNONYM')
    """

    def list_filtered(self, connection: sa.Connection, sql: str) -> list[TableName]:
        if not (secured := connection.exec_driver_sql(self.LIST_SECURED).all()):
            return []
        names, waiting = set[TableName](), self.list_named(connection, sql)
        while waiting:
            names.add(one := waiting.pop())
            asked = {"name": one.name, "holder": one.schema or None}
            found = connection.execute(sa.text(self.LIST_UNDERLYING), asked)
            waiting |= {TableName((owner or "").upper(), name.upper()) for owner, name in found} - names
        return keep_named(secured, names)

    def convert_declared(self, declared: Any) -> Conversion | None:
        if not isinstance(declared, sa.TIMESTAMP):
            column = values.read_declared(declared)
            if column and column.kind is Kind.INTEGER:
                return Conversion(declare(Kind.DECIMAL, precision=38, scale=0), lambda value: value)
            return None
        return self._convert(is_zoned=declared.timezone or getattr(declared, "local_timezone", False))

    def convert_described(self, field: Sequence[Any]) -> Conversion | None:
        name, scale = getattr(field[1], "name", ""), field[5]
        if name in ("DB_TYPE_TIMESTAMP_TZ", "DB_TYPE_TIMESTAMP_LTZ"):
            return self._convert(is_zoned=True)
        return self._convert(is_zoned=False) if name == "DB_TYPE_TIMESTAMP" and (scale or 0) > 6 else None

    def _convert(self, *, is_zoned: bool) -> Conversion:
        return Conversion(
            declare(Kind.TIMESTAMPTZ if is_zoned else Kind.TIMESTAMP, scale=9),
            lambda value: sa.func.to_char(sa.func.sys_extract_utc(value) if is_zoned else value, self.FORMAT),
            lambda text: text and f"{format_as_python(text)}{'+00:00' * is_zoned}",
            lambda text: text.not_like("%000"),
        )
