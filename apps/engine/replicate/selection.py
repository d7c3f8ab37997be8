"""Chooses a source's tables by a replicate step's names and wildcards, and names their copies."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from apps.engine.connectors.tables import TableName
from apps.engine.definition.base import suggest
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.table_patterns import MAX_TABLES, PatternIndex, parse_pattern
from apps.engine.errors import StepError
from apps.engine.replicate.catalog import Catalog, SourceTable


@dataclass
class Chosen:
    seen: list[SourceTable]  # all that the catalog lists
    tables: list[SourceTable] = field(default_factory=list)
    missing: list[SourceTable] = field(default_factory=list)  # named, and not in the source
    excepted: list[SourceTable] = field(default_factory=list)
    views: list[SourceTable] = field(default_factory=list)  # that a wildcard matches, and does not take
    unmatched: list[str] = field(default_factory=list)  # the wildcards that take nothing


class TableSelector:
    """Applies one step's `from` and `to` to one source."""

    def __init__(self, spec: ReplicateSpec, catalog: Catalog) -> None:
        self.spec, self.catalog = spec, catalog
        self._wanted, self._unwanted = PatternIndex(spec.source.tables), PatternIndex(spec.source.except_)
        patterns = list(map(parse_pattern, spec.source.tables))
        self._schemas = {pattern.schema for pattern in patterns}
        self._wildcard_schemas = {pattern.schema for pattern in patterns if pattern.name.wildcard}

    def wants_schema(self, schema: str) -> bool:
        return any(one.matches(schema) if one else self._is_own(schema) for one in self._schemas)

    def has_wildcard(self, schema: str) -> bool:
        return any(one.matches(schema) if one else self._is_own(schema) for one in self._wildcard_schemas)

    def _is_own(self, schema: str) -> bool:
        own = self.catalog.own_schema
        # A MySQL URL may give the database in another letter case than the server lists it in.
        return schema == own or (self.catalog.system == "mysql" and schema.lower() == own.lower())

    def find_patterns(self, table: SourceTable) -> list[str]:
        """Return the entries of `from.tables` that match a table."""
        found = self._wanted.find(table.schema, table.name)
        return [text for text in found if parse_pattern(text).schema or self._is_own(table.schema)]

    def is_named(self, table: SourceTable) -> bool:
        return any(not parse_pattern(text).name.wildcard for text in self.find_patterns(table))

    def would_take(self, table: SourceTable) -> bool:
        """Return whether the step would replicate a table of this name, if the source had one."""
        return bool(self.find_patterns(table)) and not self._unwanted.find(table.schema, table.name)

    def choose(self) -> Chosen:
        matches: dict[str, list[SourceTable]] = {text: [] for text in self.spec.source.tables}
        excepted: dict[str, list[SourceTable]] = {}
        chosen, taken = Chosen(self.catalog.read(self.wants_schema)), set()
        for table in chosen.seen:
            for text in self.find_patterns(table):
                matches[text].append(table)
            for text in self._unwanted.find(table.schema, table.name):
                excepted.setdefault(text, []).append(table)
        unwanted = {table for text, found in excepted.items() for table in _prefer_exact(text, found)}
        for text, found in matches.items():
            taken.update(self._take(text, found, chosen))
        chosen.tables = sorted(taken - unwanted, key=lambda table: (table.schema, table.name))
        chosen.excepted = list(taken & unwanted)
        chosen.missing = [table for table in dict.fromkeys(chosen.missing) if self.would_take(table)]
        chosen.views = [
            view for view in dict.fromkeys(chosen.views) if view not in taken and view not in unwanted
        ]
        if len(chosen.tables) > MAX_TABLES:
            message = f"The step matches {len(chosen.tables):,} tables, and may have {MAX_TABLES:,} at most."
            raise StepError("too_many_tables", f"{message} Divide them among several steps.")
        return chosen

    def _take(self, text: str, found: list[SourceTable], chosen: Chosen) -> list[SourceTable]:
        """Return the tables that one entry of `from.tables` takes, and note in `chosen` what it does not."""
        pattern = parse_pattern(text)
        if pattern.name.wildcard:
            chosen.views += [table for table in found if table.sort == "view"]
            tables = [table for table in found if table.sort == "table"]
        else:
            tables = [table for table in _prefer_exact(text, found) if table.sort != "system"]
            if found and not tables:
                message = f"{text} belongs to the database itself or to Towpath, and is not replicated."
                raise StepError("system_table", f"{message} Remove it, or read it with a `copy` step.")
        if tables:
            return tables
        if pattern.name.wildcard or (pattern.schema and pattern.schema.wildcard):
            chosen.unmatched.append(text)
        else:
            schema = pattern.schema.text if pattern.schema else self.catalog.own_schema
            chosen.missing.append(SourceTable(schema, pattern.name.text))
        return []

    def name_copy(self, table: SourceTable) -> TableName:
        """Return the name of a table's copy."""
        spec = self.spec
        keys = spec.find_options(table.schema, table.name)
        if not (keys and (given := spec.tables[keys[0]].table)):
            return TableName(spec.target.schema_ or "", spec.target.prefix + table.name)
        own = parse_pattern(given)
        return TableName(own.schema.text if own.schema else spec.target.schema_ or "", own.name.text)

    def check_options(self, chosen: Chosen, loaded: Collection[SourceTable]) -> dict[SourceTable, str]:
        """Return why some tables must fail for their options. `loaded` are those of earlier runs.

        Refuse a key of `tables` that has never matched a table. It may be a slip that exposes any of them.
        """
        spec, name = self.spec, self.catalog.format_name

        def find_keys(tables: Iterable[SourceTable]) -> set[str]:
            return {key for table in tables for key in spec.find_options(table.schema, table.name)}

        used, outdated = find_keys(chosen.tables + chosen.excepted), find_keys([*loaded, *chosen.missing])
        hiding = ""
        for key, options in spec.tables.items():
            if key in used:
                continue
            if key not in outdated:
                names = [name(one) if parse_pattern(key).schema else one.name for one in chosen.tables]
                raise StepError(
                    "unknown_table",
                    f"`{key}` under `tables` matches none of the tables that the step replicates, so nothing "
                    "was loaded. Fix the name, or remove the entry. "
                    f"{suggest(key, names)}".strip(),
                )
            hiding = key if options.hides_values else hiding
        known, refusals = {table.folded for table in loaded}, {}
        for table in chosen.tables:
            keys = spec.find_options(table.schema, table.name)
            if len(keys) > 1:
                refusals[table] = (
                    f"Both `{keys[0]}` and `{keys[1]}` under `tables` match {name(table)}. Give each table "
                    "one entry, with its schema if need be."
                )
            elif hiding and not keys and table.folded not in known and (loaded or not self.is_named(table)):
                refusals[table] = (
                    f"`{hiding}` under `tables` has options that hide values, and the step finds no such "
                    f"table. {name(table)} is new, and may be the same table under another name, so it was "
                    "not loaded. Rename the entry, or remove it."
                )
        return refusals


def _prefer_exact(text: str, found: list[SourceTable]) -> list[SourceTable]:
    """Narrow a name's matches to those in the same letter case, if there are any."""
    pattern = parse_pattern(text)
    return [table for table in found if pattern.matches_case(table.schema, table.name)] or found
