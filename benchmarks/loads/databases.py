"""Each kind of source and target: how the benchmark fills it, and reads it back without Towpath."""

import csv
import json
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import duckdb
import httpx

from apps.engine.endpoints import parse_url
from benchmarks.harness import render_psql, time_pipe
from benchmarks.loads.data import COLUMNS, IS_BAD, Rows, read_csv
from tests.support import mysql
from tests.support.clickhouse import run_clickhouse
from tests.support.web import serve_pages

CONSTRAINTS = {"keyed": ", PRIMARY KEY (id)", "checked": f", CHECK (NOT {IS_BAD})"}
PAGE_ROWS = 1000


class Database(ABC):
    types: ClassVar[dict[str, str]] = {}  # of the columns whose types differ from PostgreSQL's

    def __init__(self, folder: Path, url: str) -> None:
        self.folder, self.url = folder, url
        self.scratch = folder / "scratch.csv"

    def create(self, table: str, rows: Rows, filling: str = "") -> None:
        """Make the table afresh, with the rows of the query `filling`. Its name chooses its constraint."""
        self.drop(table)
        self.execute(self.render_table(table))
        if filling:
            self.insert(table, rows, filling)

    def render_table(self, table: str) -> str:
        columns = ", ".join(f"{name} {kind}" for name, kind in (COLUMNS | self.types).items())
        return f"CREATE TABLE {table} ({columns}{CONSTRAINTS.get(table, '')})"

    def drop(self, table: str) -> None:
        self.execute(f"DROP TABLE IF EXISTS {table}")

    @abstractmethod
    def execute(self, sql: str) -> object: ...

    @abstractmethod
    def insert(self, table: str, rows: Rows, query: str) -> None: ...

    @abstractmethod
    def dump(self, table: str) -> str:
        """Write the table to a file, and return DuckDB's SQL for that file."""


class PostgreSQL(Database):
    def execute(self, sql: str) -> None:
        time_pipe(render_psql(self.url, "SET client_min_messages = warning", sql))

    def insert(self, table: str, rows: Rows, query: str) -> None:
        self.execute(rf"\copy {table} FROM '{rows.export(self.scratch, query)}' CSV HEADER")
        self.execute(f"VACUUM ANALYZE {table}")

    def dump(self, table: str) -> str:
        self.execute(rf"\copy {table} TO '{self.scratch}' CSV HEADER")
        return read_csv(self.scratch)


class SQLite(Database):
    types: ClassVar = {"id": "INTEGER", "shop": "INTEGER", "weight": "REAL"}

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / name
        super().__init__(folder, f"sqlite:///{self.path}")

    def execute(self, sql: str) -> None:
        time_pipe(["sqlite3", str(self.path), sql, "VACUUM"])

    def insert(self, table: str, rows: Rows, query: str) -> None:
        stored = "price::double AS price, day::text AS day, seen::text AS seen"
        found = rows.duck.execute(f"SELECT * REPLACE ({stored}) FROM ({query})")
        with closing(sqlite3.connect(self.path)) as connection, connection:
            while batch := found.fetchmany(10_000):
                connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(COLUMNS))})", batch)

    def dump(self, table: str) -> str:
        time_pipe(
            [
                "sqlite3",
                "-csv",
                "-header",
                str(self.path),
                f".once '{self.scratch}'",
                f"SELECT * FROM {table}",
            ]
        )
        return read_csv(self.scratch)


class MySQL(Database):
    def execute(self, sql: str) -> list[Any]:
        with mysql.Client(parse_url("mysql", self.url)) as client:
            return client.execute(sql).fetchall()

    def insert(self, table: str, rows: Rows, query: str) -> None:
        rows.export(self.scratch, f"SELECT * REPLACE (paid::int AS paid) FROM ({query})", "NULLSTR 'NULL'")
        fields = """FIELDS TERMINATED BY ',' OPTIONALLY ENCLOSED BY '"' ESCAPED BY '' IGNORE 1 LINES"""
        self.execute(f"LOAD DATA INFILE '{self.scratch}' INTO TABLE {table} CHARACTER SET utf8mb4 {fields}")

    def dump(self, table: str) -> str:
        with self.scratch.open("w", newline="", encoding="utf-8") as file:
            found = self.execute(f"SELECT {', '.join(COLUMNS)} FROM {table}")
            csv.writer(file).writerows(
                [COLUMNS, *(["NULL" if one is None else one for one in row] for row in found)]
            )
        return read_csv(self.scratch, null="NULL")


