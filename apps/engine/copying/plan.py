"""Matches a source's columns to a target table, which is created if it is missing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from apps.engine.columns import Column, Kind, fold_name
from apps.engine.connectors.database import Database, TableInfo, TableName, quote
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import TargetSpec
from apps.engine.errors import StepError


@dataclass(frozen=True)
class Plan:
    table: TableInfo
    sources: Sequence[Column]
    targets: Sequence[Column]  # one for each source column
    key: Sequence[str]  # in the target's spelling; empty unless rows are merged

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.targets]


def make_plan(reader: Reader, origin: str, target: Database, spec: TargetSpec) -> Plan:
    if repeated := _find_repeats(reader.names):
        message = f"More than one column of {origin} is named {repeated}. Give each a name of its own."
        raise StepError("repeated_column", message)
    name = target.locate(spec.table)
    if table := target.inspect(name):
        pairs = _match(reader.names, origin, table, target)
        sources = reader.select(pairs)
        targets = list(pairs.values())
    else:
        sources = reader.select(dict.fromkeys(reader.names))
        table = _create(target, name, sources, _choose_new_key(reader, origin, spec))
        targets = list(table.columns)

    key = _choose_key(reader, origin, table, targets, spec) if spec.mode == "merge" else []
    return Plan(table, sources, [_fit(*pair, key) for pair in zip(sources, targets, strict=True)], key)


def _fit(source: Column, target: Column, key: Sequence[str]) -> Column:
    if target.kind is Kind.OTHER and not target.native_type:
        # A column with no type stores each value as what it is.
        target = replace(target, kind=source.kind)
    # A NULL key matches nothing, so its row would be added again by every run.
    return replace(target, nullable=False) if target.name in key else target


def _find_repeats(names: Iterable[str]) -> str | None:
    seen = set()
    for name in names:
        if name in seen:
            return name
        seen.add(name)
    return None


def _find(name: str, among: Sequence[str]) -> str | None:
    """The exact spelling if it is there, and otherwise the only one that folds to the same."""
    if name in among:
        return name
    alike = [other for other in among if fold_name(other) == fold_name(name)]
    if len(alike) > 1:
        raise StepError("ambiguous_column", f"Column {name} could be {' or '.join(alike)}. Spell it exactly.")
    return alike[0] if alike else None


def _match(names: Sequence[str], origin: str, table: TableInfo, target: Database) -> dict[str, Column]:
    monitor = target.monitor
    columns = {column.name: column for column in table.columns}
    found = {name: _find(name, list(columns)) for name in names}
    pairs = {name: columns[match] for name, match in found.items() if match and match not in table.computed}
    if repeated := _find_repeats(column.name for column in pairs.values()):
        message = f"More than one column of {origin} matches {repeated}. Give each a name of its own."
        raise StepError("repeated_column", message)
    if not pairs:
        raise StepError(
            "no_matching_columns",
            f"No column of {origin} matches one of {table.name}, which has {', '.join(columns)}. "
            "Check the table's name and the source's column names.",
        )

    filled = {*found.values(), *table.defaulted, *table.computed}
    unfilled = [column for column in table.columns if column.name not in filled]
    if required := [column.name for column in unfilled if not column.nullable]:
        raise StepError(
            "missing_column",
            f"{table.name} needs a value for {', '.join(required)}, and {origin} has no such column. "
            "Check the source's column names, or give the target's column a default.",
        )
    if new := [name for name, match in found.items() if match is None]:
        monitor.warn(
            f"Not loaded, since {table.name} has no such column: {', '.join(new)}. Add it to load it."
        )
    if unfilled:
        # Where such a column holds values, the source may have lost it.
        in_use = " OR ".join(f"{quote(column.name)} IS NOT NULL" for column in unfilled)
        lost = target.query(f"SELECT 1 FROM {table.name.sql} WHERE {in_use} LIMIT 1")
        (monitor.warn if lost else monitor.log)(
            f"Left empty in new rows of {table.name}, since {origin} has no such column: "
            f"{', '.join(column.name for column in unfilled)}. If that is meant, give it a default."
        )
    if computed := [match for match in found.values() if match and match in table.computed]:
        monitor.log(f"Not copied, since {table.name} computes it: {', '.join(computed)}.")
    return pairs


def _find_key(key: Sequence[str], among: Sequence[str], origin: str) -> list[str]:
    found = {name: _find(name, among) for name in key}
    if missing := [name for name, match in found.items() if match is None]:
        raise StepError(
            "missing_key",
            f"The key column {', '.join(missing)} is not among those copied from {origin}: "
            f"{', '.join(among)}. Name the columns that identify a row with `key`.",
        )
    return [match for match in found.values() if match]


def _refuse_keyless(table: object) -> StepError:
    return StepError(
        "missing_key",
        f"A merge needs a key, and {table} has no primary key. Add one to `to`, as in `key: [id]`.",
    )


def _choose_new_key(reader: Reader, origin: str, spec: TargetSpec) -> list[str]:
    # Appending brings a row again when it changes, which the source's key would forbid.
    key = spec.key or (() if spec.mode == "append" else reader.key)
    if spec.mode == "merge" and not key:
        raise _refuse_keyless(origin)
    return _find_key(key, reader.names, origin)


def _choose_key(
    reader: Reader, origin: str, table: TableInfo, targets: Sequence[Column], spec: TargetSpec
) -> list[str]:
    if not (key := spec.key or table.key or reader.key):
        raise _refuse_keyless(table.name)
    return _find_key(key, [column.name for column in targets], origin)


def _create(target: Database, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> TableInfo:
    target.create_table(name, columns, key)
    table = target.inspect(name)
    assert table is not None
    described = ", ".join(f"{column.name} {column.native_type}" for column in table.columns)
    target.monitor.log(f"Creating {name} ({described}){' with the key ' + ', '.join(key) if key else ''}.")
    return table
