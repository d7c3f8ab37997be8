"""Remembers the cursor values of rejected rows, so that the next run reads those rows again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from apps.engine.columns import Reject, find_name
from apps.engine.job import Job
from apps.engine.transform.reader import WITHHELD

MAX_VALUES = 1_000


class Retries:
    def __init__(self, column: str, state: Mapping[str, Any]) -> None:
        self.column = column
        # None where there were too many, or a rejected row did not show its cursor.
        self._earlier: list[str | None] | None = state.get("rejected", [])
        self._values: set[str | None] | None = set()

    @property
    def knows_earlier(self) -> bool:
        return self._earlier is not None

    @property
    def earlier(self) -> pa.StringArray:
        """The cursor values of the rows that the last run rejected."""
        return pa.array(self._earlier or [], pa.string())

    def watch(self, job: Job) -> Job:
        """Return the job, with its rejected rows passing through here."""

        def keep(rejects: Sequence[Reject]) -> None:
            self._note(rejects)
            job.keep_rejects(rejects)

        return replace(job, keep_rejects=keep)

    def conclude(self) -> dict[str, Any]:
        """Return what to add to the stream's state."""
        if self._values is None:
            return {"rejected": None}
        return {"rejected": sorted(self._values, key=str)} if self._values else {}

    def _note(self, rejects: Sequence[Reject]) -> None:
        for reject in rejects:
            if self._values is None:
                return
            name = find_name(self.column, list(reject.row))
            if name is None or reject.row[name] == WITHHELD or len(self._values) >= MAX_VALUES:
                self._values = None
            else:
                self._values.add(reject.row[name])
