"""Counts the differences that verify finds in one table, and keeps samples of them."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Reject
from apps.engine.transform.reader import WITHHELD

REAL_PROBLEMS = ("missing", "extra", "different")
PROBLEMS = (*REAL_PROBLEMS, "rejected", "changed_since", "kept")
MAX_SAMPLES = 10  # of each problem
MAX_SAMPLE_COLUMNS = 20
MAX_VALUE_LENGTH = 200
# How much of the text that two long values share is shown before their first difference.
CONTEXT_LENGTH = 20


@dataclass
class Report:
    key: Sequence[str] = ()  # the columns that name a row in a sample
    masked: Collection[str] = ()
    sampled: Collection[str] = PROBLEMS  # the problems of which samples are kept
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    columns: Counter[str] = field(default_factory=Counter)  # for each, the different rows in which it differs
    samples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def real(self) -> int:
        return sum(self.counts[problem] for problem in REAL_PROBLEMS)

    def add(self, problem: str, source: pa.RecordBatch | None, target: pa.RecordBatch | None) -> None:
        """Count rows that one side has, or pairs of rows. They have only the columns that are compared."""
        rows = target if source is None else source
        assert rows is not None
        self.counts[problem] += len(rows)
        if problem == "different":
            assert target is not None
            self.columns += {name: _count_unequal(rows[name], target[name]) for name in rows.schema.names}
        for place in range(min(len(rows), self._count_room(problem))):
            ours, theirs = ({} if side is None else _read_row(side, place) for side in (source, target))
            row = ours or theirs
            if ours and theirs:
                names = [name for name in row if ours[name] != theirs[name]]
            else:
                names = [] if self.key else list(row)
            values = {name: (ours.get(name), theirs.get(name)) for name in names}
            self._keep(problem, row, values)

    def add_rejects(
        self, rejects: Sequence[Reject], redact: Callable[[Reject], Reject], origins: Mapping[str, str]
    ) -> None:
        """Count rejected rows. `origins` has the source's column for each of the target's."""
        self.counts["rejected"] += len(rejects)
        for reject in map(redact, rejects[: self._count_room("rejected")]):
            row = {name: reject.row[origin] for name, origin in origins.items() if origin in reject.row}
            self._keep("rejected", row, {reject.column: (reject.value, None)} if reject.column else {})

    def _count_room(self, problem: str) -> int:
        return MAX_SAMPLES - len(self.samples.get(problem, ())) if problem in self.sampled else 0

    def _keep(
        self, problem: str, row: Mapping[str, str | None], values: Mapping[str, tuple[str | None, str | None]]
    ) -> None:
        key = {name: self._show(name, row[name])[0] for name in self.key if name in row}
        columns = {name: self._show(name, *values[name]) for name in list(values)[:MAX_SAMPLE_COLUMNS]}
        self.samples.setdefault(problem, []).append({"key": key, "problem": problem, "columns": columns})

    def _show(self, name: str, *values: str | None) -> list[str | None]:
        """Return values as a sample shows them. Long ones are cut around their first difference."""
        if name in self.masked:
            # The target may still hold the clear value, as when the mask was added after the last load.
            return [value and WITHHELD for value in values]
        texts = [value for value in values if value is not None]
        start = 0
        if len(texts) > 1 and max(map(len, texts)) > MAX_VALUE_LENGTH:
            shared = next(
                (at for at, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), None
            )
            start = max(0, (min(map(len, texts)) if shared is None else shared) - CONTEXT_LENGTH)
        return [value and _cut(value, start) for value in values]

    def to_output(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            **{problem: self.counts[problem] for problem in PROBLEMS},
            "is_equal": not self.counts.total(),
            "columns": dict(self.columns.most_common()),
            "samples": [sample for problem in PROBLEMS for sample in self.samples.get(problem, ())],
        }


def _read_row(rows: pa.RecordBatch, place: int) -> dict[str, str | None]:
    row: dict[str, str | None] = rows.slice(place, 1).to_pylist()[0]
    return row


def _count_unequal(ours: pa.StringArray, theirs: pa.StringArray) -> int:
    unequal = pc.coalesce(pc.not_equal(ours, theirs), pc.xor(ours.is_null(), theirs.is_null()))
    return int(unequal.true_count)


def _cut(value: str, start: int) -> str:
    text = "…" + value[start : start + MAX_VALUE_LENGTH] if start else value
    return text if len(text) <= MAX_VALUE_LENGTH else text[: MAX_VALUE_LENGTH - 1] + "…"
