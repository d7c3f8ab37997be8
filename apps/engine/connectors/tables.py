"""Names and descriptions of tables, and the pieces of SQL that every system writes alike."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from apps.engine.columns import Column
from apps.engine.definition.table_patterns import TABLE_NAME
from apps.engine.errors import StepError


def quote(name: str) -> str:
    """Quote an identifier. Every name enters SQL through this."""
    return '"' + name.replace('"', '""') + '"'


def quote_all(names: Iterable[str]) -> str:
    return ", ".join(map(quote, names))


def render_columns(columns: Sequence[Column], types: Mapping[str, str], key: Sequence[str]) -> str:
    """Return the column definitions and primary key of a CREATE TABLE. `types` is by column name."""
    parts = [
        f"{quote(column.name)} {types[column.name]}"
        + ("" if column.nullable and column.name not in key else " NOT NULL")
        for column in columns
    ]
    return ", ".join([*parts, f"PRIMARY KEY ({quote_all(key)})"] if key else parts)


@dataclass(frozen=True)
class TableName:
    schema: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "TableName":
        if "\0" in text or not (found := TABLE_NAME.fullmatch(text)):
            raise StepError(
                "bad_table_name",
                f"{text} is not a table name. Write table or schema.table, "
                "with double quotes around a part that holds a dot.",
            )
        return cls(*(part[1:-1].replace('""', '"') if part[:1] == '"' else part for part in found.groups("")))

    @property
    def sql(self) -> str:
        return ".".join(quote(part) for part in (self.schema, self.name) if part)

    @property
    def text(self) -> str:
        """The name as a user would write it, which `parse` reads back."""
        parts = (part for part in (self.schema, self.name) if part)
        return ".".join(quote(part) if re.search(r'[".]|^\s|\s$', part) else part for part in parts)

    def __str__(self) -> str:
        return f"{self.schema}.{self.name}" if self.schema else self.name


@dataclass(frozen=True)
class TableInfo:
    name: TableName
    columns: Sequence[Column]
    key: Sequence[str] = ()
    defaulted: frozenset[str] = frozenset()  # columns that fill themselves when they are left out
    computed: frozenset[str] = frozenset()  # columns that cannot be written
    insert_only: frozenset[str] = frozenset()  # columns that cannot be updated
    refers_to_itself: bool = False
    cascades_to: Sequence[str] = ()  # tables whose rows change when rows of this one are deleted


@dataclass(frozen=True)
class Alteration:
    """Changes to a table that lose no value. The columns come from `SchemaEditor.choose_types`."""

    added: Sequence[Column] = field(default_factory=list)
    retyped: Sequence[Column] = field(default_factory=list)
    nullable: Sequence[str] = field(default_factory=list)  # the columns that lose NOT NULL
    key: Sequence[str] | None = None  # the new primary key, which may be empty. None keeps the old one.


@dataclass(frozen=True)
class Condition:
    """SQL that chooses some of a table's rows, with the values of its :named parameters."""

    sql: str = "1 = 1"
    values: Mapping[str, str] = field(default_factory=dict)

    def __and__(self, other: "Condition") -> "Condition":
        return Condition(f"({self.sql}) AND ({other.sql})", {**self.values, **other.values})

    def __or__(self, other: "Condition") -> "Condition":
        return Condition(f"({self.sql}) OR ({other.sql})", {**self.values, **other.values})

    def __invert__(self) -> "Condition":
        """Return the condition for all other rows, including those for which this one is NULL."""
        return Condition(f"CASE WHEN {self.sql} THEN 0 ELSE 1 END = 1", self.values)


ALL_ROWS = Condition()
