"""Matches a source's columns to a target table, which is created if it is missing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from apps.engine.columns import Column, Kind, find_name, fold_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import TableInfo, TableName, quote, quote_all
from apps.engine.definition.copy import DELETED_AT, CopySpec, TargetSpec
from apps.engine.errors import StepError
from apps.engine.load.history import TargetHistory
from apps.engine.load.scope import find_column, match_scope, read_scope
from apps.engine.replicate.schema import follow_schema
from apps.engine.replicate.schema_changes import SchemaChange
from apps.engine.transform.layout import find_duplicate
from apps.engine.transform.masks import HASH
from apps.engine.transform.reader import TransformedReader
from apps.engine.values.guessed import NUMBERS, can_change


@dataclass(frozen=True)
class Plan:
    table: TableInfo
    sources: Sequence[Column]
    targets: Sequence[Column]  # one for each source column
    key: Sequence[str]  # as the target names them; empty unless rows are merged
    # For each target column that comes from the source, that source column. It is stored for the next run.
    fed: Mapping[str, str]
    stamps: Sequence[str]  # columns whose change alone does not update a row
    keeps_source_key: bool  # if so, the source has only one row for a key: its current version
    scope: Mapping[str, str]  # as the target writes its names and values
    guessed: Collection[str]  # the target's columns whose type was guessed from values
    new: Sequence[str]  # the target's columns that this step's earlier loads did not fill
    replica: CopySpec | None = None  # the copy, if it is one table of a replicate step
    changes: Sequence[SchemaChange] = ()  # those made to a replica's table, or pending in a preview

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.targets]

    @property
    def key_columns(self) -> list[Column]:
        return [self.targets[self.names.index(name)] for name in self.key]


def make_plan(
    reader: TransformedReader,
    target: Database,
    copy: CopySpec,
    fed_before: Mapping[str, str] | None,
    history: TargetHistory,
    *,
    preview: bool = False,
) -> Plan | None:
    """Plan the load. Return None if the table is missing and the source has no rows to infer types from.

    A `preview` changes nothing. It leaves out the columns that the table lacks, and needs the table.
    """
    if copy.replica:
        return _plan_replica(reader, target, copy, fed_before, history, preview=preview)
    spec, origin = copy.target, copy.source.label
    assert spec.table is not None
    name = target.locate(spec.table)
    if table := target.inspect(name):
        if not preview:
            target.check_writable(name)
        pairs = _match(reader.names, origin, table, target, add=spec.new_columns == "add")
        filled = [column.name for column in pairs.values() if column]
        if not preview:
            _check_lost(reader, origin, table, filled, fed_before or {})
            erases = spec.mode == "replace" and fed_before is None
            _check_unfilled(origin, table, filled, target, erases=erases)
        sources = reader.select(pairs)
        added = [source for source in sources if pairs[source.name] is None]
        if added and preview:
            sources, added = reader.select({name: column for name, column in pairs.items() if column}), []
        if reader.lacks_types(added):
            sources, added = [source for source in sources if source not in added], []
        if added:
            if spec.scope and target.peek(f"SELECT 1 FROM {name.sql} LIMIT 1"):
                # If the scope's column were added, existing rows would be in no scope, and be loaded again.
                read_scope(table, spec.scope)
            table = _extend(target, name, added)
        columns = {column.name: column for column in table.columns}
        targets = [pairs[source.name] or columns[source.name] for source in sources]
        new = [source.name for source in added if source.name not in copy.stamps]
    elif preview:
        return None
    else:
        sources = added = reader.select(dict.fromkeys(reader.names))
        if reader.lacks_types(added):
            target.monitor.log(f"{origin} has no rows to infer types from, so {name} is not created yet.")
            return None
        table = _create(target, name, sources, _choose_new_key(reader, origin, spec))
        targets, new, fed_before = list(table.columns), [], None
        history.restart()

    scope = read_scope(table, spec.scope)
    key = _choose_key(reader, origin, table, targets, spec) if spec.mode == "merge" else []
    key = [*(name for name in scope if key and name not in key), *key]
    names = {source.name: column.name for source, column in zip(sources, targets, strict=True)}
    hashed = [names[name] for name, mask in reader.masks.items() if mask == "hash" and names.get(name) in key]
    if hashed and copy.deletes != "remove" and not preview:
        _check_key_is_hashed(target, table, hashed, scope)
    fed = {names[name]: source for name, source in reader.copied.items() if name in names}
    if fed_before is not None:
        new += [name for name in fed if name not in (*fed_before, *new, *key)]
    are_added = set(added)
    for source, column in zip(sources, targets, strict=True):
        # The ledger may not go back to the table's creation. The column then shows whether it may be a guess.
        may_be_guess = (
            not history.latest and column.name in (fed_before or ()) and _has_guessed_type(target, column)
        )
        # MySQL keeps times with a zone as UTC, in a type that has none.
        is_utc = source.kind is Kind.TIMESTAMPTZ and column.kind is Kind.TIMESTAMP
        is_guess = (source in are_added or may_be_guess) and reader.is_guessed(source.name) and not is_utc
        if is_guess and can_change(column):
            history.guessed[column.name] = column.native_type
    return Plan(
        table,
        sources,
        [_adjust_column(*pair, key) for pair in zip(sources, targets, strict=True)],
        key,
        fed=fed,
        stamps=[names[name] for name in reader.spec.stamps if name in names],
        keeps_source_key=bool(reader.key) and all(names.get(name) in key for name in reader.key),
        scope=scope,
        guessed={column.name for column in targets if history.guessed.get(column.name) == column.native_type},
        new=new,
    )


def _plan_replica(
    reader: TransformedReader,
    target: Database,
    copy: CopySpec,
    fed_before: Mapping[str, str] | None,
    history: TargetHistory,
    *,
    preview: bool,
) -> Plan | None:
    if not (layout := follow_schema(reader, target, copy, history, preview=preview)):
        return None
    pairs, key = layout.pairs, layout.key
    # A source formats some values to suit their target, which is known only now.
    sources = reader.select(pairs)
    fed = {pairs[name].name: source for name, source in reader.copied.items() if name in pairs}
    new = {*layout.unfilled, *(fed.keys() - (fed if fed_before is None else fed_before))}
    has_scope = all(find_column(layout.table, name) for name in copy.target.scope)
    return Plan(
        layout.table,
        sources,
        [_adjust_column(source, pairs[source.name], key) for source in sources],
        key,
        fed=fed,
        stamps=[pairs[name].name for name in copy.stamps if name in pairs],
        keeps_source_key=bool(reader.key)
        and all(name in pairs and pairs[name].name in key for name in reader.key),
        # Only a preview of an empty table can lack the scope's columns.
        scope=read_scope(layout.table, copy.target.scope) if has_scope else {},
        guessed=(),
        new=[name for name in fed if name in new and name not in key],
        replica=copy,
        changes=layout.changes,
    )


def plan_keys(
    reader: TransformedReader, table: TableInfo, pairs: Mapping[str, Column], key_size: int, copy: CopySpec
) -> Plan:
    """Plan a read of only some columns, to compare them. The first `key_size` of `pairs` are the key."""
    sources, key = reader.select(pairs), [column.name for column in pairs.values()][:key_size]
    return Plan(
        table,
        sources,
        [_adjust_column(source, pairs[source.name], key) for source in sources],
        key,
        fed={pairs[name].name: source for name, source in reader.copied.items() if name in pairs},
        stamps=(),
        keeps_source_key=False,
        scope=read_scope(table, copy.target.scope),
        guessed=(),
        new=(),
    )


def _has_guessed_type(target: Database, column: Column) -> bool:
    """Return whether a column has the type that is guessed for numbers."""
    if column.kind not in NUMBERS:
        return False
    sized = Column("", column.kind, bits=column.bits, precision=column.precision, scale=column.scale)
    return target.render_type(sized) == target.render_type(Column("", column.kind))


def _adjust_column(source: Column, target: Column, key: Sequence[str]) -> Column:
    if target.kind is Kind.OTHER and not target.native_type:
        # A column with no type stores each value as what it is.
        target = replace(target, kind=source.kind)
    # A NULL key matches nothing, so its row would be added again by every run.
    return replace(target, nullable=False) if target.name in key else target


def _match(
    names: Sequence[str], origin: str, table: TableInfo, target: Database, *, add: bool
) -> dict[str, Column | None]:
    """Return the table's column for each name that is loaded, or None where one is to be added."""
    monitor = target.monitor
    columns = {column.name: column for column in table.columns}
    found = {name: find_name(name, list(columns)) for name in names}
    pairs = {name: columns[match] for name, match in found.items() if match and match not in table.computed}
    if repeated := find_duplicate(column.name for column in pairs.values()):
        message = f"More than one column of {origin} matches {repeated}. Give each a name of its own."
        raise StepError("repeated_column", message)
    if not pairs:
        raise StepError(
            "no_matching_columns",
            f"No column of {origin} matches one of {table.name}, which has {', '.join(columns)}. "
            "Check the table's name and the source's column names.",
        )
    if computed := [match for match in found.values() if match and match in table.computed]:
        monitor.log(f"Not copied, since {table.name} computes it: {', '.join(computed)}.")
    new = [name for name, match in found.items() if match is None]
    if new and not add:
        monitor.warn(
            f"Not loaded, since {table.name} has no such column: {', '.join(new)}. "
            "Load it with `new_columns: add` in `to`, or name it in `exclude`."
        )
    return {**pairs, **dict.fromkeys(new if add else ())}


