"""Fakes of SQL Server and Oracle: SQLAlchemy's own dialects, on a driver that is SQLite underneath.

The driver loses what pymssql and oracledb lose: the digits beyond a microsecond, and Oracle's time zones.
"""

import re
import sqlite3
from collections import namedtuple
from datetime import UTC, date, datetime
from types import SimpleNamespace

import sqlalchemy as sa
from sqlalchemy.dialects import mssql, oracle, registry
from sqlalchemy.dialects.mssql.base import MSDialect
from sqlalchemy.dialects.oracle.base import OracleDialect

DbType = namedtuple("DbType", "name")
# By the type in SQLite: what the dialect reflects, and what a query's description calls it.
TYPES = {
    "INT": (sa.Integer(), "int"),
    "TEXT": (sa.String(), "nvarchar(50)"),
    "DATETIME2": (mssql.DATETIME2(), "datetime2(7)"),
    "DATETIMEOFFSET": (mssql.DATETIMEOFFSET(), "datetimeoffset(7)"),
    "ROWVERSION": (mssql.TIMESTAMP(), "timestamp"),
    "NANOS": (oracle.TIMESTAMP(), "DB_TYPE_TIMESTAMP"),
    "ZONED": (oracle.TIMESTAMP(timezone=True), "DB_TYPE_TIMESTAMP_TZ"),
    "LOCAL": (oracle.TIMESTAMP(local_timezone=True), "DB_TYPE_TIMESTAMP_LTZ"),
}
REWRITES = {
    r"(?s)SELECT TOP (\d+)(.*)": r"SELECT \2 LIMIT \1",
    r"FETCH FIRST (\S+) ROWS ONLY": r"LIMIT \1",
    r"\b0x(\w+)": r"x'\1'",
    r"CAST\(('[^']*') AS date(time2\(6\))?\)": r"\1",
    r"sys\.dm_exec_describe_first_result_set\(.*\)": "described",
    r"SET TRANSACTION READ ONLY": "SELECT 1",
    r"sys\.security_": "security_",
}
# In SQL Server's, a table's id is its name with its schema.
CATALOGS = """
    CREATE TABLE security_policies (object_id, is_enabled);
    CREATE TABLE security_predicates (object_id, target_object_id, predicate_type);
    CREATE TABLE all_policies (object_owner, object_name, enable, sel);
    CREATE TABLE all_dependencies (owner, name, type, referenced_owner, referenced_name);
"""


def read_moment(stored):
    return datetime.fromisoformat(stored.decode().replace(" +", "+"))


def to_utc(text):
    return text and f"{read_moment(text.encode()).astimezone(UTC):%Y-%m-%d %H:%M:%S}{text[19:29]}"


def like(pattern, text):
    return text and bool(re.fullmatch(pattern.replace(".", r"\.").replace("_", ".").replace("%", ".*"), text))


for name in ("DATETIME2", "DATETIMEOFFSET", "NANOS"):
    sqlite3.register_converter(name, read_moment)
for name in ("ZONED", "LOCAL"):
    sqlite3.register_converter(name, lambda stored: read_moment(stored).replace(tzinfo=None))


class Server:
    """What a test can see and set."""

    def __init__(self, path):
        self.path = path
        self.fetched = 0  # rows, by the last statement
        self.active_version = 2**63
        self.updateability = "READ_WRITE"


