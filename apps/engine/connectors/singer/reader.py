"""Reads a stream's spooled records as typed columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind
from apps.engine.connectors.singer.records import RecordSpool
from apps.engine.connectors.singer.repeats import Repeats
from apps.engine.connectors.singer.types import FieldType
from apps.engine.monitor import Monitor
from apps.engine.values.arrays import keep
from apps.engine.values.casts import Cast, cast
from apps.engine.values.row_errors import RowErrors

DELETED_AT = "_sdc_deleted_at"


@dataclass
class StreamReader:
    records: RecordSpool
    types: Mapping[str, FieldType]
    key: Sequence[str]
    monitor: Monitor
    repeats: Repeats | None = None  # if set, only the last record of each key is read
    deleted: bool | None = None  # if set, only the records that are deletions are read, or only the others
    decimal: Column | None = None  # what the target makes of a decimal that states no size
    _columns: list[Column] = field(default_factory=list)

    @property
    def names(self) -> Sequence[str]:
        return list(self.types)

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        wider = self._widen(name for name, target in wanted.items() if target is None)
        self._columns = [wider.get(name) or self._choose(name, target) for name, target in wanted.items()]
        return list(self._columns)

    def _choose(self, name: str, target: Column | None) -> Column:
        """Return the schema's type, unless the target takes more, as it does with a `cast`."""
        column = self.types[name].column
        if target is None:
            return column
        if target.kind is Kind.TEXT and column.kind is not Kind.JSON:
            return replace(column, kind=Kind.TEXT, precision=None, scale=None)
        if target.kind in (Kind.DECIMAL, Kind.FLOAT) and column.kind in (Kind.INTEGER, Kind.DECIMAL):
            return replace(column, kind=target.kind, precision=None, scale=None)
        return column

    def _widen(self, names: Iterable[str]) -> dict[str, Column]:
        """Return the wider type of each field in which some value fits only that."""
        waiting = {name: wider for name in names if (wider := self.types[name].wider)}
        found = {}
        for batch in self.records.read(list(waiting.values())) if waiting else ():
            self.monitor.check()
            for name, wider in list(waiting.items()):
                values, usual = batch.data[name], self.types[name].column
                if usual.kind is Kind.DECIMAL and self.decimal:
                    usual = self.decimal
                bad = _convert(values, usual).problems
                if bad and bad.keys() - _convert(values, wider).problems.keys():
                    found[name] = waiting.pop(name)
        return found

    def batches(self) -> Iterator[Batch]:
        names = [column.name for column in self._columns]
        reads_mark = self.deleted is not None and DELETED_AT not in names
        for batch in self.records.read([*self._columns, *[Column(DELETED_AT)] * reads_mark]):
            self.monitor.check()
            batch = self._sift(batch)
            batch, faults, arrays = replace(batch, data=batch.data.select(names)), RowErrors(), []
            for column, values in zip(self._columns, batch.data.columns, strict=True):
                converted = _convert(values, column)
                faults.note(column.name, converted.problems, values)
                arrays.append(converted.values)
            data = pa.record_batch(arrays, names) if names else batch.data
            yield replace(faults.remove(replace(batch, data=data, original=batch.data)), original=None)

    def _sift(self, batch: Batch) -> Batch:
        kept = batch.filter(self.repeats.mark_newest(batch.lines)) if self.repeats else batch
        if self.deleted is not None:
            is_deleted = pc.not_equal(kept.data[DELETED_AT], "").fill_null(False)
            kept = kept.filter(is_deleted if self.deleted else pc.invert(is_deleted))
        # The reader of the other records reports those that cannot be read.
        rejects = () if self.deleted else batch.rejects
        return replace(kept, rejects=rejects, skipped=batch.skipped + len(batch.lines) - len(kept.lines))


def _convert(values: pa.StringArray, column: Column) -> Cast:
    """Check values against their column. Text is as it was written, so only NaN can make JSON invalid."""
    if column.kind is Kind.TEXT or (
        column.kind is Kind.JSON and not pc.match_substring_regex(values, "NaN|Infinity").true_count
    ):
        return Cast(values, {})
    return cast(keep(values, pc.not_equal(values, "")), Column(column.name), column)
