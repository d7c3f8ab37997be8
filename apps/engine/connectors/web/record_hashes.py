"""Keeps 8-byte hashes of the records of one read, to check that every record came exactly once."""

from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.connectors.web.response import MISSING, Page, Signal, look_up, split_words
from apps.engine.errors import StepError
from apps.engine.values.json_text import JsonObject, dump

# Keys that identify a record, in lower case.
IDS = ("id", "_id", ":id", "uuid", "guid", "gid", "sid", "sys_id", "objectid", "pk")
# If a key has one of these words, two equal records are a repeat and not a coincidence.
ID_WORDS = frozenset({"id", "uuid", "guid", "objectid", "key", "sku", "code", "number", "no", "email", "url"})


@dataclass(frozen=True)
class WrongTotal:
    """A record or page count that the service states, and that differs from what was read."""

    name: str
    value: int
    found: int
    unit: str


class ReadStats:
    def __init__(self, key: Sequence[str]) -> None:
        self.key = key
        self.pages = 0  # up to the last one that held records
        self._id: str | None = None
        self._has_id_word = self._has_equal_records = self._overlaps = self._is_lower_bound = False
        self._contents, self._ids = array("q"), array("q")
        self._last_page: list[int] = []
        self._stated: defaultdict[tuple[Signal, str], set[int]] = defaultdict(set)
        self._page_sizes: set[int] = set()

    def add(self, number: int, page: Page, lines: Sequence[str]) -> None:
        # Past the end, many services state a total of 0.
        if lines or number == 1:
            for field in page.fields:
                if field.signal in (Signal.TOTAL, Signal.COUNT, Signal.PAGES):
                    self._stated[field.signal, field.name].add(field.value)
                    self._is_lower_bound |= page.get(field.name.removesuffix("value") + "relation") == "gte"
        if not lines:
            return
        if not self.pages:
            names = {name.lower(): name for name, _ in page.records[0]}
            self._id = next((names[name] for name in IDS if name in names), None)
            self._has_id_word = any(split_words(name) & ID_WORDS for name in names.values())
        contents = [*map(hash, lines)]
        self.pages = number
        self._page_sizes.add(len(lines))
        self._has_equal_records |= len(set(contents)) < len(contents)
        self._overlaps |= _overlap(self._last_page, contents)
        self._last_page = contents
        self._contents.extend(contents)
        self._ids.extend(map(self._identify, page.records, contents))

    def _identify(self, record: JsonObject, content: int) -> int:
        if not self.key:
            for name, value in record:
                if name == self._id:
                    return content if value is None else hash(dump(value))
            return content
        values = [look_up(record, name) for name in self.key]
        # One part of a longer key may be null.
        absent = (MISSING,) if len(values) > 1 else (None, MISSING)
        if lacking := [name for name, value in zip(self.key, values, strict=True) if value in absent]:
            raise StepError("bad_paging", f"A record has no {lacking[0]}. Check `key`, under `http`.")
        return hash(dump(values))

    @property
    def received(self) -> int:
        return len(self._ids)

    @property
    def count(self) -> int:
        """How many records there are to load."""
        return len(pc.unique(self.ids)) if self.key else self.received

    @property
    def ids(self) -> pa.Int64Array:
        return _to_arrow(self._ids)

    def find_repeated_ids(self) -> set[int]:
        counts = pc.value_counts(self.ids)
        return set(counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist())

    def has_repeats(self) -> bool:
        """Whether a record came twice, as opposed to two records that look the same."""
        if self._has_id_word and not self._has_equal_records:
            return len(pc.unique(_to_arrow(self._contents))) < len(self._contents)
        return self._overlaps and not self.matches_total(Signal.TOTAL, Signal.COUNT)

    def matches_total(self, *signals: Signal) -> bool:
        wanted = {Signal.PAGES: {max(self.pages, 1)}}
        count = {self.count}
        return any(
            signal in signals and values == wanted.get(signal, count)
            for (signal, _), values in self._stated.items()
        )

    def total_changed(self) -> bool:
        return any(len(values) > 1 and not values <= self._page_sizes for values in self._stated.values())

    def find_wrong_total(self) -> WrongTotal | None:
        count = self.count
        for (signal, name), values in self._stated.items():
            lowest, highest = min(values), max(values)
            if signal is Signal.PAGES:
                if lowest > max(self.pages, 1) and not (count > lowest and self.matches_total(Signal.TOTAL)):
                    return WrongTotal(name, lowest, self.pages, "page")
                continue
            # Some services use such a name for the page size, or for the number of pages.
            is_whole = signal is Signal.TOTAL and not self._is_lower_bound and not values <= self._page_sizes
            if lowest > count or (
                is_whole and self.pages > 1 and 0 < highest < count and highest != self.pages
            ):
                return WrongTotal(name, lowest, count, "record")
        return None

    def confirms(self, earlier: "ReadStats") -> bool:
        """Whether this read has every record of an earlier read, equally often. New records are allowed."""
        ours, theirs = self.ids, earlier.ids
        if self.key:
            ours, theirs = pc.unique(ours), pc.unique(theirs)
        return bool(_keep_shared(ours, theirs).sort().equals(theirs.sort()))

    def equals(self, other: "ReadStats") -> bool:
        return self._ids == other._ids


def mark_newest(reads: Sequence[ReadStats]) -> list[bool]:
    """Return a flag for each record of these reads: whether it is the last one with its key."""
    ids = pa.concat_arrays([stats.ids for stats in reads])
    places = pa.array(range(len(ids)), pa.int64())
    groups = pa.table({"id": ids, "at": places}).group_by("id", use_threads=False)
    newest = groups.aggregate([("at", "max")])["at_max"]
    marks: list[bool] = pc.is_in(places, newest.combine_chunks()).to_pylist()
    return marks


def are_complete_together(reads: Sequence[ReadStats]) -> bool:
    """Whether several reads, each of which may lack a record, together hold every record.

    The records in both the first and the last read must keep their order, and each must be in some read
    between. It is then very unlikely that a record was missed by all of the reads.
    """
    first, *between, last = (pc.unique(stats.ids) for stats in reads)
    lasting = _keep_shared(first, last)
    is_stable = lasting.equals(_keep_shared(last, first))
    is_seen = len(_keep_shared(lasting, pa.concat_arrays(between))) == len(lasting)
    return bool(is_stable and is_seen and 2 * len(lasting) > len(first))


def _keep_shared(ids: pa.Array, others: pa.Array) -> pa.Array:
    return ids.filter(pc.is_in(ids, others))


def _to_arrow(hashes: "array[int]") -> pa.Array:
    return pa.Array.from_buffers(pa.int64(), len(hashes), [None, pa.py_buffer(hashes.tobytes())])


def _overlap(before: list[int], after: list[int]) -> bool:
    """Whether a page begins with the records that ended the previous page."""
    if after[0] not in before:
        return False
    tail = before[before.index(after[0]) :][: len(after)]
    return before[-1] == after[0] or after[: len(tail)] == tail
