"""Reloads the rows that an earlier attempt rejected, where that cannot duplicate or revert a row."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa

from apps.engine.columns import Batch, Column, Reject, find_name
from apps.engine.connectors.base import BATCH_BYTES, BATCH_ROWS
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Reload
from apps.engine.ledger import Record
from apps.engine.load.rejects import refuse_reload
from apps.engine.transform.reader import WITHHELD

# Rows that a reader rejects with these codes are not data, or are still in their file's own formats.
UNPARSED = {"ragged_row", "repeated_header", "totals_row", "cell_error", "repeated_key", "stray_bytes"}


def check_history(history: Sequence[Record], spec: CopySpec, reload: Reload) -> None:
    if spec.target.mode == "replace":
        raise refuse_reload("A replace would keep only them. Run the step again.")
    if not history:
        raise refuse_reload("Their attempt committed nothing to this target. Run the step again.")
    undone = {record.summary["undid"] for record in history if "undid" in record.summary}
    if history[0].summary.get("kept_for") in undone:
        raise refuse_reload("Their run has been undone, so the source will bring them again.")
    # A load and its undo together changed nothing.
    later = [
        record.summary
        for record in history[1:]
        if "undid" not in record.summary and record.summary.get("kept_for") not in undone
    ]
    if any(summary.get("reloaded") == str(reload.claim) for summary in later):
        raise refuse_reload("That has been done once already.")
    if any(summary.get("write") in ("reset", "watermark") for summary in later):
        raise refuse_reload("The watermark has been reset or set since, so the source will bring them again.")
    for summary in later:
        changed = summary["counts"]["received"] or summary["counts"]["deleted"]
        if changed and spec.target.mode == "merge":
            raise refuse_reload(
                "A later load may have brought newer versions. Use Set Range or Reset to read them."
            )
        if changed and summary.get("write") != "reload" and not summary.get("only_new"):
            raise refuse_reload("A later load read the same part of the source, and may have brought them.")
    if history[0].summary.get("write") == "range" and spec.target.mode == "append" and later:
        raise refuse_reload("They came from a range, which a later load may have covered.")


class RejectedRows:
    """Reads rejected rows, with every column as text. A row that was never parsed stays rejected.

    If the step needs a value that was withheld, the rows are looked up in the source by their other values.
    """

    key: Sequence[str] = ()

    def __init__(
        self, reload: Reload, expected: int, spec: CopySpec, read_source: Callable[[], Reader]
    ) -> None:
        self.reload, self.spec, self.read_source = reload, spec, read_source
        self.names: Sequence[str] = []
        self.withheld: set[str] = set()
        count = 0
        for count, reject in enumerate(reload.read(), 1):  # noqa: B007
            if not self.names and _was_parsed(reject):
                self.names = list(reject.row)
                self.withheld = {name for name, value in reject.row.items() if value == WITHHELD}
        if not count or count != expected:
            raise refuse_reload(f"That attempt rejected {expected:,}, and {count:,} are kept.")
        if not self.names:
            raise refuse_reload("They could not be read into columns. Fix the source.")
        self.chosen = list(self.names)
        self.source: Reader | None = None

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = list(wanted)
        if self.withheld.isdisjoint(wanted):
            return [Column(name) for name in wanted]
        spec = self.spec
        column = spec.incremental.column if spec.incremental and spec.target.mode == "append" else None
        if column and find_name(column, self.names) in self.withheld:
            raise self._refuse_lookup(f"without {column} a later version of a row would pass for it")
        try:
            self.source = self.read_source()
        except StepError as error:
            raise self._refuse_lookup(f"the source cannot be read again ({error.code})") from None
        if not set(wanted) <= set(self.source.names):
            raise self._refuse_lookup("the source's columns have changed")
        return self.source.select(wanted)

    def batches(self) -> Iterator[Batch]:
        return self._look_up(self.source) if self.source else self._read_kept()

    def _look_up(self, source: Reader) -> Iterator[Batch]:
        shown = [name for name in self.chosen if name not in self.withheld]
        sought: Counter[tuple[object, ...]] = Counter()
        for batch in self._read_kept():
            sought.update(_identify(batch, shown))
            yield Batch(batch.data[:0], batch.lines[:0], batch.file, batch.rejects)
        found: Counter[tuple[object, ...]] = Counter()
        for batch in source.batches():
            rows = list(_identify(batch, shown))
            found.update(row for row in rows if row in sought)
            kept = batch.filter(pa.array([row in sought for row in rows], pa.bool_()))
            yield Batch(kept.data, kept.lines, kept.file)
        if missing := (sought - found).total():
            raise self._refuse_lookup(f"the source no longer has {missing:,} of them as they were")
        if found != sought:
            raise self._refuse_lookup("their other columns do not tell them from rows that were loaded")

    def _refuse_lookup(self, why: str) -> StepError:
        needed = ", ".join(name for name in self.chosen if name in self.withheld)
        return refuse_reload(
            f"The step needs {needed}, which is not kept with them, and {why}. "
            "Load them from the source with Set Range or Reset."
        )

    def _read_kept(self) -> Iterator[Batch]:
        held: list[Reject] = []
        size = 0
        for reject in self.reload.read():
            if held and (reject.file != held[0].file or size >= BATCH_BYTES or len(held) >= BATCH_ROWS):
                yield self._gather(held)
                held, size = [], 0
            held.append(reject)
            size += sum(len(value or "") for value in (reject.value, *reject.row.values()))
        yield self._gather(held)

    def _gather(self, rejects: Sequence[Reject]) -> Batch:
        names = set(self.names)
        rows: list[Reject] = []
        unread: list[Reject] = []
        for reject in rejects:
            (rows if _was_parsed(reject) and reject.row.keys() == names else unread).append(reject)
        arrays = [pa.array([reject.row[name] for reject in rows], pa.string()) for name in self.chosen]
        lines = pa.array([reject.line or 0 for reject in rows], pa.int64())
        return Batch(pa.record_batch(arrays, self.chosen), lines, rejects[0].file, tuple(unread))


def _identify(batch: Batch, names: Sequence[str]) -> Iterator[tuple[object, ...]]:
    """Return what identifies each row: its values and, for a file, its path and line."""
    lines = batch.lines.to_pylist() if batch.file else [0] * len(batch.lines)
    columns = [batch.data[name].to_pylist() for name in names]
    return ((batch.file, *row) for row in zip(lines, *columns, strict=True))


def _was_parsed(reject: Reject) -> bool:
    return bool(reject.row) and reject.code not in UNPARSED and "`decimal_mark`" not in reject.reason
