"""The definition of a replicate step, which is run as one copy for each table."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError, model_validator

from apps.engine.columns import fold_name
from apps.engine.definition.base import LocatedError, Name, Names, Spec, StepSpec, Text
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec, Deletes, Replica, SourceSpec
from apps.engine.definition.flow import MAX_PARALLEL, LoopSpec
from apps.engine.definition.log import LogSettings
from apps.engine.definition.table_patterns import MAX_TABLES, Pattern, PatternIndex, Patterns, parse_pattern

# What the step's loop calls a table. No name in a definition can start like this.
ITEM = "-table"
# The `table` of the loop's last item, which applies the source's log to all tables at once.
LOG = "(log)"

TARGET_SYSTEMS = ("postgresql", "mysql", "sqlite", "duckdb")
LOG_SYSTEMS = ("postgresql", "mysql")

Changes = Literal["compare", "cursor", "log"]


class ParentSource(SourceSpec):
    """A PostgreSQL table that is read without the rows of the tables that inherit from it."""


class ReplicateSource(Spec):
    """The tables to replicate."""

    connection: Name
    """The database to read from."""
    tables: Patterns = ("*",)
    """Names or wildcards, such as `public.*`. The schema is optional. A view must be named."""
    except_: Patterns = Field((), alias="except")
    """Names or wildcards to leave out. One without a schema applies in every schema."""

    @model_validator(mode="after")
    def check_tables(self) -> Self:
        if not self.tables:
            raise LocatedError("`tables` is empty. Name some, or remove it to take them all.", "tables")
        return self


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
    """How changes are found: by comparing both sides, by following a `cursor`, or in the source's `log`."""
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
    allow_overwrite: bool = False
    """Let the step's first load of a table change or delete rows that were there before."""
    diagnostics: bool = True
    """False keeps only counts of the rejected rows, and none of their values."""


class ReplicatedTable(ShapeOptions, TableSettings):
    """The options of one table."""

    table: Pattern | None = None
    """The name of its copy, in place of the prefix and its own name. It may have a schema."""
    key: Names = ()
    """The columns that identify a row, in place of the primary key."""

    @property
    def hides_values(self) -> bool:
        """Whether these options may keep some of the source's values out of the target."""
        return bool(self.mask or self.exclude or self.columns or self.where or self.compute or self.constants)


