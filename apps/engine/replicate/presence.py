"""Reports a replicated table that is new or has gone, and guards a table that its step has never loaded."""

import re
from dataclasses import replace
from typing import Any

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Job, Result
from apps.engine.ledger import Entry, Record

VIEW_NOTE = "from_view"  # on the ledger's record of a load whose source no wildcard would take
# The last part of a table's stream: its name as JSON, and a bracket.
_TABLE_PART = re.compile(r'(?<=[\[ ])"(?:[^"\\]|\\.)*"\]$')


class TablePresence:
    """Follows one load, if it is of a replicated table. `stream` is its name in the ledger."""

    def __init__(self, spec: CopySpec, job: Job, entry: Entry, stream: str, latest: Record | None) -> None:
        self.spec, self.job, self.entry = spec, job, entry
        self.stream, self.latest = stream, latest
        self.state: dict[str, Any] = (latest and latest.state) or {}
        self.copy = stream.removeprefix(f"{job.stream} > ")

    @property
    def was_gone(self) -> bool:
        return bool(self.state.get("gone"))

    def record_gone(self) -> Result:
        """Note that the source has lost the table. Only the first run to find that out warns."""
        message = describe_gone(self.spec)
        if self.was_gone:
            self.job.monitor.log(message)
        else:
            self.job.monitor.warn(message)
            self.entry.extend(self.stream, self.latest, self.state | {"gone": True})
            self._add_change("table_gone", message)
        self._add_outputs(gone=True)
        return self.entry.result

    def conclude(self) -> None:
        """Check and report a load that is about to commit."""
        if not (replica := self.spec.replica):
            return
        source, counts = self.spec.source.table, self.job.monitor.counts
        is_first = self.latest is None
        if replica.is_view:
            self.entry.notes[VIEW_NOTE] = True
        if (
            is_first
            and (counts.updated or counts.deleted)
            and not (replica.may_overwrite or self._has_loaded_copy())
        ):
            raise StepError(
                "table_not_ours",
                f"{self.copy} holds rows that this step has not loaded. Making it equal to {source} would "
                f"change {counts.updated:,} and delete {counts.deleted:,} of them, so they were left as they "
                "are. To take the table over, add `allow_overwrite: true` to the step or the table. To "
                "keep it, give `to` another `schema` or a `prefix`.",
            )
        if self.was_gone or (is_first and replica.is_new):
            message = f"{source} is {'back' if self.was_gone else 'new'}, and is copied to {self.copy}."
            self.job.monitor.log(message)
            self._add_change("table_added", message)

    def _has_loaded_copy(self) -> bool:
        """Return whether the step has loaded the copy from a source of another name, as before a move."""
        streams = self.entry.ledger.list_streams(_TABLE_PART.sub("", self.job.stream))
        return any(stream.endswith(f"] > {self.copy}") for stream in streams)

    def _add_change(self, kind: str, message: str) -> None:
        change = {"kind": kind, "table": self.spec.source.table, "column": "", "message": message}
        self._add_outputs(schema_changes=[change, *self.entry.result.outputs.get("schema_changes", ())])

    def _add_outputs(self, **outputs: Any) -> None:
        self.entry.result = replace(self.entry.result, outputs=self.entry.result.outputs | outputs)


def describe_gone(spec: CopySpec) -> str:
    return (
        f"{spec.source.table} has gone from {spec.source.connection}, has become a view, or is hidden from "
        f"the user. Its copy {spec.target.table} is kept as it is. To stop listing it, drop the copy or name "
        "it in `except`."
    )