class DuckDB(Database):
    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / name
        super().__init__(folder, f"duckdb:///{self.path}")

    def execute(self, sql: str) -> None:
        with duckdb.connect(self.path) as connection:
            connection.execute(f"SET enable_progress_bar = false; {sql}")

    def insert(self, table: str, rows: Rows, query: str) -> None:
        self.execute(f"INSERT INTO {table} FROM '{rows.export(self.folder / 'scratch.parquet', query)}'")

    def dump(self, table: str) -> str:
        self.execute(f"COPY {table} TO '{self.folder}/scratch.parquet'")
        return f"FROM '{self.folder}/scratch.parquet'"


class ClickHouse(Database):
    types: ClassVar = {
        **{name: f"Nullable({COLUMNS[name]})" for name in ("name", "tag", "price", "day")},
        "seen": "DateTime64(6, 'UTC')",
    }

    def __init__(self, folder: Path, port: int) -> None:
        self.port = port
        super().__init__(folder, f"clickhouse://default@127.0.0.1:{port}/bench")

    def execute(self, sql: str, database: str = "bench") -> bytes:
        url = f"http://127.0.0.1:{self.port}/?database={database}"
        if (response := httpx.post(url, content=sql, timeout=600, trust_env=False)).is_error:
            raise SystemExit(response.text)
        return response.content

    def render_table(self, table: str) -> str:
        return f"{super().render_table(table)} ENGINE = MergeTree ORDER BY id"

    def insert(self, table: str, rows: Rows, query: str) -> None:
        path = rows.export(self.folder / "scratch.parquet", query)
        self.execute(f"INSERT INTO {table} FROM INFILE '{path}' FORMAT Parquet")

    def dump(self, table: str) -> str:
        self.scratch.write_bytes(self.execute(f"SELECT * FROM {table}\n FORMAT CSVWithNames"))
        return read_csv(self.scratch, null=r"\N")


class Folder:
    """File targets, for which a table's name is a file's."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.url = folder, f"file://{folder}"

    def create(self, table: str, rows: Rows, filling: str = "") -> None:
        (self.folder / table).unlink(missing_ok=True)
        if filling:
            rows.export(self.folder / table, filling)

    def dump(self, table: str) -> str:
        path = self.folder / table
        if ".jsonl" in path.suffixes:
            return f"FROM read_json('{path}', columns = {dict.fromkeys(COLUMNS, 'text')})"
        return read_csv(path) if ".csv" in path.suffixes else f"FROM '{path}'"


class WebApi:
    """Pages of JSON with a cursor. They are made beforehand, so that the server costs little."""

    def __init__(self, server: Any) -> None:
        self.url = server.url
        self.pages: dict[str, list[str]] = {}
        server.answer = lambda query: self.pages[query["list"]][int(query.get("cursor", 0))]

    def create(self, table: str, rows: Rows, filling: str) -> None:
        lines = rows.export(rows.folder / "pages.jsonl", filling).read_text(encoding="utf-8").splitlines()
        pages = [",".join(lines[first : first + PAGE_ROWS]) for first in range(0, len(lines), PAGE_ROWS)]
        cursors = [*map(str, range(1, len(pages))), None]
        self.pages[table] = [
            f'{{"data": [{page}], "next": {json.dumps(cursor)}}}'
            for page, cursor in zip(pages, cursors, strict=True)
        ]


@contextmanager
def open_system(name: str, folder: Path, postgres_url: str) -> Iterator[Any]:
    """Start what a connection of this name leads to."""
    if name == "mysql":
        with mysql.MariaDB("--skip-log-bin").running() as mariadb:
            yield MySQL(folder, mariadb.create_database())
    elif name == "clickhouse":
        with run_clickhouse() as server:
            (clickhouse := ClickHouse(folder, server.port)).execute("CREATE DATABASE bench", "default")
            yield clickhouse
    elif name == "api":
        with serve_pages() as server:
            yield WebApi(server)
    elif name == "shop":
        PostgreSQL(folder, postgres_url).execute("CREATE DATABASE shop")
        yield PostgreSQL(folder, f"{postgres_url.rpartition('/')[0]}/shop")
    else:
        yield {
            "pg": PostgreSQL(folder, postgres_url),
            "lite": SQLite(folder, "lite.db"),
            "sqlite": SQLite(folder, "source.db"),
            "duckdb": DuckDB(folder, "lake.duckdb"),
            "duckdb-source": DuckDB(folder, "source.duckdb"),
            "files": Folder(folder),
        }[name]
