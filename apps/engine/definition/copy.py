"""The definition of a copy step."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.definition.base import Name, Names, StepSpec, Text
from apps.engine.definition.change_choices import WatermarkChoices
from apps.engine.definition.children import (
    EACH,
    MAX_CHILDREN,
    ChildSpec,
    check_children,
    cut_at_array,
    find_mask_around,
)
from apps.engine.definition.columns import ShapeOptions, TableOptions
from apps.engine.definition.files import SEPARATOR, FileOptions, FileTargetOptions, ReadHints
from apps.engine.definition.incremental import IncrementalSpec
from apps.engine.definition.pagination import PagingSpec
from apps.engine.definition.parent import (
    ParentSpec,
    check_cursor,
    check_references,
)
from apps.engine.definition.singer import StreamOptions

if TYPE_CHECKING:
    from apps.engine.definition.replicate import ReplicateSpec

Deletes = Literal["remove", "mark", "keep"]
DELETED_AT = "_deleted_at"


@dataclass(frozen=True)
class Replica:
    """Marks a copy as one table of a replicate step."""

    cursor: tuple[str, ...] = ()  # the columns to follow, if changes are not to be found by comparing
    follows_log: bool = False
    # For the load to store: the log's `address`, the table's `shape`, and for a first load its `position`.
    log_state: Mapping[str, Any] | None = None
    options: str = ""  # the table's key under the step's `tables`, if it has one
    is_new: bool = False  # the table has appeared since the step's first load
    is_gone: bool = False  # the source has lost the table
    is_view: bool = False  # no wildcard would take the source, so the step names it
    may_overwrite: bool = False  # the first load may change rows that are in the target already
    # What the copy was made from, by which verify finds the step's place in the source's log.
    step: "ReplicateSpec | None" = field(default=None, compare=False, repr=False)
    item: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)


class SourceSpec(StreamOptions, ArrivalOptions, FileOptions):
    """Where the rows come from: a table, a query, files or a tap's stream."""

    connection: Name
    """The connection to read from."""
    table: Text | None = None
    """A table or view, such as `orders` or `sales.orders`."""
    query: Text | None = None
    """One SELECT statement. It runs read-only."""
    path: Text | None = None
    """A file in the connection's folder, or a wildcard such as `orders-*.csv`, or a web service's path."""
    http: PagingSpec | None = None
    """How to ask a web service for the pages of that path."""
    parent: ParentSpec | None = None
    """The records for each of which the request is sent, as for the path `orders/{id}/items`."""

    @model_validator(mode="after")
    def check_one_source(self) -> Self:
        given = [name for name in ("table", "query", "path", "stream") if getattr(self, name) is not None]
        if not given:
            raise ValueError("Say what to read: add `table`, `query` or `path`, or a tap's `stream`.")
        if len(given) > 1:
            raise ValueError(f"A copy has one source. Keep only one of `{'` and `'.join(given)}`.")
        if (self.http or self.parent) and self.path is None:
            raise ValueError(f"`{'http' if self.http else 'parent'}` goes with the `path` of a web service.")
        if self.parent:
            check_references(self.path or "", self.http)
        if (self.fields or self.parent_streams) and self.stream is None:
            raise ValueError(
                "`fields` and `parent_streams` go with the `stream` of a tap. For others, use `columns`."
            )
        for option, info in (FileOptions.model_fields | ArrivalOptions.model_fields).items():
            applies = self.path is not None or (option == "flatten" and self.stream is not None)
            if not applies and getattr(self, option) != info.get_default(call_default_factory=True):
                raise ValueError(f"`{option}` applies only to files. Remove it, or read from a `path`.")
        return self

    @property
    def since_parameter(self) -> str | None:
        own = self.http.since_parameter if self.http else None
        return own or (self.parent.since_parameter if self.parent else None)

    @property
    def label(self) -> str:
        return self.path or self.table or self.stream or "the query"