def _check_lost(
    reader: TransformedReader,
    origin: str,
    table: TableInfo,
    filled: Sequence[str],
    fed_before: Mapping[str, str],
) -> None:
    lost = [
        column
        for column in table.columns
        if column.name in fed_before
        and column.name not in filled
        and reader.has_lost(fed_before[column.name])
    ]
    if not lost:
        return
    names = ", ".join(fed_before[column.name] for column in lost)
    advice = f"To go on without it, add `exclude: [{names}]`"
    if required := [
        column.name for column in lost if not column.nullable and column.name not in table.defaulted
    ]:
        advice = (
            f"To go on without it, give it a value, as in `constants: {{{required[0]}: ...}}`. Or let "
            f"{', '.join(required)} take NULL in {table.name}, and add `exclude: [{names}]`"
        )
    raise StepError(
        "lost_column",
        f"Earlier runs loaded {names} into {table.name}, and {origin} no longer has such a column, so "
        f"nothing was loaded. If it has a new name, add `rename: {{new: old}}`. {advice}.",
    )


def _check_key_is_hashed(
    target: Database, table: TableInfo, hashed: Sequence[str], scope: Mapping[str, str]
) -> None:
    """Refuse to merge hashed keys into rows that have their real ones, which would double every row.

    A few rows are enough to tell, since no hashed row gets past this check.
    """
    rows = match_scope(scope)
    sql = f"SELECT {quote_all(hashed)} FROM {table.name.sql} WHERE {rows.sql} LIMIT 10"
    if not all(
        HASH.fullmatch(str(value).rstrip()) for row in target.peek(sql, **rows.values) for value in row
    ):
        raise StepError(
            "key_not_masked",
            f"{table.name} holds rows whose key, {', '.join(hashed)}, is not masked. They would stay beside "
            "the masked ones, so nothing was loaded. Use Truncate and Reset, and make that column text if "
            "it is not. Or load another table.",
        )


