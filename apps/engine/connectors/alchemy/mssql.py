"""SQL Server: seconds with seven digits, of which the drivers return six, and row versions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import sqlalchemy as sa

from apps.engine.columns import Column, Kind
from apps.engine.connectors.alchemy import values
from apps.engine.connectors.alchemy.dialects import (
    ROW_VERSION,
    Conversion,
    Dialect,
    declare,
    format_as_python,
    keep_named,
)
from apps.engine.connectors.alchemy.query import Query
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.tables import TableName

FINE = {"datetime2": Kind.TIMESTAMP, "datetimeoffset": Kind.TIMESTAMPTZ, "time": Kind.TIME}
TEXT = sa.String(40)
VERSIONS = Conversion(declare(Kind.BINARY, native_type=ROW_VERSION), lambda value: value)
DESCRIBE = """
    SELECT name, system_type_name, collation_name, source_database
    FROM sys.dm_exec_describe_first_result_set(:sql, NULL, :browse)
    WHERE is_hidden = 0 AND error_number IS NULL ORDER BY column_ordinal
"""
# In browse mode, the server also describes the keys of the tables behind a view.
LIST_UNDERLYING = """
    SELECT DISTINCT source_schema, source_table FROM sys.dm_exec_describe_first_result_set(:sql, NULL, 1)
    WHERE source_schema IS NOT NULL AND source_table IS NOT NULL
"""
LIST_SECURED = """
    SELECT OBJECT_SCHEMA_NAME(target_object_id), OBJECT_NAME(target_object_id)
    FROM sys.security_predicates f JOIN sys.security_policies p ON p.object_id = f.object_id
    WHERE is_enabled = 1 AND predicate_type = 0 AND OBJECT_NAME(target_object_id) IS NOT NULL
"""
# A replica cannot see the transactions that are open on its primary.
FIND_ACTIVE = """
    SELECT MIN_ACTIVE_ROWVERSION(), DB_NAME()
    WHERE DATABASEPROPERTYEX(DB_NAME(), 'Updateability') = 'READ_WRITE'
"""


def _read_as_text(kind: Kind, formatter: Callable[[Any], str | None]) -> Conversion:
    return Conversion(
        declare(kind, scale=7),
        lambda value: sa.cast(value, TEXT),
        formatter,
        lambda text: text.like("%.______[1-9]%"),
    )


def _convert(type_name: str | None) -> Conversion | None:
    family, _, digits = (type_name or "").partition("(")
    if family in FINE and digits == "7)":
        return _read_as_text(FINE[family], format_as_python)
    return VERSIONS if family == "timestamp" else None


def _render_literal(value: Any) -> str:
    match value:
        case None:
            return "NULL"
        case bool():
            return str(int(value))
        case datetime() | date():
            held = "datetimeoffset" if getattr(value, "tzinfo", None) else "datetime2(6)"
            return f"CAST('{value}' AS {held if isinstance(value, datetime) else 'date'})"
        case str() | list() | dict():
            return "N'" + str(values.format_value(value)).replace("'", "''") + "'"
    return f"({values.format_value(value)})"


class SQLServer(Dialect):
    """Casts dates, since many logins' languages read a text date as year-day-month beside a `datetime`."""

    lexer = SqlDialect(sqlglot="tsql")

    def parse_query(self, sql: str, parameters: Mapping[str, Any]) -> Query:
        dates = {name: value for name, value in parameters.items() if isinstance(value, date)}
        return super().parse_query(
            Query.parse(sql, self.lexer, dates).render_with(_render_literal), parameters
        )

    def list_filtered(self, connection: sa.Connection, sql: str) -> list[TableName]:
        secured: Sequence[Any] = []
        with suppress(sa.exc.DBAPIError):  # Servers before 2016 have no policies, nor their catalog.
            secured = connection.exec_driver_sql(LIST_SECURED).all()
        if not secured:
            return []
        found = connection.execute(sa.text(LIST_UNDERLYING), {"sql": sql})
        underlying = {TableName(schema.upper(), name.upper()) for schema, name in found}
        return keep_named(secured, self.list_named(connection, sql) | underlying)

    def render_query(self, query: Query) -> str:
        return query.render_with(_render_literal)

    def convert_declared(self, declared: Any) -> Conversion | None:
        name = type(declared).__name__.lower()
        if name in FINE:
            return _read_as_text(FINE[name], values.format_value)
        return VERSIONS if name in ("timestamp", "rowversion") else None

    def convert_query(
        self, connection: sa.Connection, query: Query, fields: Sequence[Sequence[Any]]
    ) -> list[Conversion | None]:
        try:
            described = self._describe(connection, query.render_with(_render_literal))
        except sa.exc.DBAPIError:
            return []  # not every server that speaks this dialect has the function
        return [_convert(one.system_type_name) for one in described]

    def convert_whole(self, connection: sa.Connection, query: Query, names: Sequence[str]) -> Any:
        sql, columns = query.render_with(_render_literal), []
        for one in self._describe(connection, sql):
            held = "varchar(40)" if one.name in names else one.system_type_name
            collation = f" COLLATE {one.collation_name}" if one.collation_name else ""
            columns.append(f"[{one.name.replace(']', ']]')}] {held}{collation}".replace(":", "\\:"))
        return sa.text(f"EXEC sp_executesql :sql WITH RESULT SETS (({', '.join(columns)}))").bindparams(
            sql=sql
        )

    def render_moment(self, moment: datetime) -> Any:
        return sa.literal_column(_render_literal(moment))

    def render_versions(self, value: Any, column: Column, lowest: bytes) -> Any:
        kept = value >= sa.literal_column(f"0x{lowest.hex()}")
        is_fixed = column.native_type == ROW_VERSION and len(lowest) == 8
        return kept if is_fixed else sa.or_(kept, sa.func.datalength(value) != len(lowest))

    def find_settled_version(self, connection: sa.Connection, origin: Any, name: str) -> bytes | None:
        if not (found := connection.exec_driver_sql(FIND_ACTIVE).first()):
            return None
        active, database = found
        if origin is not None:
            # Each database counts its own versions.
            is_query = isinstance(origin, Query)
            sql = origin.render_with(_render_literal) if is_query else str(origin.compile(connection))
            described = self._describe(connection, sql, browse=1)
            if (name, database) not in [(one.name, one.source_database) for one in described]:
                return None
        return (int.from_bytes(active) - 1).to_bytes(8)

    def _describe(self, connection: sa.Connection, sql: str, browse: int = 0) -> Sequence[Any]:
        return connection.execute(sa.text(DESCRIBE), {"sql": sql, "browse": browse}).all()
