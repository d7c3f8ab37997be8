"""Every load, and what each is compared with. To measure another, add a line."""

from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.loads.data import IS_BAD

SMALL_ROWS = 100
MAX_MB, MAX_GROWTH = 300, 1.1
NEW_TABLE = "fresh"  # The loader has to create a table of this name.
# What a target holds beforehand. A merge changes each of these rows, and a replace removes them.
HALF = "SELECT * REPLACE (shop + 1 AS shop) FROM source WHERE id % 2 = 0"
GOOD = f"FROM source WHERE NOT {IS_BAD}"
EXPRESSIONS = {"price": "round(price * 1.2, 2)", "tag": "upper(tag)", "shop": "shop + 1"}
REPLACEMENTS = ", ".join(f"{sql} AS {name}" for name, sql in EXPRESSIONS.items())


@dataclass(frozen=True)
class Load:
    title: str = field(compare=False)  # Loads that differ only in title are measured once.
    source: str = "source.csv"  # a file's name, or a connection's
    table: str = "plain"  # or the name of the file to write
    system: str = "pg"  # the target's connection
    mode: str = "append"
    filling: str = ""  # a query for what the target holds beforehand
    expected: str = "FROM source"  # and for what it must hold afterwards
    share: float = 1  # of `--rows`; 0 stands for SMALL_ROWS
    has_bad_rows: bool = False
    computes: bool = False
    new_percent: int = 0  # An incremental load has this many in 100 rows left to load.
    undo: int = 0

    @property
    def is_file(self) -> bool:
        return "." in self.source

    def count_rows(self, rows: int) -> int:
        return max(round(rows * self.share), SMALL_ROWS)

    def name_source(self, count: int) -> str:
        """The path or table that is read. Each size has its own."""
        if self.is_file:
            return f"rows_{count}/{self.source}"
        return "growing" if self.new_percent else f"source_{count}"

    def define(self, count: int) -> list[dict[str, Any]]:
        """The steps of its workflow."""
        name = self.name_source(count)
        source: dict[str, Any] = {"connection": self.source, "table": name}
        if self.is_file:
            source = {"connection": "files", "path": name}
        elif self.source == "api":
            http = {"query": {"list": name}, "cursor": "next"}
            source = {"connection": "api", "path": "orders", "records": "data", "http": http}
        target = {"connection": self.system, "path" if self.system == "files" else "table": self.table}
        copy: dict[str, Any] = {"from": source, "to": {**target, "mode": self.mode}}
        copy["max_error_percent"] = int(self.has_bad_rows) * 2
        if self.computes:
            copy |= {"compute": EXPRESSIONS, "where": "weight > 0"}
        if self.new_percent:
            copy["incremental"] = {"column": "seen"}
        return [{"id": "load", "copy": copy}]


def make_merge(title: str, system: str) -> Load:
    return Load(title, table="keyed", system=system, mode="merge", filling=HALF)


def make_replace(title: str, system: str, table: str = "plain") -> Load:
    return Load(title, table=table, system=system, mode="replace", filling=HALF)


CSV = Load("CSV to PostgreSQL")
TABLE = Load("PostgreSQL to PostgreSQL", "shop")
MERGE = make_merge("merge into PostgreSQL", "pg")
SQLITE = Load("CSV to SQLite", system="lite")
DUCKDB = Load("CSV to DuckDB", system="duckdb")
KEYED = Load("CSV to a table with a key", table="keyed")
JSONL = Load("JSON Lines to PostgreSQL", "source.jsonl")
JSON = Load("JSON to PostgreSQL", "source.json")
XLSX = Load("Excel to PostgreSQL", "source.xlsx", share=0.1)
FROM_SQLITE = Load("SQLite to PostgreSQL", "sqlite")
FROM_MYSQL = Load("MySQL to PostgreSQL", "mysql")
SEMICOLONS = Load("CSV with semicolons and decimal commas", "semicolons.csv")
COMPUTED = Load(
    "CSV with three expressions and a filter",
    computes=True,
    expected=f"SELECT * REPLACE ({REPLACEMENTS}) FROM source",
)
NEW = Load("CSV to a new table", table=NEW_TABLE)
NEW_FROM_TABLE = Load("PostgreSQL to a new table", "shop", NEW_TABLE)
SMALL_FILES = Load("CSV files of 20 rows", "small-*.csv", share=0.02)
SPARSE = Load("JSON records with 2 of 1,500 keys", "sparse.json", NEW_TABLE, share=0.02)
SPOILED = Load("0.1% of rows with a bad value", "spoiled.csv", expected=GOOD, has_bad_rows=True)
REFUSED = Load("0.1% of rows that a CHECK refuses", table="checked", expected=GOOD, has_bad_rows=True)
TAKEN = Load(
    "0.1% of rows with a taken key", table="keyed", filling=f"FROM source WHERE {IS_BAD}", has_bad_rows=True
)
TUNED = (CSV, TABLE, MERGE, SQLITE)


def _shrink(*loads: Load) -> tuple[Load, ...]:
    return tuple(replace(load, share=0.2) for load in loads)


