"""Works out the keys of rejected rows, so that their earlier versions in the target are left alone."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Reject
from apps.engine.connectors.database import Database
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader
from apps.engine.values.casts import cast
from apps.engine.values.row_errors import RowErrors
from apps.engine.values.rules import Problem

UNREADABLE = Problem("unreadable_key", "The key cannot be read.")


def narrow_to_key(plan: Plan) -> Plan:
    """Return the plan without the columns outside its key."""
    places = [place for place, name in enumerate(plan.names) if name in plan.key]
    return replace(
        plan,
        sources=[plan.sources[place] for place in places],
        targets=[plan.targets[place] for place in places],
    )


class RejectedKeys:
    """Puts rejected rows through the transforms and casts of the key's columns alone."""

    def __init__(self, reader: TransformedReader, plan: Plan, target: Database) -> None:
        self.reader, self.plan, self.target = reader, narrow_to_key(plan), target
        # Rows of a file whose key is damaged, and so may stand for any row of the target. A database's row
        # whose key does not fit the target cannot be in the target.
        self.unknown = 0

    def read(self, rejects: Iterable[Sequence[Reject]]) -> Iterator[Batch]:
        """Yield the keys that can be worked out, in the columns of `plan`."""
        spec = self.reader.spec.model_copy(update={"where": None})
        keys = TransformedReader(_RejectReader(self.reader, rejects), spec, self.reader.job)
        pairs = zip(self.plan.sources, self.plan.targets, strict=True)
        keys.select({source.name: column for source, column in pairs})
        for batch in cast_batches(keys.batches(), self.plan, self.target):
            self.unknown += len(batch.rejects) if batch.file else 0
            if len(batch.data):
                yield batch


class _RejectReader:
    """Returns rejected rows in the types in which the source's reader returned the others."""

    def __init__(self, reader: TransformedReader, rejects: Iterable[Sequence[Reject]]) -> None:
        self.names, self.key, self.given = reader.reader.names, reader.reader.key, reader.given
        self.rejects = rejects
        self.chosen: list[Column] = []

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = [self.given.get(name) or Column(name) for name in wanted]
        return self.chosen

    def batches(self) -> Iterator[Batch]:
        return map(self._make_batch, self.rejects)

    def _make_batch(self, rejects: Sequence[Reject]) -> Batch:
        arrays, errors, file = [], RowErrors(), rejects[0].file
        # A line that could not be split into columns has no values, or has them in the wrong columns.
        errors.note("", {at: UNREADABLE for at, reject in enumerate(rejects) if not reject.column})
        for column in self.chosen:
            values = pa.array([reject.row.get(column.name) for reject in rejects], pa.string())
            if column.system == "postgresql":
                arrays.append(values)  # its reader rejects no row, and a cast would refuse a date BC
                continue
            # The reader itself may have rejected the row, so its values need not suit their types.
            result = cast(values, Column(""), replace(column, nullable=True))
            errors.note(column.name, result.problems)
            if file:
                # A file's own format, in which 1.000 may be a thousand, is not known here.
                changed = pc.indices_nonzero(pc.not_equal(values, result.values)).to_pylist()
                errors.note(column.name, dict.fromkeys(changed, UNREADABLE))
            arrays.append(result.values)
        data = pa.record_batch(arrays, [column.name for column in self.chosen])
        lines = pa.array([reject.line or 0 for reject in rejects], pa.int64())
        return replace(errors.remove(Batch(data, lines, file)), original=None)
