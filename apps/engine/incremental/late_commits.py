"""Finds the rows that were committed after the floor had passed them.

Waiting for open transactions does not replace this: an application may stamp a row long before it writes it.
Each row that the floor passes is remembered for a day, by its position and a hash. That range of the cursor
is scanned again from time to time, and any row that is not remembered was committed late.
"""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.incremental.hashes import hash_rows, reaches
from apps.engine.incremental.matching import (
    SCHEMA,
    checksum_ids,
    classify_gains,
    find_gained,
    is_stable_id,
    pack_table,
    repeat_copies,
    unpack_table,
)
from apps.engine.incremental.scales import TIME, Scale, find_highest
from apps.engine.load.state_parts import StateParts
from apps.engine.monitor import Monitor

# A day, and an hour for clocks that disagree.
LATE_SECONDS = 25 * 3600
SCAN_SECONDS = 12 * 3600
MILESTONE_SECONDS = 3600
# Up to this many rows are scanned by every run, and stored in the stream's own state.
FEW_ROWS = 20_000
# A record of this many rows fits in the smallest packet that a MySQL server takes by default.
PART_ROWS = 200_000
MAX_ROWS = 5_000_000
# A first load cannot tell which ids were assigned in the last day.
MAX_FIRST_IDS = 1_000_000


@dataclass(frozen=True)
class ScanState:
    """What the scan remembers of the rows from `lowest` up to the cursor's floor."""

    lowest: int | None
    names: list[str]  # the columns that are hashed
    is_key: bool  # whether those identify a row
    looked_at: float
    moved_at: float  # when the floor last rose
    milestones: list[list[Any]] = field(default_factory=list)  # a time, and the floor then; oldest first
    parts: list[dict[str, Any]] = field(default_factory=list)  # slot, token, rows and top
    newest: str = ""  # the rows that are in no part yet
    # The rows from the floor up, which may be absent from the source while the floor passes them. Large sets
    # are stored in parts.
    near: str = ""
    near_parts: list[dict[str, Any]] = field(default_factory=list)
    origin: str = ""  # a digest of what was read
    id_names: list[str] = field(default_factory=list)  # without a key, the columns that an edit may keep

    def is_due(self) -> bool:
        """Return whether to scan. After a scan a day later than the floor's last rise, no more is needed."""
        return time.time() > self.looked_at + SCAN_SECONDS and self.looked_at < self.moved_at + LATE_SECONDS