def _check_unfilled(
    origin: str, table: TableInfo, filled: Sequence[str], target: Database, *, erases: bool
) -> None:
    provided = {*filled, *table.defaulted, *table.computed, DELETED_AT}
    unfilled = [column for column in table.columns if column.name not in provided]
    if required := [column.name for column in unfilled if not column.nullable]:
        raise StepError(
            "missing_column",
            f"{table.name} needs a value for {', '.join(required)}, and {origin} has no such column. "
            "Check the source's column names, give it a value in `constants`, or let it take NULL.",
        )
    if unfilled:
        in_use = " OR ".join(f"{quote(column.name)} IS NOT NULL" for column in unfilled)
        erased = erases and target.peek(f"SELECT 1 FROM {table.name.sql} WHERE {in_use} LIMIT 1")
        (target.monitor.warn if erased else target.monitor.log)(
            f"Left empty in new rows of {table.name}, since {origin} has no such column: "
            f"{', '.join(column.name for column in unfilled)}."
        )


def _find_key(key: Sequence[str], among: Sequence[str], origin: str) -> list[str]:
    found = {name: find_name(name, among) for name in key}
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


def _choose_new_key(reader: TransformedReader, origin: str, spec: TargetSpec) -> list[str]:
    # Appending brings a row again when it changes, which the source's key would forbid.
    key = spec.key or (() if spec.mode == "append" else reader.key)
    if spec.mode == "merge" and not key:
        raise _refuse_keyless(origin)
    scope = [name for name in spec.scope if key and not find_name(name, key)]
    return _find_key([*scope, *key], reader.names, origin)


def _choose_key(
    reader: TransformedReader, origin: str, table: TableInfo, targets: Sequence[Column], spec: TargetSpec
) -> list[str]:
    if not (key := spec.key or table.key or reader.key):
        raise _refuse_keyless(table.name)
    return _find_key(key, [column.name for column in targets], origin)


def _create(target: Database, name: TableName, columns: Sequence[Column], key: Sequence[str]) -> TableInfo:
    duplicate = find_duplicate(fold_name(column.name) for column in columns)
    if duplicate and target.system not in ("postgresql", "clickhouse"):
        message = f"Two columns are named {duplicate} if letter case is ignored, as it is in {name}."
        raise StepError("repeated_column", f"{message} Give one another name with `rename`, or `exclude` it.")
    target.create_table(name, columns, key)
    table = target.inspect(name)
    assert table is not None
    described = ", ".join(f"{column.name} {column.native_type}" for column in table.columns)
    target.monitor.log(f"Creating {name} ({described}){' with the key ' + ', '.join(key) if key else ''}.")
    return table


def _extend(target: Database, name: TableName, columns: Sequence[Column]) -> TableInfo:
    for column in columns:
        rendered = target.render_type(column)
        target.add_column(name, column)
        target.monitor.log(f"Adding the column {column.name} {rendered} to {name}.")
    table = target.inspect(name)
    assert table is not None
    # A server may shorten a name without an error.
    if cut := {column.name for column in columns} - {column.name for column in table.columns}:
        message = f"The name {min(cut)} is too long for a column of {name}. Shorten it with `rename`."
        raise StepError("name_too_long", message)
    return table