class Cursor:
    def __init__(self, connection, server):
        self.connection, self.server, self.rowcount = connection, server, -1

    def execute(self, sql, parameters=()):
        if "dm_exec_describe" in sql:
            self.connection.execute("DROP TABLE IF EXISTS described")
            self.connection.execute(
                "CREATE TEMP TABLE described (column_ordinal, name, system_type_name, collation_name, "
                "source_database DEFAULT 'shop', is_hidden DEFAULT 0, error_number, "
                "source_schema DEFAULT 'dbo', source_table DEFAULT 's')"
            )
            insert = "INSERT INTO described (column_ordinal, name, system_type_name) VALUES (?, ?, ?)"
            self.connection.executemany(insert, self.describe(parameters["sql"].replace("N'", "'")))
        elif sets := re.fullmatch(r"EXEC sp_executesql :sql WITH RESULT SETS \(\((.*)\)\)", sql):
            columns = (column.split() for column in sets[1].split(", "))
            listed = (f"CAST({n} AS TEXT) AS {n}" if held == "varchar(40)" else n for n, held in columns)
            sql = f"SELECT {', '.join(listed)} FROM ({parameters['sql']})"
        elif re.search(r"ORDER BY[^()]*\) towpath_source|\(WITH", sql) and self.server.system == "mssql":
            raise sqlite3.ProgrammingError("This is invalid in a derived table.")
        elif re.search(r"(?<!CAST\()'\d{4}-", sql) or any(
            isinstance(one, date) for one in dict(parameters).values()
        ):
            assert self.server.system != "mssql", "This login reads a date as year-day-month."
        for pattern, replacement in REWRITES.items():
            sql = re.sub(pattern, replacement, sql)
        types = [held for *_, held in self.describe(sql)] if "1 = 0" in sql else []
        self.cursor = self.connection.execute(sql, parameters)
        self.server.fetched = 0
        self.description = [
            (field[0], DbType(types[place]) if types else None, None, None, None, 9, True)
            for place, field in enumerate(self.cursor.description)
        ]
        if self.server.system == "oracle":
            self.description = [(name.upper(), *rest) for name, *rest in self.description]

    def describe(self, sql):
        self.connection.execute(f"CREATE TEMP VIEW asked AS {re.sub(r':[a-z]+', 'NULL', sql)}")
        columns = self.connection.execute("PRAGMA table_info(asked)").fetchall()
        self.connection.execute("DROP VIEW asked")
        return [(place, name, TYPES.get(held, TYPES["TEXT"])[1]) for place, name, held, *_ in columns]

    def fetchmany(self, size=1):
        rows = self.cursor.fetchmany(size)
        self.server.fetched += len(rows)
        return rows

    def fetchone(self):
        return next(iter(self.fetchmany()), None)

    def fetchall(self):
        return self.fetchmany(10**6)

    def close(self):
        if hasattr(self, "cursor"):
            self.cursor.close()


class StandIn:
    driver, default_paramstyle, supports_statement_cache = "standin", "named", False
    server = None

    @classmethod
    def import_dbapi(cls):
        return SimpleNamespace(paramstyle="named", Error=sqlite3.Error)

    def connect(self, *details, **options):
        server = self.server
        connection = sqlite3.connect(
            server.path, isolation_level=None, detect_types=sqlite3.PARSE_DECLTYPES, check_same_thread=False
        )
        for name, function in {
            "like": like,
            "sys_extract_utc": to_utc,
            "to_char": lambda text, form: text and f" {text}",
            "min_active_rowversion": lambda: server.active_version.to_bytes(8),
            "db_name": lambda: "shop",
            "object_schema_name": lambda table: table.partition(".")[0],
            "object_name": lambda table: table.partition(".")[2],
            "databasepropertyex": lambda *asked: server.updateability,
        }.items():
            connection.create_function(name, 2 if name == "like" else -1, function)
        return SimpleNamespace(
            cursor=lambda: Cursor(connection, server), rollback=connection.rollback, close=connection.close
        )

    def initialize(self, connection):
        self.server.system = self.name

    def do_rollback(self, connection):
        connection.rollback()

    def get_table_names(self, connection, schema=None, **options):
        return ["s"]

    def get_view_names(self, connection, schema=None, **options):
        return ["shown"]

    def get_materialized_view_names(self, connection, schema=None, **options):
        return []

    def get_columns(self, connection, table_name, schema=None, **options):
        found = connection.exec_driver_sql(f"PRAGMA table_info({table_name})")
        return [{"name": name, "type": TYPES[held][0]} for _, name, held, *_ in found]

    def get_pk_constraint(self, connection, table_name, schema=None, **options):
        return {"constrained_columns": ["id"]}


class SQLServer(StandIn, MSDialect):
    supports_statement_cache = False


class Oracle(StandIn, OracleDialect):
    supports_statement_cache = False


registry.register("mssql.standin", __name__, "SQLServer")
registry.register("oracle.standin", __name__, "Oracle")
