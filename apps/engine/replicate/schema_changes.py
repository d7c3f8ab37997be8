"""Reports a replica's schema changes, and remembers what was loaded so that each is reported once."""

import json
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from apps.engine.columns import Column
from apps.engine.definition.copy import CopySpec
from apps.engine.load.history import TargetHistory
from apps.engine.load.ownership import DATE
from apps.engine.monitor import Monitor

# These end the node as Warning, since someone may have to act.
WARNINGS = ("column_lost", "column_cleared", "column_excluded")
# A node's outputs hold 64 KB. The log has every change.
MAX_OUTPUT_BYTES = 48 * 1024


@dataclass(frozen=True)
class SchemaChange:
    kind: str
    table: str
    column: str  # empty if the change is to the whole table
    message: str


@dataclass
class LoadedSchema:
    """What one source last loaded into a table. Columns have the target's names."""

    fed: dict[str, str] = field(default_factory=dict)  # each column's source column, or "" if it has none
    lost: dict[str, str] = field(default_factory=dict)  # the same, for columns that earlier loads fed
    masks: dict[str, str] = field(default_factory=dict)
    key: list[str] = field(default_factory=list)
    retained: list[str] = field(default_factory=list)  # lost columns that are hidden, and keep their values


class SchemaHistory:
    """The schemas that were loaded into a table, one for each scope. They outlast Reset and Undo."""

    def __init__(self, history: TargetHistory, copy: CopySpec) -> None:
        state = history.state.setdefault("schema", {"types": {}, "scopes": {}})
        # Each column's type as it was last reported, or "" while the source has not shown one.
        self.types: dict[str, str] = state["types"]
        self._scopes: dict[str, Any] = state["scopes"]
        # The days of one source share its schema.
        self.scope = {name: value for name, value in copy.target.scope.items() if not DATE.match(value)}
        self._name = json.dumps(self.scope, sort_keys=True)

    @property
    def loaded(self) -> LoadedSchema | None:
        return LoadedSchema(**self._scopes[self._name]) if self._name in self._scopes else None

    @property
    def other_keys(self) -> list[list[str]]:
        """The keys of the table's other scopes."""
        return [loaded["key"] for name, loaded in self._scopes.items() if self._is_beside(name)]

    def save(self, loaded: LoadedSchema) -> None:
        for name in [name for name in self._scopes if not self._is_beside(name)]:
            del self._scopes[name]
        self._scopes[self._name] = asdict(loaded)

    def save_types(
        self, sources: Mapping[str, Column], columns: Mapping[str, Column], renewed: Collection[str]
    ) -> None:
        """Store the types of the columns that are `renewed`, or that have none stored."""
        for name, source in sources.items():
            if source.is_untyped and name in renewed:
                self.types[name] = ""
            elif name in renewed or not (source.is_untyped or self.types.get(name)):
                self.types[name] = columns[name].native_type

    def _is_beside(self, name: str) -> bool:
        """Return whether a stored scope is another source's, and not from before `scope` was changed."""
        return name != self._name and json.loads(name).keys() == self.scope.keys()


def report_changes(changes: Sequence[SchemaChange], monitor: Monitor) -> None:
    """Log the changes, and add them to the step's outputs."""
    room = MAX_OUTPUT_BYTES
    left_out: Counter[tuple[str, str]] = Counter()
    for change in changes:
        (monitor.warn if change.kind in WARNINGS else monitor.log)(change.message)
        if (room := room - len(json.dumps(asdict(change)))) >= 0:
            monitor.schema_changes.append(asdict(change))
        else:
            left_out[change.kind, change.table] += 1
    for (kind, table), count in left_out.items():
        message = f"The log lists {count:,} more changes of this kind to {table}."
        monitor.schema_changes.append(asdict(SchemaChange(kind, table, "", message)))


def format_option(copy: CopySpec, option: str, value: Mapping[str, str] | Sequence[str] | int | str) -> str:
    """Return an option of one table as it is written in a replicate step, for use in advice."""
    assert copy.replica
    if isinstance(value, Mapping):
        text = "{" + ", ".join(f"{_quote(name)}: {_quote(item)}" for name, item in value.items()) + "}"
    else:
        text = str(value) if isinstance(value, int | str) else f"[{', '.join(map(_quote, value))}]"
    return f"`tables: {{{_quote(copy.replica.options or copy.source.label)}: {{{option}: {text}}}}}`"


def _quote(name: str) -> str:
    """Quote a name where YAML needs it."""
    return name if name.replace(".", "_").isidentifier() else json.dumps(name, ensure_ascii=False)
