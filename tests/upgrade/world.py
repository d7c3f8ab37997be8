"""What lies around a site: its sources, which change from day to day, and its targets."""

import json
import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from decimal import Decimal

import duckdb
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import xlsxwriter
from pymysql.constants import CLIENT

DATABASE, LOGIN, PASSWORD = "upgrade", "upgrade_loader", "made-up-password"
NOON = datetime(2024, 3, 10, 12)
# When each row is stamped, in minutes after noon. Rows 1 and 2 fall below the lookback, 3 to 5 stay inside
# it, and 6 commits late.
STAMPS = {1: -20_000, 2: -600, 3: -4, 4: 0, 5: 1, 6: -2, 7: 300}
# The release loads the first two days.
ARRIVALS = {1: (1, 2, 3, 4), 2: (5,), 3: (6, 7)}

TYPED = {
    "postgresql": {
        "numeric(10,2)": "12.5",
        "numeric": "1.10",
        "real": "1234567",
        "float8": "0.1",
        "boolean": "true",
        "date": "'2024-02-29'",
        "timestamptz": "'2024-03-10 01:02:03.5+01'",
        "interval": "'1 day 02:00'",
        "money": "1234.5",
        "int[]": "'{1,NULL}'",
        "text[]": "'{\"a b\",c}'",
        "jsonb": "'{\"a\": [1.0]}'",
        "bytea": "'\\x00ff'",
        "char(4)": "'ü'",
        "text": "NULL",
    },
    "mysql": {
        "decimal(10,2)": "12.5",
        "float": "1.5",
        "double": "0.1",
        "boolean": "true",
        "bit(1)": "1",
        "time(3)": "'01:02:03.5'",
        "json": "'{\"a\": [1.0]}'",
        "varbinary(4)": "x'00ff'",
        "enum('a','b')": "'b'",
        "text": "NULL",
    },
    "sqlite": {"real": "0.1", "numeric": "12.5", "blob": "x'00ff'", "boolean": "1", "text": "NULL"},
    "duckdb": {
        "decimal(10,2)": "12.5",
        "double": "0.1",
        "int[]": "[1, NULL]",
        "varchar[]": "['a b', 'c']",
        "struct(a int)": "{'a': 1}",
        "timestamp_ns": "'2024-03-10 01:02:03'",
        "blob": "'\\x00'",
        "text": "NULL",
    },
}


def stamp(row):
    return NOON + timedelta(minutes=STAMPS[row])


@contextmanager
def open_world(folder, postgres, mysql):
    """With an empty database on each server. MySQL's ledger holds the database's name, so that is fixed."""
    with psycopg.connect(postgres.url("postgres"), autocommit=True) as server:
        server.execute(f"CREATE ROLE {LOGIN} LOGIN PASSWORD '{PASSWORD}'")
        server.execute(f"CREATE DATABASE {DATABASE} OWNER {LOGIN}")
        mysql.run(f"CREATE DATABASE {DATABASE} CHARACTER SET utf8mb4")
        mysql.run(f"GRANT ALL ON {DATABASE}.* TO {LOGIN}@'%' IDENTIFIED BY '{PASSWORD}'")
        try:
            yield World(folder, {"postgresql": postgres.port, "mysql": mysql.port})
        finally:
            server.execute(f"DROP DATABASE {DATABASE} WITH (FORCE)")
            server.execute(f"DROP ROLE {LOGIN}")
            mysql.run(f"DROP DATABASE {DATABASE}")
            mysql.run(f"DROP USER {LOGIN}@'%'")


