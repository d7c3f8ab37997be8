"""Changes columns and keys. SQLite has no statement for that, so the table is made anew from its own SQL."""

from dataclasses import replace
from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.sql.alter_column import convert_column
from apps.engine.connectors.sql.table_definition import redefine_table
from apps.engine.connectors.sqlite.reader import RowReader
from apps.engine.connectors.tables import Alteration, TableInfo, TableName, quote, quote_all
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.sqlite.database import SQLite

LIST_PARTS = """
    SELECT sql FROM sqlite_master WHERE tbl_name = :name COLLATE NOCASE AND sql IS NOT NULL
    ORDER BY type <> 'table', rowid
"""


def retype(database: "SQLite", table: TableInfo, old: Column, new: Column) -> None:
    if old.name in table.key and database.query(
        f"SELECT 1 FROM {table.name.sql} WHERE {quote(old.name)} IS NULL"
    ):
        raise StepError("would_lose_values", f"The key {old.name} has NULLs. Give those rows a key first.")
    _remake(database, table, Alteration(retyped=[new]))


def drop_not_null(database: "SQLite", table: TableInfo, column: Column) -> None:
    _remake(database, table, Alteration(nullable=[column.name]))


def alter_table(database: "SQLite", table: TableInfo, alteration: Alteration) -> None:
    if alteration.retyped or alteration.nullable or alteration.key is not None:
        # Foreign keys cannot be switched off inside a transaction, and dropping a table deletes its rows.
        if table.cascades_to:
            raise StepError(
                "alter_would_cascade",
                f"SQLite must make {table.name} anew for that, which would delete or change rows of "
                f"{', '.join(table.cascades_to)} through a foreign key.",
            )
        database.execute("PRAGMA defer_foreign_keys = ON")
        _remake(database, table, alteration)
        database.execute("PRAGMA defer_foreign_keys = OFF")
    for column in alteration.added:
        database.add_column(table.name, column)


def _remake(database: "SQLite", table: TableInfo, alteration: Alteration) -> None:
    name, held = table.name.name, f"main.{table.name.sql}"
    [(kind, without_rowid)] = database.query(
        "SELECT type, wr FROM pragma_table_list(:name) WHERE schema = 'main'", name=name
    )
    if kind != "table":
        raise StepError("not_a_table", f"{name} is not an ordinary table, so its columns cannot be changed.")
    creation, *dependants = (sql for (sql,) in database.query(LIST_PARTS, name=name))
    broken = database.count_broken_references()
    counted = database.query("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'")
    counter = counted and database.query("SELECT seq FROM sqlite_sequence WHERE name = :name", name=name)

    columns = {column.name: column for column in table.columns if column.name not in table.computed}
    names = list(columns)
    if not without_rowid and "_rowid_" not in names and not _has_rowid_key(table, alteration):
        # Full-text indexes and other programs may refer to rows by it.
        names.insert(0, "_rowid_")
    places = {column: f"c{index}" for index, column in enumerate(names)}
    database.execute(f"CREATE TABLE temp.towpath_old ({', '.join(places.values())})")
    database.execute(f"INSERT INTO temp.towpath_old SELECT {quote_all(names)} FROM {held}")
    for new in alteration.retyped:
        _convert(database, places[new.name], columns[new.name], new)

    database.execute(f"DROP TABLE {held}")
    database.execute(redefine_table(creation, database.dialect, table, alteration))
    database.execute(f"INSERT OR ABORT INTO {held} ({quote_all(names)}) SELECT * FROM temp.towpath_old")
    database.execute("DROP TABLE temp.towpath_old")
    for sql in dependants:
        database.execute(sql)
    if counter:
        database.execute("DELETE FROM sqlite_sequence WHERE name = :name", name=name)
        database.execute("INSERT INTO sqlite_sequence VALUES (:name, :seq)", name=name, seq=counter[0][0])
    database.check_references(broken)


def _convert(database: "SQLite", place: str, old: Column, new: Column) -> None:
    """Cast one column of the table's temporary copy, in which its name is `place`."""
    row = Column("row", Kind.INTEGER, system="sqlite", native_type="INTEGER")
    database.execute("CREATE TABLE temp.towpath_new (value, row INTEGER PRIMARY KEY)")
    reader = RowReader(database, "temp.towpath_old", {place: replace(old, name="value"), "rowid": row})
    converted = convert_column(database, reader, new)
    database.insert(TableName("temp", "towpath_new"), [replace(new, name="value"), row], converted)
    value = "SELECT value FROM temp.towpath_new WHERE row = towpath_old.rowid"
    database.execute(f"UPDATE temp.towpath_old SET {place} = ({value})")
    database.execute("DROP TABLE temp.towpath_new")


def _has_rowid_key(table: TableInfo, alteration: Alteration) -> bool:
    """Return whether the altered table will have one key column that stands for the rowid."""
    key = table.key if alteration.key is None else alteration.key
    types = {column.name: column.native_type for column in (*table.columns, *alteration.retyped)}
    return len(key) == 1 and types[key[0]].upper() == "INTEGER"
