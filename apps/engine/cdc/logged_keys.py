"""Turns the keys that a log names into those of the copy, by the table's own transforms and casts."""

from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa

from apps.engine.columns import Batch, Column
from apps.engine.connectors.base import number_rows
from apps.engine.connectors.database import Database
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader

Keys = Callable[[], Iterator[pa.RecordBatch]]


def cast_keys(rows: TransformedReader, keyed: Plan, target: Database, keys: Keys) -> Iterator[Batch]:
    """Yield the keys in the columns of `keyed`, a plan that is narrowed to its key."""
    spec = rows.spec.model_copy(update={"where": None})
    reader = TransformedReader(_KeyReader(rows, keys), spec, rows.job)
    reader.select({source.name: column for source, column in zip(keyed.sources, keyed.targets, strict=True)})
    return cast_batches(reader.batches(), keyed, target)


class _KeyReader:
    """Returns keys as rows of the source whose other columns are NULL."""

    def __init__(self, rows: TransformedReader, keys: Keys) -> None:
        self.names, self.key, self.given, self.keys = rows.reader.names, rows.reader.key, rows.given, keys
        self.chosen: list[str] = []

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        self.chosen = list(wanted)
        return [self.given.get(name) or Column(name) for name in wanted]

    def batches(self) -> Iterator[Batch]:
        for keys in self.keys():
            nulls = pa.nulls(len(keys), pa.string())
            columns = [keys[name] if name in keys.schema.names else nulls for name in self.chosen]
            yield Batch(pa.record_batch(columns, self.chosen), number_rows(1, len(keys)))