# Each of these is measured small and large.
SURVEY = {
    "sources": (
        *(CSV, SEMICOLONS, JSONL, JSON, XLSX, TABLE, FROM_SQLITE, FROM_MYSQL),
        *_shrink(
            Load("TSV to PostgreSQL", "source.tsv"),
            Load("gzipped CSV to PostgreSQL", "source.csv.gz"),
            Load("gzipped JSON Lines to PostgreSQL", "source.jsonl.gz"),
            Load("Parquet to PostgreSQL", "source.parquet"),
            Load("DuckDB to PostgreSQL", "duckdb-source"),
            Load("ClickHouse to PostgreSQL", "clickhouse"),
            Load("a web API to PostgreSQL", "api"),
        ),
    ),
    "destinations": (
        *(NEW, SQLITE, DUCKDB),
        *_shrink(
            Load("CSV to MySQL", system="mysql"),
            Load("CSV to ClickHouse", system="clickhouse"),
            Load("PostgreSQL to a CSV file", "shop", "out.csv", "files"),
            Load("PostgreSQL to a gzipped CSV file", "shop", "out.csv.gz", "files"),
            Load("PostgreSQL to a JSON Lines file", "shop", "out.jsonl", "files"),
            Load("PostgreSQL to a Parquet file", "shop", "out.parquet", "files"),
        ),
    ),
    "modes": (
        MERGE,
        Load("incremental append, 1% new rows", "shop", new_percent=1),
        *_shrink(
            Load("incremental append, first run", "shop", new_percent=100),
            Load("incremental merge, 1% new rows", "shop", "keyed", mode="merge", new_percent=1),
            make_merge("merge into SQLite", "lite"),
            make_merge("merge into MySQL", "mysql"),
            make_merge("merge into DuckDB", "duckdb"),
            make_replace("replace in PostgreSQL", "pg"),
            make_replace("replace in SQLite", "lite"),
            make_replace("replace in MySQL", "mysql"),
            make_replace("replace in DuckDB", "duckdb"),
            make_replace("replace in ClickHouse", "clickhouse"),
            make_replace("replace a Parquet file", "files", "out.parquet"),
        ),
    ),
}


@dataclass(frozen=True)
class Comparison:
    load: Load
    beside: Load | str  # another load of Towpath's, or one of loaders.LOADERS doing the same load
    max_ratio: float | None = None
    measure: str = "seconds"  # one of parts.MEASURES
    max_figure: float | None = None

    @property
    def title(self) -> str:
        return f"{self.load.title}, beside {self.yardstick}"

    @property
    def yardstick(self) -> str:
        return self.beside if isinstance(self.beside, str) else self.beside.title


def _compare_memory(load: Load) -> Comparison:
    large = replace(load, title=f"{load.title}, ten times the rows", share=10)
    return Comparison(large, replace(load, title="the usual rows"), MAX_GROWTH, "memory")


COMPARISONS = {
    "tuned": (
        Comparison(CSV, r"psql's \copy", 1.5),
        Comparison(TABLE, "a binary COPY pipe", 2),
        Comparison(MERGE, "plain SQL", 1.4),
        Comparison(SQLITE, "the sqlite3 shell", 1.5),
    ),
    "formats": (
        Comparison(JSONL, CSV, 2, "CPU"),
        Comparison(JSON, CSV, 3, "CPU"),
        Comparison(XLSX, "python-calamine's bare read", 1.5, "CPU"),
        Comparison(FROM_SQLITE, CSV, 2.5, "CPU"),
        Comparison(FROM_SQLITE, "the sqlite3 module's bare fetch", 1.2, "CPU"),
        Comparison(FROM_MYSQL, CSV, 2.5, "CPU"),
        Comparison(FROM_MYSQL, "connectorx's bare fetch", 1.2, "CPU"),
        *(Comparison(load, CSV, 1.5, "CPU") for load in (SEMICOLONS, COMPUTED, NEW)),
        Comparison(
            SMALL_FILES, Load("the same rows in one file", share=0.02), None, "CPU per file", max_figure=1
        ),
        Comparison(SPARSE, Load("as many rows of CSV", share=0.02), max_figure=5),
    ),
    "bad rows": (Comparison(SPOILED, CSV, 1.5), Comparison(REFUSED, CSV, 1.5), Comparison(TAKEN, KEYED, 1.5)),
    "peers": (
        *(Comparison(load, "dlt", 1 / 1.5 if load is MERGE else 1) for load in TUNED),
        Comparison(JSONL, "Sling", 1 / 4),
        *(Comparison(load, "Sling") for load in (CSV, TABLE, FROM_SQLITE, FROM_MYSQL, MERGE)),
        Comparison(NEW_FROM_TABLE, "pg_dump | psql"),
    ),
    "memory": (
        Comparison(CSV, "dlt", None, "memory", max_figure=MAX_MB),
        *map(_compare_memory, (CSV, DUCKDB)),
    ),
}
# These take long, so only `--all` measures them.
EXTRAS = {
    "more memory": tuple(map(_compare_memory, (TABLE, MERGE, SQLITE, JSONL))),
    "undo": tuple(
        Comparison(replace(load, undo=3), replace(load, title="the same without undo")) for load in TUNED
    ),
}
