"""Makes a table of JSON records. Every key that any record has is a column.

So all records are read before the first row is returned. They are parsed once, and wait on disk.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from apps.engine.columns import Column, Kind, Reject, fold_name
from apps.engine.definition.files import FileOptions
from apps.engine.errors import StepError
from apps.engine.formats.read.flatten import Flattener
from apps.engine.formats.read.json_records import Cells, Records
from apps.engine.formats.read.source import (
    MAX_COLUMNS,
    CellBatch,
    Origin,
    ParsedFile,
    SourceFile,
    refuse_changed,
    refuse_wide,
)
from apps.engine.formats.read.spool import Spool
from apps.engine.formats.read.value_formats.numbers import shows_fractions
from apps.engine.values.json_items import Items, Type, find_repeats, number_names
from apps.engine.values.json_marks import read_texts

MAX_KEY_VARIANTS = 10 * MAX_COLUMNS
SAMPLE_RECORDS = 100
UNNAMED = "(no name)"


@dataclass
class _KeyScan:
    types: dict[str, set[Type]] = field(default_factory=dict)  # of the values under each key as written
    folded: set[str] = field(default_factory=set)
    alike: set[str] = field(default_factory=set)  # the folded keys that some record has in two letter cases
    has_decimal_commas: bool = False
    objects: set[str] = field(default_factory=set)  # that were flattened
    count: int = 0  # of records, good or bad
    first_bad: Reject | None = None

    def add(self, records: Records) -> None:
        members = records.members
        for key in members.names:
            self.types.setdefault(key, set())
        self.folded.update(folded := [fold_name(key) for key in members.names])
        if len(self.folded) > MAX_COLUMNS:
            return
        is_filled = (np.diff(read_texts(members.texts)[1]) > 0) & ~members.are(Type.NULL)
        for key, seen in records.list_types(is_filled):
            self.types[key].add(seen)
        if len(set(folded)) < len({key.strip() for key in members.names}):
            self.alike.update(_find_alike(members, folded))
        if self.count < SAMPLE_RECORDS:
            first = members.pick(slice(members.owners.searchsorted(SAMPLE_RECORDS - self.count)))
            self.has_decimal_commas |= shows_fractions(
                first.pick(first.are(Type.STRING)).texts.to_pylist(), ","
            )
        self.count += len(records.lines) + len(records.rejects)
        self.first_bad = self.first_bad or next(iter(records.rejects), None)


def _find_alike(members: Items, folded: Sequence[str]) -> list[str]:
    """Return the folded keys that some record has in two letter cases."""
    alike, equal = (
        find_repeats(members.owners, number_names(names).take(members.keys))
        for names in (folded, map(str.strip, members.names))
    )
    return [folded[key] for key in np.unique(members.keys.take(np.setdiff1d(alike, equal)))]


def parse_records(
    file: SourceFile,
    options: FileOptions,
    spool: Spool,
    variant: object,
    read_nested: Callable[[], Iterator[Records]],
) -> ParsedFile:
    """Return the records as a table. `variant` identifies the options that the records depend on."""
    flattener = Flattener(options, file.path) if options.flatten else None

    def parse() -> Iterator[Records]:
        for records in read_nested():
            members = flattener.flatten(records.members) if flattener else records.members
            yield replace(records, members=members.normalize())

    def refuse() -> StepError:
        return flattener.refuse_wide() if flattener else refuse_wide(file.path)

    if (variant := (variant, options.flatten, options.hints.whole)) not in file.scans:
        with closing(spool.keep(file.path, parse)) as blocks:
            file.scans[variant] = _scan_keys(blocks, file.path, refuse)
        file.scans[variant].objects = flattener.objects if flattener else set()
    scan: _KeyScan = file.scans[variant]
    first_names: dict[str, str] = {}
    named: dict[str, str] = {}  # the column for each key as written
    types: dict[str, set[Type]] = {}
    for key, seen in scan.types.items():
        name = key.strip() or UNNAMED
        if fold_name(key) not in scan.alike and fold_name(key) not in file.case_sensitive:
            name = first_names.setdefault(fold_name(key), name)
        named[key] = name
        types.setdefault(name, set()).update(seen)
    if len(types) > MAX_COLUMNS:
        raise refuse()
    nested = {name: bool(seen & {Type.OBJECT, Type.ARRAY}) for name, seen in types.items()}
    columns = {name: Column(name, Kind.BOOLEAN) for name, seen in types.items() if seen == {Type.BOOLEAN}}
    columns |= {name: Column(name, Kind.JSON) for name in types if nested[name]}
    indexes = {name: index for index, name in enumerate(types)}

    def make_batches(blocks: Iterator[Records]) -> Iterator[CellBatch]:
        for block in blocks:
            if not named.keys() >= set(block.members.names):
                raise refuse_changed(file.path)
            places = [indexes[named[key]] for key in block.members.names]
            for records in block.divide(len(types)) if len(block.lines) or block.rejects else ():
                yield _make_batch(records, places, nested, file.path)

    return ParsedFile(
        list(types),
        make_batches(spool.keep(file.path, parse)),
        suggests_decimal_comma=scan.has_decimal_commas,
        columns=columns,
        quoted=[name for name, seen in types.items() if seen == {Type.STRING}],
        blank={name for name, seen in types.items() if not seen},
        objects=scan.objects,
        sparse=True,
        is_empty_list=not scan.count,
    )


def _scan_keys(blocks: Iterator[Records], path: str, refuse_width: Callable[[], StepError]) -> _KeyScan:
    scan = _KeyScan()
    for records in blocks:
        scan.add(records)
        if len(scan.folded) > MAX_COLUMNS or len(scan.types) > MAX_KEY_VARIANTS:
            raise refuse_width()
    if (bad := scan.first_bad) and not scan.types:
        raise StepError(bad.code, f"No record of {path} can be read. See line {bad.line}: {bad.reason}")
    return scan


def _make_batch(records: Records, places: Sequence[int], nested: dict[str, bool], path: str) -> CellBatch:
    """`nested` has each column's name, and whether it is JSON."""
    members, cells = records.members, Cells(records, places, len(nested))
    is_quoted = np.array(list(nested.values()), np.bool_).take(places).take(members.keys)
    # NaN is not valid JSON, but Python writes it for a missing number.
    is_written = members.are(Type.NULL, Type.NAN) | (members.are(Type.STRING) & ~is_quoted)
    origins = np.where(is_written, np.int8(Origin.WRITTEN), np.int8(Origin.EXACT))
    origins[cells.is_repeat] = Origin.REPEATED_KEY
    return CellBatch(
        pa.record_batch(cells.read_texts(list(nested.values())), names=list(nested)),
        pa.array(records.lines, pa.int64()),
        path,
        records.rejects,
        origins=pa.record_batch([*map(pa.array, cells.arrange(origins, Origin.WRITTEN))], names=list(nested)),
    )
