"""The keys that make a copy read only what is new."""

from typing import Literal, Self

from pydantic import model_validator

from apps.engine.definition.base import Spec, Text
from apps.engine.definition.durations import Lookback


class FeedSpec(Spec):
    """A second table or query in the source's connection, with a watermark of its own."""

    table: Text | None = None
    """A table or view."""
    query: Text | None = None
    """One SELECT statement."""
    column: Text
    """Its cursor: a time, number or row version that grows."""
    lookback: Lookback | None = None
    """How far below its watermark to look again."""

    @model_validator(mode="after")
    def check_one_source(self) -> Self:
        if (self.table is None) == (self.query is None):
            raise ValueError("Give either a `table` or a `query`.")
        return self


class DeletionsSpec(FeedSpec):
    """The rows that were deleted at the source."""

    key: tuple[Text, ...] | Text = ()
    """Its columns that hold the deleted key, in the key's order, if they are not named as the key is."""


class IncrementalSpec(Spec):
    """Read only what is new: by a cursor column, by run id, file by file, or from a tap's state."""

    column: Text | None = None
    """The cursor: a time, number or row version that grows. With `runs`, the column that holds the run id."""
    lookback: Lookback | None = None
    """How far below the watermark to look again for late rows. By default 10m, or 1000 for numbers."""
    runs: FeedSpec | None = None
    """The table of finished runs, and its id column. The rows of each new run are loaded."""
    files: bool = False
    """Load each new or changed file once."""
    changed_files: Literal["fail", "load", "new_rows", "skip"] | None = None
    """What to do when a loaded file has changed. By default a merge loads it and an append fails."""
    drained: bool = False
    """True if something empties the target on purpose. Otherwise an emptied target stops the step."""
    deletions: DeletionsSpec | None = None
    """A table or query that lists deleted keys. They are deleted from the target too."""
    state: bool = False
    """Give a Singer tap the state that it sent last, so that it resumes there."""
    replication_key: Text | None = None
    """With `state`, the field that the tap is to follow, if its catalog names none."""
    allow_repeats: bool = False
    """With `state`, allow an append, though the tap may send some rows again."""

    @model_validator(mode="after")
    def check_state(self) -> Self:
        if self.state and (self.column or self.lookback or self.runs or self.files or self.deletions):
            raise ValueError(
                "With `state`, the tap finds what is new. Remove `column`, `lookback`, `runs`, `files` and "
                "`deletions`. To name the field that it follows, use `replication_key`."
            )
        if not self.state and (self.replication_key or self.allow_repeats):
            raise ValueError("`replication_key` and `allow_repeats` need `state: true`.")
        return self

    @model_validator(mode="after")
    def check_one_way(self) -> Self:
        if self.files and (self.column or self.lookback or self.runs or self.deletions):
            raise ValueError(
                "`files` takes whole files. Remove `column`, `lookback`, `runs` and `deletions`."
            )
        if not (self.files or self.column or self.state):
            raise ValueError("Say what is new: add `column`, or `files: true`, or for a tap `state: true`.")
        if self.changed_files and not self.files:
            raise ValueError("`changed_files` needs `files: true`.")
        if self.runs and self.lookback:
            raise ValueError("Runs are found in the run table. Move `lookback` inside `runs`.")
        return self