class TargetSpec(TableOptions, FileTargetOptions):
    """Where the rows go."""

    connection: Name
    """The connection to write to."""
    table: Text | None = None
    """The table, such as `orders` or `sales.orders`. It is created if it is missing."""
    path: Text | None = None
    """A file in the connection's folder, in the place of a table."""
    mode: Literal["append", "merge", "replace"] = "append"
    """`append` adds rows, `merge` adds or updates them by key, and `replace` deletes the old rows first."""
    key: Names = ()
    """The columns that identify a row. Without it, a merge uses the primary key."""

    @model_validator(mode="after")
    def check_one_target(self) -> Self:
        if (self.table is None) == (self.path is None):
            raise ValueError("Say where to write: give either a `table` or a `path`.")
        self.check_file_target(self.path, self.mode)
        for option, info in TableOptions.model_fields.items():
            if self.path and getattr(self, option) != info.get_default(call_default_factory=True):
                raise ValueError(f"`{option}` applies only to tables. Remove it, or write to a `table`.")
        return self

    @model_validator(mode="after")
    def check_key(self) -> Self:
        if len({fold_name(name) for name in self.key}) < len(self.key):
            raise ValueError("`key` names a column twice. Name each one once.")
        if self.key and "mode" not in self.model_fields_set:
            raise ValueError(
                "`key` is given without a `mode`. Add `mode: merge` to update rows by that key, "
                "or `mode: append` only to add rows."
            )
        return self