class ReplicateSpec(TableSettings, StepSpec):
    """Keep a copy of each table of a database equal to it."""

    model_config = ConfigDict(serialize_by_alias=True)

    source: ReplicateSource = Field(alias="from")
    """The tables to replicate."""
    target: ReplicateTarget = Field(alias="to")
    """Where the copies go."""
    tables: dict[Pattern, ReplicatedTable] = Field({}, max_length=MAX_TABLES)
    """Options for single tables, by name or wildcard. One without a schema applies in every schema."""
    parallel: int = Field(4, ge=1, le=MAX_PARALLEL)
    """How many tables may load at once."""
    log: LogSettings = LogSettings()
    """With `changes: log`, the slot and publication to use, and a limit on the WAL that the source keeps."""

    @model_validator(mode="before")
    @classmethod
    def check_placement(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if isinstance(data.get("tables"), list | str):
            raise LocatedError("To choose tables, move `tables` inside `from`.", "tables")
        for key in data:
            if key in ReplicatedTable.model_fields and key not in cls.model_fields:
                message = f"`{key}` is an option of one table. Write `tables: {{orders: {{{key}: ...}}}}`."
                raise LocatedError(message, key)
            if side := {"except": "from", "schema": "to", "prefix": "to", "scope": "to"}.get(key):
                raise LocatedError(f"Move `{key}` inside `{side}`.", key)
            if key in LogSettings.model_fields:
                raise LocatedError(f"Move `{key}` inside `log`.", key)
        if isinstance(data.get("log"), bool):
            raise LocatedError("To follow the source's log, write `changes: log`.", "log")
        return data

    @model_validator(mode="after")
    def check_tables(self) -> Self:
        """Check the copy that each table would get, so that no combination of options fails only in a run."""
        if len(set(map(fold_name, self.target.scope))) < len(self.target.scope):
            raise LocatedError("`scope` names a column twice. Name each one once.", "to", "scope")
        self._check_table(ReplicatedTable(), ())
        for name, own in self.tables.items():
            self._check_table(own, ("tables", name))
        self._check_names()
        if self.log.model_fields_set and not self.follows_log:
            message = "`log` applies only with `changes: log`. Add that, or remove `log`."
            raise LocatedError(message, "log")
        return self

    def _check_names(self) -> None:
        """Refuse the clashes of names that show without listing the source."""
        renamed: dict[str, str] = {}
        for name, own in self.tables.items():
            if own.table and (first := renamed.setdefault(own.table.lower(), name)) != name:
                message = f"`{first}` is copied to {own.table} already. Give each copy a name of its own."
                raise LocatedError(message, "tables", name, "table")
        source, target = self.source, self.target
        is_in_place = source.connection == target.connection and not (
            target.schema_ or target.prefix or renamed
        )
        if is_in_place and any("." not in text for text in source.tables):
            raise LocatedError(
                "Each copy would overwrite its own source. Add a `schema` or a `prefix`.", "to"
            )

    def _check_table(self, own: ReplicatedTable, location: tuple[str, ...]) -> None:
        changes, cursor = self._choose_changes(own)
        if changes == "cursor" and not cursor:
            message = "`changes: cursor` needs the column to follow. Add one, as in `cursor: updated_at`."
            raise LocatedError(message, *location, "changes")
        if location:
            is_unused = own.cursor and changes != "cursor"
        else:
            followers = (one for one in self.tables.values() if self._choose_changes(one)[0] == "cursor")
            is_unused = cursor and changes != "cursor" and all(one.cursor for one in followers)
        # With `changes: compare` written out, `cursor` may stay for when the user switches back.
        if is_unused and "changes" not in self.model_fields_set | own.model_fields_set:
            message = "`cursor` is followed only with `changes: cursor`. Add that, or remove `cursor`."
            raise LocatedError(message, *location, "cursor")
        try:
            own.check_masks(
                key=own.key, cursors=cursor if changes == "cursor" else (), scope=self.target.scope
            )
            self._make_copy(own, SourceSpec(connection=self.source.connection, table="source"), "target")
        except LocatedError as error:
            raise LocatedError(str(error), *location, *error.location) from None
        except ValidationError as error:
            raise LocatedError(error.errors()[0]["msg"].removeprefix("Value error, "), *location) from None

    def _choose_changes(self, own: ReplicatedTable) -> tuple[str, tuple[str, ...]]:
        given = own.model_fields_set
        return (own if "changes" in given else self).changes, (own if "cursor" in given else self).cursor

    @property
    def follows_log(self) -> bool:
        return any(
            self._choose_changes(own)[0] == "log" for own in (ReplicatedTable(), *self.tables.values())
        )

    @property
    def log_keys(self) -> tuple[str, ...]:
        """The keys that lead to the first `changes: log`. The step must follow the log."""
        own = (("tables", name) for name, one in self.tables.items() if one.changes == "log")
        return (*(() if self.changes == "log" else next(own)), "changes")

    @property
    def loop(self) -> LoopSpec:
        return LoopSpec.model_construct(
            connection=self.source.connection, name=ITEM, key="table", parallel=self.parallel
        )

    @cached_property
    def _options_index(self) -> PatternIndex:
        return PatternIndex(list(self.tables))

    def find_options(self, schema: str, name: str) -> list[str]:
        """Return the keys of `tables` that match a table. A name in the exact letter case wins."""
        keys = self._options_index.find(schema, name)
        patterns = {key: parse_pattern(key) for key in keys}
        exact = [
            key for key, one in patterns.items() if not one.name.wildcard and one.matches_case(schema, name)
        ]
        return [key for key, one in patterns.items() if not exact or key in exact or one.name.wildcard]

    def make_copy(self, item: Mapping[str, Any]) -> CopySpec:
        """Return the copy of one table. `item` comes from `list_tables`."""
        # The options are looked up again, since a restart may run a newer version with the same items.
        keys = self.find_options(item.get("schema", ""), parse_pattern(item["table"]).name.text)
        own = self.tables[keys[0]] if keys else ReplicatedTable()
        reads = ParentSource if item.get("is_parent") else SourceSpec
        copy = self._make_copy(
            own, reads(connection=self.source.connection, table=item["table"]), item["target"]
        )
        changes, cursor = self._choose_changes(own)
        return copy.as_replica(
            Replica(
                cursor if changes == "cursor" else (),
                follows_log=changes == "log",
                log_state=item.get("log"),
                options=keys[0] if keys else "",
                is_new=bool(item.get("new")),
                is_view=bool(item.get("is_view")),
                is_gone=bool(item.get("gone")),
                may_overwrite=(own if "allow_overwrite" in own.model_fields_set else self).allow_overwrite,
                step=self,
                item=item,
            )
        )

    def _make_copy(self, own: ReplicatedTable, source: SourceSpec, table: str) -> CopySpec:
        shared = CopySpec.model_fields.keys()
        options = self.model_dump(include=shared & TableSettings.model_fields.keys())
        options |= own.model_dump(include=set(shared), exclude_unset=True)
        target = {
            "connection": self.target.connection,
            "table": table,
            "mode": "merge",
            "key": own.key,
            "new_columns": "add",
            "scope": self.target.scope,
        }
        return CopySpec.model_validate({"from": source, "to": target, **options})

    @property
    def needs_mask_key(self) -> bool:
        return any(own.needs_mask_key for own in self.tables.values())

    @property
    def connections(self) -> set[str]:
        return {self.source.connection, self.target.connection}

    @property
    def target_connection(self) -> str | None:
        return self.target.connection
