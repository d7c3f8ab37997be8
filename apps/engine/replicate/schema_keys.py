"""Decides how a replica's table follows a primary key that was added, dropped or changed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from apps.engine.columns import Kind, find_name
from apps.engine.connectors.database import Database
from apps.engine.connectors.tables import ALL_ROWS, Condition, TableInfo, quote, quote_all
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.replicate.schema_changes import LoadedSchema, format_option
from apps.engine.transform.reader import TransformedReader


def choose_key(reader: TransformedReader, copy: CopySpec, names: Mapping[str, str]) -> list[str]:
    """Return the key's columns, the scope's first. `names` has the target's name for each loaded one."""
    if not (key := copy.target.key or reader.key):
        return []
    found = {name: find_name(name, list(names)) for name in (*copy.target.scope, *key)}
    if missing := [name for name, match in found.items() if match is None]:
        raise StepError(
            "missing_key",
            f"`key` names {', '.join(missing)}, which is not among the columns copied from "
            f"{copy.source.label}: {', '.join(names)}. Correct or remove it, under `tables`.",
        )
    return list(dict.fromkeys(names[match] for match in found.values() if match))


@dataclass
class KeyChange:
    """The way from a table's present key to `wanted`. Columns have the target's names."""

    target: Database
    table: TableInfo
    wanted: Sequence[str]
    loaded: LoadedSchema | None
    fed: Mapping[str, str]  # as in `LoadedSchema`, for this load
    kinds: Mapping[str, Kind]  # of the table's columns, and of those that it is to get
    unfilled: Collection[str]  # the columns in which the scope's rows will have no value to match by
    rows: Condition  # the scope's rows
    masks: Mapping[str, str]  # as in `LoadedSchema`, for this load
    renamed: dict[str, str] = field(init=False)  # the old name of each key column that has a new one
    drops_key: bool = field(init=False)  # whether the table's primary key must go
    reloads: bool = field(init=False)  # whether the rows cannot be matched by `wanted`, and are replaced

    def __post_init__(self) -> None:
        self.renamed = self._find_renamed()
        is_unfilled = any(name in self.unfilled and name not in self.renamed for name in self.wanted)
        is_known = set(self.wanted) in ({*self.table.key}, {*self.loaded.key} if self.loaded else None)
        if is_unfilled:
            self.reloads = has_rows(self.target, self.table, self.rows)
        else:
            names = [self.renamed.get(name, name) for name in self.wanted]
            self.reloads = bool(names) and not is_known and not self._identifies(names, self.rows)
        is_outdated = self.reloads or set(self.table.key) != set(self.wanted)
        self.drops_key = bool(self.table.key) and is_outdated and not self._is_surrogate

    @property
    def before(self) -> Sequence[str]:
        return self.loaded.key if self.loaded else self.table.key

    @property
    def _is_surrogate(self) -> bool:
        """Whether the table's key is someone else's, on a column that fills itself."""
        ours = {*self.fed, *(self.loaded.fed | self.loaded.lost if self.loaded else ())}
        return any(name in self.table.defaulted and name not in ours for name in self.table.key)

    def _find_renamed(self) -> dict[str, str]:
        """Find the key columns whose place in the key and the source a new one of their kind has taken."""
        if not self.loaded or len(self.loaded.key) != len(self.wanted):
            return {}
        before, after = list(self.loaded.fed), list(self.fed)

        def find_place(name: str, names: list[str]) -> int:
            return sum(other in before and other in after for other in names[: names.index(name)])

        return {
            new: old
            for old, new in zip(self.loaded.key, self.wanted, strict=True)
            if old not in after and new not in before and self.kinds.get(old) is self.kinds[new]
            # The old values are copied into the new column, which must not undo its mask.
            if self.masks.get(new) == self.loaded.masks.get(old)
            if find_place(old, before) == find_place(new, after)
        }

    def _identifies(self, names: Sequence[str], rows: Condition) -> bool:
        """Return whether these columns are filled in all the rows, and no two rows share their values."""
        has_null = " OR ".join(f"{quote(name)} IS NULL" for name in names)
        return not self.target.peek(
            f"SELECT 1 FROM {self.table.name.sql} WHERE {rows.sql} GROUP BY {quote_all(names)} "
            f"HAVING count(*) > 1 OR {has_null} LIMIT 1",
            **rows.values,
        )

    def can_add_key(self, others: Sequence[Sequence[str]]) -> bool:
        """Return whether the altered table can take `wanted` as its key. `others` are other scopes' keys."""
        if not self.wanted or self.reloads or (self.table.key and not self.drops_key):
            return False
        return all(set(key) == set(self.wanted) for key in others) and self._identifies(self.wanted, ALL_ROWS)

    def check_reload(self, copy: CopySpec, unfed: Collection[str]) -> None:
        """Refuse to replace rows that hold what the source cannot give again. `unfed` are kept columns."""
        if not self.reloads:
            return
        advice = "To load its rows afresh, use Truncate and Reset on this table."
        if copy.deletes != "remove":
            loss = f"the rows that `deletes: {copy.deletes}` has kept"
        elif self.before and (
            # A table that had no key has always had its changed rows replaced.
            kept := [
                name
                for name in unfed
                if name not in self.before and has_values(self.target, self.table, name, self.rows)
            ]
        ):
            loss = f"their values in {', '.join(kept)}, which the source does not have"
        else:
            return
        own = [name for name in self.before if name not in copy.target.scope]
        if own and all(name in self.fed and name not in self.unfilled for name in own):
            advice += (
                f" To keep them, if {', '.join(own)} is still unique, run once with "
                f"{format_option(copy, 'key', own)}."
            )
        raise StepError(
            "key_changed",
            f"The rows of {self.table.name} cannot be matched to those of {copy.source.label} by its key, "
            f"{', '.join(self.wanted)}, and replacing them would lose {loss}. Nothing was changed. {advice}",
        )


def has_rows(target: Database, table: TableInfo, rows: Condition) -> bool:
    """Return whether any row meets a condition, without keeping the table from being altered."""
    return bool(target.peek(f"SELECT 1 FROM {table.name.sql} WHERE {rows.sql} LIMIT 1", **rows.values))


def has_values(target: Database, table: TableInfo, name: str, rows: Condition = ALL_ROWS) -> bool:
    return has_rows(target, table, rows & Condition(f"{quote(name)} IS NOT NULL"))