class CopySpec(ShapeOptions, StepSpec):
    """Copy rows into a table, in one transaction."""

    model_config = ConfigDict(serialize_by_alias=True)

    source: SourceSpec = Field(alias="from")
    """Where the rows come from."""
    target: TargetSpec = Field(alias="to")
    """Where the rows go."""
    children: tuple[ChildSpec, ...] = Field((), max_length=MAX_CHILDREN)
    """The records' arrays to load into tables of their own, in the same transaction."""
    incremental: IncrementalSpec | None = None
    """Read only what is new. Without it, every run reads all rows."""
    max_error_percent: float = Field(default=0, ge=0, le=100)
    """The share of rows that may be rejected. Past it, the step fails and loads nothing."""
    deletes: Deletes = "keep"
    """Whether a merge removes a row that its source has lost, marks it in `_deleted_at`, or keeps it."""
    max_delete_percent: float = Field(default=50, ge=0, le=100)
    """The share of a table of over 100 rows that `deletes` may take in one run. Past it, the step fails."""
    allow_empty: bool = False
    """Let a replace empty its table when the source has no rows."""
    allow_filtered: bool = False
    """Let a replace or deletions go on when row-level security has begun to hide rows of the source."""
    # Not a key of a definition: the portal adds it to a run's copy.
    _choices: WatermarkChoices | None = PrivateAttr(None)
    _replica: Replica | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def check_placement(cls, data: Any) -> Any:
        for option in ("mode", "key"):
            if isinstance(data, dict) and option in data:
                raise ValueError(f"`{option}` describes the target. Move it inside `to`.")
        target = data.get("to") if isinstance(data, dict) else None
        for option in ("deletes", "max_delete_percent"):
            if isinstance(target, dict) and option in target:
                raise ValueError(f"`{option}` is a key of the copy. Move it out of `to`, to stand beside it.")
        return data

    @model_validator(mode="after")
    def check_deletes(self) -> Self:
        if self.deletes == "keep":
            return self
        option = f"`deletes: {self.deletes}`"
        if self.target.path is not None:
            raise ValueError(f"{option} needs a `table` to write to. For a file, use `mode: replace`.")
        if self.target.mode == "replace":
            raise ValueError(f"A replace deletes all old rows. Remove {option}, or use `mode: merge`.")
        if self.target.mode == "append":
            raise ValueError(f"{option} finds rows by their key. Add `mode: merge` to `to`.")
        if self.incremental and self.source.path is not None:
            raise ValueError(
                f"{option} needs all of the source's rows, and `incremental` reads only the new ones from "
                "files or a web service. Remove one of the two."
            )
        return self

    @model_validator(mode="after")
    def check_incremental(self) -> Self:
        if self.source.since_parameter and not self.takes_range:
            raise ValueError("`since_parameter` needs `incremental` with a `column`.")
        if not (incremental := self.incremental):
            return self
        if self.target.mode == "replace":
            raise ValueError(
                "An incremental replace would keep only the newest rows. "
                "Use `mode: merge` or `mode: append`, or remove `incremental`."
            )
        if incremental.state != (self.source.stream is not None):
            raise ValueError(
                "`state` needs the `stream` of a Singer tap. For other sources, use `column`."
                if incremental.state
                else "A tap keeps its own place. Use `incremental: {state: true}`."
            )
        if incremental.state and self.target.mode == "append" and not incremental.allow_repeats:
            raise ValueError(
                "A tap may send again the rows at its bookmark, and an append would double them. Use "
                "`mode: merge`. If the target may hold repeats, add `allow_repeats: true` to `incremental`."
            )
        if incremental.files and self.source.path is None:
            raise ValueError("`files` needs a `path` to read. For a table or a query, use `column`.")
        if self.source.path and (incremental.runs or incremental.deletions):
            raise ValueError("`runs` and `deletions` need a database as the source.")
        if incremental.deletions and self.target.mode != "merge":
            raise ValueError("`deletions` finds rows by their key. Use `mode: merge`.")
        return self

    @model_validator(mode="after")
    def check_scope(self) -> Self:
        taken = set(map(fold_name, (*self.rename.values(), *self.constants, *self.compute, *self.stamps)))
        for name in self.target.scope:
            if fold_name(name) in taken:
                raise ValueError(f"Column `{name}` is given twice. `scope` adds it, so remove the other.")
            taken.add(fold_name(name))
        return self

    @model_validator(mode="after")
    def check_masked(self) -> Self:
        cursor = self.incremental and (self.incremental.column or self.incremental.replication_key)
        cursors = [cursor] if cursor else []
        self.check_masks(key=self.target.key, cursors=cursors, scope=self.target.scope)
        return self

    @model_validator(mode="after")
    def check_nested(self) -> Self:
        check_cursor(self)
        if self.children:
            check_children(self)
            self.source._hints = ReadHints(whole=frozenset(cut_at_array(one.keys) for one in self.children))
        return self

    def make_child(self, child: ChildSpec) -> "CopySpec":
        """Return the copy that fills a child table. It replaces only the rows of the parents in hand."""
        added, start = child.list_added(self.parent_key), (*child.keys, EACH)
        below = [one.keys[len(start) :] for one in self.children if one.keys[: len(start)] == start]
        flatten = self.source.flatten is True if child.flatten is None else child.flatten
        source = self.source.model_copy(update={"flatten": flatten, "path": f"`{child.array}`"})
        shape = {name: getattr(child, name) for name in ShapeOptions.model_fields}
        if child.columns:
            shape["columns"] = (*added, *(one for one in child.columns if fold_name(one) not in added))
        else:
            shape["exclude"] = (*child.exclude, *(SEPARATOR.join(keys) for keys in below if EACH not in keys))
        key = tuple(map(child.rename_column, added))
        return CopySpec.model_construct(
            source=source.with_hints(whole=frozenset(map(cut_at_array, below)), known=()),
            target=self.target.model_copy(update={"table": child.table, "mode": "replace", "key": key}),
            max_error_percent=self.max_error_percent,
            max_delete_percent=100,
            allow_empty=True,
            **shape,
        ).with_scope_columns()

    def find_mask(self, column: str) -> str | None:
        """A mask on an object also covers the columns that `flatten` makes of it."""
        if self.source.flatten:
            return find_mask_around(self, column.split(SEPARATOR))
        return super().find_mask(column)

    @property
    def parent_key(self) -> list[str]:
        scope = set(map(fold_name, self.target.scope))
        return [name for name in self.target.key if fold_name(name) not in scope]

    @property
    def tables(self) -> list[str]:
        """The target table, then the child tables."""
        return [self.target.table, *(child.table for child in self.children)] if self.target.table else []

    @property
    def needs_mask_key(self) -> bool:
        return super().needs_mask_key or any(child.needs_mask_key for child in self.children)

    def with_hints(self, **changes: Any) -> Self:
        return self.model_copy(update={"source": self.source.with_hints(**changes)})

    def with_scope_columns(self) -> Self:
        """Return the copy with its scope among its constants, which is how rows get those columns."""
        return self.model_copy(update={"constants": self.constants | self.target.scope})

    def with_choices(self, choices: WatermarkChoices) -> Self:
        copy = self.model_copy()
        copy._choices = choices
        return copy

    def as_replica(self, replica: Replica) -> Self:
        copy = self.model_copy()
        copy._replica = replica
        return copy

    def explain_unverifiable(self) -> str:
        """Return why the target cannot be compared with the source, or "" if it can."""
        if self.source.path is not None:
            return "It reads files or a web service, which need not hold the rows that it has loaded."
        if self.source.stream is not None:
            return "It reads a Singer tap, which cannot be asked for single rows, and need not send all."
        if self.target.table is None:
            return "It writes files, and only a table can be compared with its source."
        if self.target.mode == "append":
            return "It appends, so its table is not meant to equal its source."
        if self.incremental and self.incremental.drained:
            return "Its table is `drained`, so it is not meant to equal its source."
        return ""

    @property
    def replica(self) -> Replica | None:
        return self._replica

    @property
    def choices(self) -> WatermarkChoices | None:
        return self._choices

    @property
    def takes_range(self) -> bool:
        return bool(self.incremental and self.incremental.column)

    @property
    def connections(self) -> set[str]:
        return {self.source.connection, self.target.connection}

    @property
    def target_connection(self) -> str | None:
        return self.target.connection
