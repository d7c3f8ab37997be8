"""Reads changed files, skipping the rows that were loaded from a file of the same name before."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import Batch, Column, Kind, fold_name
from apps.engine.connectors.store import FileStore
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import StepError
from apps.engine.formats.read import SourceFile, open_files
from apps.engine.incremental.hashes import MAX_HASHES, Seen, hash_rows
from apps.engine.incremental.selection import make_quiet_monitor
from apps.engine.load.state_parts import pack_hashes
from apps.engine.values.casts import cast


class UnseenRows:
    """Reads each file twice in parallel: once for the target, and once to hash its rows.

    Values are hashed in the types of the first load. So neither another format of a number or a date, nor a
    change to the target's columns, makes an old row look new.
    """

    key: Sequence[str] = ()

    def __init__(
        self, store: FileStore, files: Sequence[SourceFile], spec: SourceSpec, state: dict[str, Any]
    ) -> None:
        """`state` is part of the step's state, and is updated as the rows are read."""
        self.store, self.spec = store, spec
        self.files = {file.path: file for file in files}
        self.reader = store.read_files(files, spec)
        self.names = self.reader.names
        self.kinds: dict[str, str] = state["kinds"]  # by folded name
        self.hashes: dict[str, list[str]] = state["hashes"]  # by path, packed, one for each load
        self.earlier = dict(self.hashes)  # so that a second pass in this run chooses the same rows

    def select(self, wanted: Mapping[str, Column | None]) -> list[Column]:
        columns = self.reader.select(wanted)
        if not any(self.earlier.values()):
            self.kinds.clear()
            self.kinds |= {fold_name(one.name): (wanted[one.name] or one).kind.value for one in columns}
        return columns

    def batches(self) -> Iterator[Batch]:
        for path, batches in groupby(self.reader.batches(), lambda batch: batch.file):
            count = 0
            with closing(self._classify(self.files[path])) as outcomes:
                ahead = next(outcomes, None)
                for batch in batches:
                    are_new = []
                    # Either reading may have rejected a row that the other has.
                    for line in batch.lines.to_pylist():
                        while ahead and ahead[0] < line:
                            ahead = next(outcomes, None)
                        if ahead and ahead[0] == line:
                            are_new.append(ahead[1])
                            ahead = next(outcomes, None)
                        else:
                            are_new.append(True)
                    count += (old := are_new.count(False))
                    yield replace(batch.filter(pa.array(are_new, pa.bool_())), skipped=batch.skipped + old)
                for _ in outcomes:  # The file's hashes are stored only at its end.
                    pass
            if count:
                self.store.monitor.log(f"Skipped the rows of {path} that were loaded before: {count:,}.")

    def _classify(self, file: SourceFile) -> Generator[tuple[int, bool], None, None]:
        """Yield each row's line and whether it is new. Identical rows are new beyond their earlier count."""
        seen, fresh = Seen(*self.earlier.get(file.path, ())), []
        room = MAX_HASHES - len(seen.hashes)
        for lines, hashes in self._hash(file):
            are_new = [not seen.take(one) for one in hashes.to_pylist()]
            fresh.append(hashes.filter(pa.array(are_new, pa.bool_())))
            if (room := room - len(fresh[-1])) < 0:
                raise StepError(
                    "overlap_too_large",
                    f"{file.path} has brought over {MAX_HASHES:,} rows, the limit of `changed_files: "
                    "new_rows`. Use `mode: merge`, or follow a `column`.",
                )
            yield from zip(lines.to_pylist(), are_new, strict=True)
        self.hashes[file.path] = [
            one for one in (*self.earlier.get(file.path, ()), pack_hashes(fresh)) if one
        ]

    def _hash(self, file: SourceFile) -> Iterator[tuple[pa.Int64Array, pa.Array]]:
        quiet = make_quiet_monitor(self.store.monitor)
        with open_files([file], self.spec, quiet, connection=self.store.endpoint.name) as reader:
            known = {name: self.kinds.get(fold_name(name)) for name in reader.names}
            wanted = {name: Column(name, Kind(kind)) for name, kind in known.items() if kind}
            columns = reader.select(wanted)
            for batch in reader.batches():
                found = {
                    fold_name(one.name): _normalize(batch.data[one.name], one, wanted[one.name])
                    for one in columns
                }
                absent, names = pa.nulls(len(batch.lines), pa.string()), sorted(self.kinds)
                yield batch.lines, hash_rows(pa.record_batch([found.get(n, absent) for n in names], names))


def _normalize(values: pa.StringArray, source: Column, target: Column) -> pa.StringArray:
    """Return each value's canonical text. A value that is not of the target's type stays as it is."""
    values = pc.coalesce(cast(values, source, target).values, values)
    if target.kind in (Kind.INTEGER, Kind.DECIMAL):
        return pc.replace_substring_regex(values, r"\.0*$|(\.\d*[1-9])0+$", r"\1")
    return values
