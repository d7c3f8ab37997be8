"""Reads a source a second time: for the rows that its next load will take, and for keys that differed."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Kind
from apps.engine.compare.differences import Differences, Sift
from apps.engine.compare.hashes import Hashes
from apps.engine.compare.last_load import LastLoad, hash_batch, hash_key_columns
from apps.engine.compare.matching import Outcome
from apps.engine.compare.normalize import RowFormat
from apps.engine.connectors.database import SqlSource
from apps.engine.connectors.reader import Reader
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.incremental.hashes import reaches
from apps.engine.incremental.rows import NewRows
from apps.engine.incremental.stream import Stream
from apps.engine.load.cast_rows import cast_batches
from apps.engine.load.deletes import read_keys
from apps.engine.transform.reader import TransformedReader
from apps.engine.verify.evidence import Chosen, DifferingRows, sort_hashes

# More real differences than this are not the work of a race with the source's writers.
MAX_REREAD_KEYS = 10_000


class SecondRead:
    """Reads the source's rows as they would be loaded, in a snapshot that is newer than the comparison's."""

    def __init__(
        self, source: SqlSource, found: Differences, spec: CopySpec, first: TransformedReader, sift: Sift
    ) -> None:
        """`first` and `sift` are the comparison's reader and filter."""
        self.source, self.target, self.plan, self.spec = source, found.database, found.plan, spec
        self.job, self.cursor, self.sift, plan = first.job, first.cursor, sift, found.plan
        self.format, self.key = RowFormat(plan, is_target=False), LastLoad.describe(plan).key
        self._suspects: dict[int, int] = {}  # by the hash of a key, that of the target's row, or 0
        self._values: list[str | None] = []  # the suspects' values in the key's first column

    def find_pending(self, stream: Stream) -> tuple[Hashes, Hashes]:
        """Return the sorted hashes of the keys that the next load will read, and of those it will delete."""
        if not (self.spec.incremental and stream.state.get("rows") and stream.state.get("way") == stream.way):
            return sort_hashes([]), sort_hashes([])
        try:
            selection = NewRows(
                self.source, self.spec, self.job, stream.state, stream.parts, scans_late=False
            )
        except StepError as error:
            if error.code not in ("cursor_changed", "deletions_added"):
                raise
            return sort_hashes([]), sort_hashes([])
        selection.open()
        _skip_forgotten(selection)
        reader, deleted = TransformedReader(selection.reader, self.spec, self.job, self.cursor), []
        if selection.deletions:
            own = [name for name in self.plan.key if name not in self.plan.scope]
            loaded = [self.plan.sources[self.plan.names.index(name)].name for name in own]
            for batch in read_keys(reader.mask_keys(selection.deletions, loaded), self.plan, self.target):
                keys = batch.data.rename_columns(own)
                deleted.append(hash_key_columns(self.plan, self.key, keys, is_target=False))
        return sort_hashes(keys for keys, _ in self._hash(reader)), sort_hashes(deleted)

    def suspect(self, rows: DifferingRows, chosen: Chosen) -> None:
        """Note real differences, so that `find_settled` reads their keys again."""
        if not self.plan.key or rows.outcome is Outcome.REPEATED or len(self._values) > MAX_REREAD_KEYS:
            return
        side = rows.target if rows.source is None else rows.source
        assert side is not None
        self._suspects |= zip(rows.keys[chosen].tolist(), rows.target_hashes[chosen].tolist(), strict=True)
        self._values += side[self.key[0]].filter(pa.array(chosen)).to_pylist()

    def find_settled(self) -> Hashes:
        """Return the sorted hashes of the suspected keys in which the source has come to equal the target."""
        if not 0 < len(self._values) <= MAX_REREAD_KEYS:
            return sort_hashes([])
        reader = self.source.read(self.spec.source, self.job.parameters)
        transformed, place = (
            TransformedReader(reader, self.spec, self.job, self.cursor),
            self.plan.names.index(self.key[0]),
        )
        given, held = self.plan.sources[place], self.plan.targets[place]
        origin = transformed.copied.get(given.name)
        if origin and origin not in transformed.declared and given.kind is held.kind is Kind.INTEGER:
            # SQLite lets an integer column hold text, which is no key of the source.
            numbers = [int(text) for text in self._values if text and text.removeprefix("-").isdecimal()]
            reader.narrow_to(origin, numbers or [0])
        wanted, current = np.array(list(self._suspects), np.uint64), dict[int, int]()
        for keys, hashes in self._hash(transformed):
            is_wanted = np.isin(keys, wanted)
            current |= zip(keys[is_wanted].tolist(), hashes[is_wanted].tolist(), strict=True)
        settled = [key for key, held in self._suspects.items() if current.get(key, 0) == held]
        return sort_hashes([np.array(settled, np.uint64)])

    def _hash(self, reader: Reader) -> Iterator[tuple[Hashes, Hashes]]:
        pairs = zip(self.plan.sources, self.plan.targets, strict=True)
        plan = replace(self.plan, sources=reader.select({given.name: held for given, held in pairs}))
        for batch in self.sift(cast_batches(reader.batches(), plan, self.target)):
            if len(batch.data):
                yield hash_batch(self.format, self.format.normalize(batch.data.columns))


def _skip_forgotten(selection: NewRows) -> None:
    """Leave out the rows up to the watermark that a load reads again only since it has no hashes of them."""
    cursor, sift = selection.cursor, selection.reader.sift
    top, limit = cursor.top, cursor.overlap.limit
    is_complete = cursor.seen and (limit is None or len(cursor.seen.hashes) < limit // 2)
    if is_complete or top is None or sift is None or selection.incremental.runs:
        return

    def find_newer(rows: pa.RecordBatch) -> pa.BooleanArray:
        positions = cursor.scale.to_positions(rows[cursor.column])
        return pc.and_(sift(rows), pc.and_(positions.is_valid(), reaches(positions, top + 1)))

    selection.reader.sift = find_newer
