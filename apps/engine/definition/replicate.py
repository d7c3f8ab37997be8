"""The definition of a replicate step, which is run as one copy for each table."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field

from apps.engine.definition.base import Name, Names, Spec, StepSpec, Text
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec, Deletes, Replica
from apps.engine.definition.flow import MAX_PARALLEL, LoopSpec

# What the step's loop calls a table. No name in a definition can start like this.
ITEM = "-table"

Changes = Literal["compare", "cursor"]


class ReplicateSource(Spec):
    """The tables to replicate."""

    connection: Name
    """The database to read from."""
    tables: Names = ("*",)
    """Names or wildcards, such as `public.*`. The schema is optional. A view must be named."""
    except_: Names = Field((), alias="except")
    """Names or wildcards to leave out."""


class ReplicateTarget(Spec):
    """Where the copies go."""

    connection: Name
    """The database to write to."""
    schema_: Text | None = Field(None, alias="schema")
    """The schema of the copies. It is created if it is missing."""
    prefix: str = ""
    """Text to put before each table's name."""
    scope: dict[Text, Text] = {}
    """Columns and values that mark this step's share of each table. It changes no other row."""


class TableSettings(Spec):
    """The keys that the step sets for all its tables, and that a table may set for itself."""

    changes: Changes = "compare"
    """How changes are found: `compare` reads both sides, and `cursor` reads only what is new."""
    cursor: Names = ()
    """The columns that grow when a row changes. A table follows the first that it has."""
    deletes: Deletes = "remove"
    """Whether a row that the source has lost is removed, marked in `_deleted_at`, or kept."""
    max_delete_percent: float = Field(50, ge=0, le=100)
    """The share of a table of over 100 rows that one run may delete. Past it, the table fails."""
    max_error_percent: float = Field(0, ge=0, le=100)
    """The share of a table's rows that may be rejected. Past it, the table fails and loads nothing."""
    allow_filtered: bool = False
    """Let deletions go on when row-level security has begun to hide rows of the source."""


class ReplicatedTable(ShapeOptions, TableSettings):
    """The options of one table."""

    table: Text | None = None
    """The name of its copy, in place of its own."""
    key: Names = ()
    """The columns that identify a row, in place of the primary key."""


class ReplicateSpec(TableSettings, StepSpec):
    """Keep a copy of each table of a database equal to it."""

    model_config = ConfigDict(serialize_by_alias=True)

    source: ReplicateSource = Field(alias="from")
    """The tables to replicate."""
    target: ReplicateTarget = Field(alias="to")
    """Where the copies go."""
    tables: dict[Text, ReplicatedTable] = {}
    """Options for single tables, by name."""
    parallel: int = Field(4, ge=1, le=MAX_PARALLEL)
    """How many tables may load at once."""

    @property
    def loop(self) -> LoopSpec:
        return LoopSpec.model_construct(
            connection=self.source.connection, name=ITEM, key="table", parallel=self.parallel
        )

    def make_copy(self, item: Mapping[str, Any]) -> CopySpec:
        """Return the copy of one table. `item` comes from `list_tables`."""
        own = self.tables.get(item.get("options", "")) or ReplicatedTable()
        options = self.model_dump(include=set(TableSettings.model_fields))
        options |= own.model_dump(exclude_unset=True, exclude={"table", "key"})
        changes, cursor = options.pop("changes"), options.pop("cursor")
        target = {
            "connection": self.target.connection,
            "table": item["target"],
            "mode": "merge",
            "key": own.key,
            "new_columns": "add",
            "scope": self.target.scope,
        }
        source = {"connection": self.source.connection, "table": item["table"]}
        copy = CopySpec.model_validate({"from": source, "to": target, **options})
        return copy.as_replica(Replica(tuple(cursor) if changes == "cursor" else ()))

    @property
    def connections(self) -> set[str]:
        return {self.source.connection, self.target.connection}

    @property
    def target_connection(self) -> str | None:
        return self.target.connection