class World:
    def __init__(self, folder, ports):
        self.folder, self.inbox, self.outbox = folder, folder / "inbox", folder / "outbox"
        self.ports = ports

    def make_url(self, server):
        return f"{server}://{LOGIN}:{PASSWORD}@127.0.0.1:{self.ports[server]}/{DATABASE}"

    def query(self, connection, sql):
        """The rows of one statement. PostgreSQL and MySQL take several."""
        with closing(self._connect(connection)) as database:
            cursor = database.cursor()
            cursor.execute(sql)
            rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else []
            while connection == "mysql" and cursor.nextset():
                pass
            return rows

    def list_ids(self, connection, table):
        return [int(one) for (one,) in self.query(connection, f"SELECT id FROM {table} ORDER BY id")]

    def create_sources(self):
        self.inbox.mkdir(parents=True)
        self.outbox.mkdir()
        order = (
            "id INTEGER PRIMARY KEY, item TEXT, note TEXT, remark TEXT, batch INTEGER, updated_at TIMESTAMP"
        )
        self.query("shop", f"CREATE TABLE orders ({order})")
        self.query("shop", "CREATE TABLE deleted_orders (id INTEGER, deleted_at TIMESTAMP)")
        self.query("shop", "CREATE TABLE batches (id INTEGER)")
        for name, columns in TYPED.items():
            rest = ", ".join(f"c{index} {kind}" for index, kind in enumerate(columns))
            moment = "datetime(6)" if name == "mysql" else "timestamp"
            engine = "ENGINE=InnoDB" if name == "mysql" else ""
            self.query(name, f"CREATE TABLE typed (id integer, updated_at {moment}, {rest}) {engine}")
            self.query(name, f"INSERT INTO typed VALUES (0, NULL, {', '.join(columns.values())})")

    def pass_day(self, day):
        """New rows arrive everywhere. From the second day on, an order is also deleted."""
        for row in ARRIVALS[day]:
            texts = "'fragile', 'ü, \"quoted\"'" if row % 2 else "NULL, NULL"
            self.query(
                "shop", f"INSERT INTO orders VALUES ({row}, 'item {row}', {texts}, {day}, '{stamp(row)}')"
            )
            for name, columns in TYPED.items():
                self.query(
                    name, f"INSERT INTO typed VALUES ({row}, '{stamp(row)}', {', '.join(columns.values())})"
                )
        self.query("shop", f"INSERT INTO batches VALUES ({day})")
        if day > 1:
            self.query("shop", f"DELETE FROM orders WHERE id = {day - 1}")
            self.query("shop", f"INSERT INTO deleted_orders VALUES ({day - 1}, '{stamp(ARRIVALS[day][-1])}')")
        # Each file repeats the id 0, so that a merge has a row to update.
        lines = [f"{row},day {day}\n" for row in (0, *ARRIVALS[day])]
        (self.inbox / f"drop-{day}.csv").write_text("".join(["id,item\n", *lines]))
        self._write_typed_files([row for past in range(1, day + 1) for row in ARRIVALS[past]])

    def _write_typed_files(self, ids):
        stamps = {0: None} | {row: stamp(row) for row in ids}
        lines = [f'{row},{at or ""},01569,12.50,"",,true\n' for row, at in stamps.items()]
        (self.inbox / "typed.csv").write_text(
            "".join(["id,updated_at,zip,price,empty,missing,paid\n", *lines])
        )

        rest = {"price": 12.5, "tags": ["a b", None], "about": {"a": 1}, "paid": True, "missing": None}
        records = [{"id": row, "updated_at": at and at.isoformat(), **rest} for row, at in stamps.items()]
        (self.inbox / "typed.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))

        rest |= {"exact": Decimal("12.50"), "day": NOON.date()}
        table = pa.Table.from_pylist([{"id": row, "updated_at": at, **rest} for row, at in stamps.items()])
        nanoseconds = pa.array([NOON] * len(table), pa.timestamp("ns"))
        pq.write_table(table.append_column("nanoseconds", nanoseconds), self.inbox / "typed.parquet")

        with xlsxwriter.Workbook(
            self.inbox / "typed.xlsx", {"default_date_format": "yyyy-mm-dd hh:mm"}
        ) as book:
            sheet = book.add_worksheet()
            sheet.write_row(0, 0, ["id", "updated_at", "price", "sum", "paid", "day", "time"])
            for line, (row, at) in enumerate(stamps.items(), 1):
                sheet.write_row(line, 0, [row, at, 12.5, 0.1 + 0.7, True])
                sheet.write(line, 5, NOON.date(), book.add_format({"num_format": "yyyy-mm-dd"}))
                sheet.write(line, 6, NOON.time(), book.add_format({"num_format": "hh:mm"}))

    def _connect(self, connection):
        if port := self.ports.get(connection):
            login = {"host": "127.0.0.1", "port": port, "user": LOGIN, "password": PASSWORD}
            if connection == "postgresql":
                return psycopg.connect(**login, dbname=DATABASE, autocommit=True)
            options = {"ssl_disabled": True, "client_flag": CLIENT.MULTI_STATEMENTS}
            return pymysql.connect(**login, **options, database=DATABASE, autocommit=True)
        if connection == "duckdb":
            return duckdb.connect(self.folder / "lake.duckdb")
        return sqlite3.connect(self.folder / f"{connection}.db", timeout=20, isolation_level=None)