class LateCommitScan:
    def __init__(
        self,
        name: str,
        state: dict[str, Any] | None,
        parts: StateParts,
        scale: Scale,
        floor: int | None,
        *,
        columns: Sequence[str],
        key: Sequence[str],
        id_names: Sequence[str],
        origin: str,
        repeats: bool,
    ) -> None:
        """`name` distinguishes a stream's cursors. `floor` is where this run starts to read.

        `repeats` says that the source may return a row more than once, as overlapping files do.
        """
        self.name, self.parts, self.scale, self.floor = name, parts, scale, floor
        self.origin, self.repeats = origin, repeats
        old = ScanState(**state) if state else None
        # From another source, or without one of the hashed columns, no row can be recognised.
        self.old = old = old if old and old.origin == origin and set(old.names) <= set(columns) else None
        self.names, self.is_key = (old.names, old.is_key) if old else (list(key or columns), bool(key))
        self.id_names = old.id_names if old else [] if key else list(id_names)
        self.lowest = old.lowest if old else floor
        self.limit = MAX_FIRST_IDS if floor is None and scale is not TIME else MAX_ROWS
        self.began_at = time.time()
        self.has_scanned = old is None
        self.late: Counter[tuple[int, int]] = Counter()
        self.unclear: int | None = None  # a position whose late rows cannot be told from edited ones
        self.added = [unpack_table(old.newest)] if old else []
        self.held, self.is_cut = 0, False

    @property
    def is_cheap(self) -> bool:
        return not (self.old and self.old.parts)

    @property
    def is_due(self) -> bool:
        return bool(self.old and self.old.is_due())

    @property
    def has_rows_to_read(self) -> bool:
        return bool(self.old) and self.floor is not None and (self.lowest is None or self.lowest < self.floor)

    def expect_floor(self, floor: int) -> None:
        """Spare a first read the hashing of rows that will be over a day below the floor when it ends."""
        if self.floor is None and self.scale is TIME:
            self.lowest = floor - LATE_SECONDS * TIME.unit

    def scan(self, batches: Iterable[pa.RecordBatch], column: str, *, appends: bool) -> int | None:
        """Compare the source's rows with the remembered ones, and return the lowest late position."""
        assert self.old
        remembered = list(self.added)
        for part in self.old.parts:
            if (content := self.parts.read(part["slot"], part["token"])) is None:
                self.lowest = _find_higher(self.lowest, part["top"] + 1)
            else:
                remembered.append(unpack_table(content))
        present = []
        for rows in batches:
            positions = self.scale.to_positions(rows[column])
            inside = self._is_inside(positions)
            present.append(self._describe(positions.filter(inside), rows.filter(inside)))
        remembered = [rows.filter(self._is_inside(rows["position"])) for rows in remembered]
        # Edits beside deletions are no sign of a late row, and must not stop an append.
        late, unclear = self._find_gains(remembered, present, allows_deletes=appends and not self.repeats)
        for row in pa.concat_tables([late, unclear]).to_pylist():
            self.late[int(row["position"]), row["hash"]] += row["change_sum"]
        if self.repeats and len(unclear):
            # Where no earlier row is left at a position, its file has gone and another has come.
            earlier, read = pa.concat_tables(remembered), pa.concat_tables(present)
            earlier = earlier.filter(pc.is_in(earlier["position"], unclear["position"]))
            unclear = read.filter(pc.is_in(read["hash"], earlier["hash"]))
        self.unclear = find_highest(unclear["position"])
        self.has_scanned = True
        return min((position for position, _ in self.late), default=None)

    def select_late(self, positions: pa.Array, rows: pa.RecordBatch) -> pa.BooleanArray:
        """Return which of these rows the scan found to be late. Each is selected once."""
        inside = self._is_inside(positions)
        described = self._describe(positions.filter(inside), rows.filter(inside))
        taken = []
        for position, hashed, _ in zip(*described.to_pydict().values(), strict=True):
            taken.append(is_late := self.late[int(position), hashed] > 0)
            if is_late:
                self.late[int(position), hashed] -= 1
        chosen = pa.array(taken, pa.bool_())
        self.added.append(described.filter(chosen))
        return pc.replace_with_mask(inside, inside, chosen)

    def remember(self, positions: pa.Array, rows: pa.RecordBatch, floor: int | None) -> None:
        """Remember rows from the old floor up. `floor` is how far the new floor has risen so far."""
        kept = pc.and_kleene(positions.is_valid(), reaches(positions, self._find_lowest(floor)))
        if kept.true_count:
            self.added.append(self._describe(positions.filter(kept), rows.filter(kept)))
            self.held += kept.true_count
        if self.held > 2 * self.limit:
            self._trim(floor)

    def conclude(self, floor: int | None, monitor: Monitor) -> dict[str, Any] | None:
        if floor is None:
            return None
        old, now = self.old, time.time()
        read = pa.concat_tables([SCHEMA.empty_table(), *self.added])
        read = pa.concat_tables([read, self._list_vanished(read)])
        is_near = reaches(read["position"], floor)
        near, near_parts, self.added = read.filter(is_near), [], [read.filter(pc.invert(is_near))]
        if len(near) > FEW_ROWS:
            near, near_parts = near[:0], self._write_parts(near, f"{self.name}-near", [])
        self._trim(floor)
        [rows] = self.added
        lowest = self._find_lowest(floor)
        parts = [part for part in (old.parts if old else []) if lowest is None or part["top"] >= lowest]
        while parts and sum(part["rows"] for part in parts) + len(rows) > self.limit:
            lowest, self.is_cut = _find_higher(lowest, parts.pop(0)["top"] + 1), True
        if self.is_cut and self.limit == MAX_ROWS:
            monitor.log(f"Late commits are looked for among the newest {MAX_ROWS:,} rows: less than a day's.")
        if len(rows) > FEW_ROWS:
            parts, rows = parts + self._write_parts(rows, self.name, parts), rows[:0]
        milestones = [one for one in (old.milestones if old else []) if lowest is None or one[1] > lowest]
        moved_at = old.moved_at if old and floor == self.floor else now
        if len(milestones) > 1 and milestones[-1][0] - milestones[-2][0] < MILESTONE_SECONDS:
            milestones.pop()
        looked_at = self.began_at if self.has_scanned or not old else old.looked_at
        lowest = None if lowest is None else min(lowest, floor)
        milestones.append([moved_at, floor])
        below = ScanState(
            lowest, self.names, self.is_key, looked_at, moved_at, milestones, parts, pack_table(rows)
        )
        below = replace(below, origin=self.origin, id_names=self.id_names)
        return asdict(replace(below, near=pack_table(near), near_parts=near_parts))

    def _list_vanished(self, read: pa.Table) -> pa.Table:
        """Return remembered rows above the old floor that were not read, in case they come back."""
        if not self.old:
            return SCHEMA.empty_table()
        contents = [self.parts.read(part["slot"], part["token"]) or "" for part in self.old.near_parts]
        before = [unpack_table(content) for content in (self.old.near, *contents)]
        present = [read.filter(reaches(read["position"], self.floor))]
        if self.repeats:
            return repeat_copies(find_gained(present, before, repeats=True))
        return repeat_copies(pa.concat_tables(self._find_gains(present, before)))

    def _find_gains(
        self, before: Sequence[pa.Table], present: Sequence[pa.Table], *, allows_deletes: bool = False
    ) -> tuple[pa.Table, pa.Table]:
        """Return the new rows, and those that may be new. Without a key, an edited row has a new hash too."""
        if self.is_key:
            gained = find_gained(before, present, repeats=self.repeats)
            return gained, gained[:0]
        trusts_ids = self.repeats or is_stable_id(self.id_names)
        gains = classify_gains(
            before, present, repeats=self.repeats, trusts_ids=trusts_ids, allows_deletes=allows_deletes
        )
        return gains.new, gains.unclear

    def _find_lowest(self, floor: int | None) -> int | None:
        """Return the position below which no row can still arrive. Only a run that has scanned raises it."""
        bounds = [self.lowest]
        if self.has_scanned:
            passed = self.old.milestones if self.old else []
            bounds += [reached for at, reached in passed if at <= self.began_at - LATE_SECONDS]
            if self.scale is TIME and floor is not None:
                bounds.append(floor - LATE_SECONDS * TIME.unit)
        return _find_higher(*bounds)

    def _trim(self, floor: int | None) -> None:
        """Concatenate the added rows, and keep only the newest of them."""
        rows = pa.concat_tables([SCHEMA.empty_table(), *self.added])
        rows = rows.filter(reaches(rows["position"], self._find_lowest(floor))).sort_by("position")
        if len(rows) > self.limit:
            self.lowest, self.is_cut = int(rows["position"][-self.limit - 1].as_py()) + 1, True
            rows = rows.filter(reaches(rows["position"], self.lowest))
        self.added, self.held = [rows], len(rows)

    def _write_parts(self, rows: pa.Table, name: str, kept: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        taken = {part["slot"] for part in kept}
        free = (slot for number in count() if (slot := f"{name}{number}") not in taken)
        pieces = (rows.slice(start, PART_ROWS) for start in range(0, len(rows), PART_ROWS))
        return [
            {
                "slot": slot,
                "token": self.parts.write(slot, pack_table(piece)),
                "rows": len(piece),
                "top": find_highest(piece["position"]),
            }
            for piece, slot in zip(pieces, free, strict=False)
        ]

    def _is_inside(self, positions: pa.Array) -> pa.BooleanArray:
        return pc.and_not(reaches(positions, self.lowest), reaches(positions, self.floor))

    def _describe(self, positions: pa.Array, rows: pa.RecordBatch) -> pa.Table:
        hashes, ids = hash_rows(rows.select(self.names)), checksum_ids(rows.select(self.id_names))
        return pa.table([positions, hashes, ids], schema=SCHEMA)


def _find_higher(*bounds: int | None) -> int | None:
    return max((bound for bound in bounds if bound is not None), default=None)
