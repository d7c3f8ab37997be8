"""Changes a column's type. SQLite has no statement for it, so the table is made anew from its own SQL."""

from typing import TYPE_CHECKING

from apps.engine.columns import Column, Kind
from apps.engine.connectors.database import TableInfo, TableName, quote, quote_all
from apps.engine.connectors.sql.alter_column import convert_column
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import scan
from apps.engine.connectors.sqlite.reader import RowReader
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.sqlite.database import SQLite

# What may follow a column's type.
AFTER_TYPE = frozenset(
    [
        "CONSTRAINT",
        "PRIMARY",
        "NOT",
        "NULL",
        "UNIQUE",
        "CHECK",
        "DEFAULT",
        "COLLATE",
        "REFERENCES",
        "GENERATED",
        "AS",
        ",",
        ")",
    ]
)
LIST_PARTS = """
    SELECT sql FROM sqlite_master WHERE tbl_name = :name COLLATE NOCASE AND sql IS NOT NULL
    ORDER BY type <> 'table', rowid
"""


def retype(database: "SQLite", table: TableInfo, old: Column, new: Column) -> None:
    name, held = table.name.name, f"main.{table.name.sql}"
    [(kind, without_rowid)] = database.query(
        "SELECT type, wr FROM pragma_table_list(:name) WHERE schema = 'main'", name=name
    )
    if kind != "table":
        raise StepError("not_a_table", f"{name} is not an ordinary table, so its columns cannot be retyped.")
    creation, *dependants = (sql for (sql,) in database.query(LIST_PARTS, name=name))
    broken = database.count_broken_references()
    counted = database.query("SELECT 1 FROM sqlite_master WHERE name = 'sqlite_sequence'")
    counter = counted and database.query("SELECT seq FROM sqlite_sequence WHERE name = :name", name=name)

    names = [column.name for column in table.columns if column.name not in table.computed]
    if not without_rowid and "_rowid_" not in names:
        # Full-text indexes and other programs may refer to rows by it.
        names = names if len(table.key) == 1 and _is_rowid(table, new) else ["_rowid_", *names]
    places = {column: f"c{index}" for index, column in enumerate(names)}
    database.execute(f"CREATE TABLE temp.towpath_old ({', '.join(places.values())})")
    database.execute(f"INSERT INTO temp.towpath_old SELECT {quote_all(names)} FROM {held}")
    if old.name in table.key and database.query(f"SELECT 1 FROM {held} WHERE {quote(old.name)} IS NULL"):
        raise StepError("would_lose_values", f"The key {old.name} has NULLs. Give those rows a key first.")

    place = Column(f"{old.name} place", Kind.INTEGER, system="sqlite", native_type="INTEGER")
    database.execute(f"CREATE TABLE temp.towpath_new ({quote(new.name)}, {quote(place.name)})")
    reader = RowReader(database, "temp.towpath_old", {places[old.name]: old, "rowid": place})
    database.insert(TableName("temp", "towpath_new"), [new, place], convert_column(database, reader, new))

    database.execute(f"DROP TABLE {held}")
    position = [column.name for column in table.columns].index(old.name)
    database.execute(_redefine(creation, database.dialect, position, new))
    values = (f"n.{quote(column)}" if column == old.name else f"o.{places[column]}" for column in names)
    database.execute(
        f"INSERT OR ABORT INTO {held} ({quote_all(names)}) SELECT {', '.join(values)} "
        f"FROM temp.towpath_new n JOIN temp.towpath_old o ON o.rowid = n.{quote(place.name)}"
    )
    for sql in dependants:
        database.execute(sql)
    if counter:
        database.execute("DELETE FROM sqlite_sequence WHERE name = :name", name=name)
        database.execute("INSERT INTO sqlite_sequence VALUES (:name, :seq)", name=name, seq=counter[0][0])
    database.check_references(broken)


def _is_rowid(table: TableInfo, new: Column) -> bool:
    """Return whether the table's only key column will stand for the rowid."""
    key = new if new.name in table.key else next(one for one in table.columns if one.name in table.key)
    return key.native_type.upper() == "INTEGER"


def _redefine(creation: str, dialect: SqlDialect, position: int, new: Column) -> str:
    """Return a CREATE TABLE statement with another type for one column, and all else as it was."""
    depth = column = 0
    start = end = None
    previous = ""
    for token in scan(creation, dialect):
        text = token[0].upper()
        if depth == 1 and column == position and start is None:
            start = end = token.end()
        elif token.start() == start and text[0] == previous[0] and text[0] in "\"'`":
            # A doubled quote inside the name.
            start = end = token.end()
        elif start is not None:
            if depth == 1 and text in AFTER_TYPE:
                break
            end = token.end()
        column += depth == 1 and text == ","
        depth += (text == "(") - (text == ")")
        previous = text
    return f"{creation[:start]} {new.native_type}{creation[end:]}"
