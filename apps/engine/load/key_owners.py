"""Records which tenant inserted each key of a shared table that has no tenant column.

The ledger holds an 8-byte hash of each key, from the time that a second tenant loads the table.
"""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from apps.engine.columns import fold_name
from apps.engine.connectors.sql.temp_tables import TempTable
from apps.engine.connectors.tables import quote
from apps.engine.load.history import TargetHistory
from apps.engine.load.state_parts import StateParts, pack_hashes, unpack_hashes

# The column that holds a staged row's number in the whole input.
ROW = "towpath_row"
PAGE_ROWS = 250_000
# A merge that adds a key rewrites one part.
PART_KEYS = 50_000
# What a staged row would do to the target.
NEW, SAME, CHANGED = range(3)


class KeyOwners:
    def __init__(
        self, history: TargetHistory, tenant: str, key: Sequence[str], *, is_new_tenant: bool
    ) -> None:
        self.history, self.tenant, self.key = history, tenant, sorted(key, key=fold_name)
        # The parts keep their first stream name when the table's database is renamed.
        state = history.state.setdefault("keys", {"stream": history.stream, "parts": [], "complete": {}})
        self.listed: list[dict[str, Any]] = state["parts"]  # each part's tenant and token
        self.parts = history.parts = StateParts(history.ledger, state["stream"])
        # The tenants whose rows are all recorded, each with the key columns that were hashed.
        self.complete: dict[str, list[str]] = state["complete"]
        if is_new_tenant:
            self.complete[tenant] = self.key
        elif self.complete.get(tenant) != self.key:
            self.complete.pop(tenant, None)

    def claim_keys(self, temp_table: TempTable, rows: int, changed: str, *, inserts: bool) -> bool:
        """Return whether the staged rows change only this tenant's rows. If so, record its new keys."""
        staged = self._read_staged(temp_table, rows, changed)
        theirs, ours = (self._find(staged["hash"], is_ours=is_ours) for is_ours in (False, True))
        is_new = pc.equal(staged["effect"], NEW)
        # Among tenants whose earlier rows are not recorded, the first to send a key owns it.
        is_foreign = pc.and_not(pc.invert(ours) if self.tenant in self.complete else theirs, is_new)
        if pc.any(pc.and_(is_foreign, pc.equal(staged["effect"], CHANGED))).as_py():
            return False
        if inserts:
            # The other tenant's row with such a key has been deleted.
            self._release(staged["hash"].filter(pc.and_(theirs, is_new)))
            self._add(pc.unique(staged["hash"].filter(pc.invert(pc.or_(ours, is_foreign)))))
        return True

    @cached_property
    def _hashes(self) -> list[pa.Array]:
        """The key hashes, as one array for each listed part."""
        found = []
        for place, part in enumerate(self.listed):
            if (content := self.parts.read(f"keys{place}", part["token"])) is None:
                self.complete.pop(part["tenant"], None)
            found.append(unpack_hashes(content or ""))
        return found

    def _read_staged(self, temp_table: TempTable, rows: int, changed: str) -> pa.Table:
        """Return each staged row's key hash, and what the row would do to the target.

        A key is read back from the database, and from the target's row if it has one, since the target may
        take `A` for `a`, or 1.0 for 1.
        """
        names, salt = [quote(name) for name in self.key], [fold_name(name) for name in self.key]
        sql = (
            f"SELECT CASE WHEN t.{names[0]} IS NULL THEN {NEW} WHEN {changed} THEN {CHANGED} ELSE {SAME} "
            f"END, {', '.join(f'COALESCE(t.{name}, s.{name})' for name in names)} "
            f"FROM {temp_table.name.sql} AS s LEFT JOIN {temp_table.target.sql} AS t ON {temp_table.same_key}"
        )
        pages = []
        for start in range(0, rows, PAGE_ROWS):
            page = temp_table.database.query(
                f"{sql} WHERE s.{ROW} >= {start} AND s.{ROW} < {start + PAGE_ROWS}"
            )
            hashes = pa.array([_hash([*salt, *map(str, row[1:])]) for row in page], pa.uint64())
            pages.append(pa.table({"hash": hashes, "effect": pa.array([row[0] for row in page], pa.int8())}))
        return pa.concat_tables(pages)

    def _find(self, hashes: pa.ChunkedArray, *, is_ours: bool) -> pa.ChunkedArray:
        """Return which of these keys are recorded for this tenant, or for the others."""
        pairs = zip(self.listed, self._hashes, strict=True)
        held = pa.chunked_array(
            [keys for part, keys in pairs if (part["tenant"] == self.tenant) == is_ours], pa.uint64()
        )
        # The lookup table is built from the staged keys, which are mostly far fewer.
        return pc.is_in(hashes, held.filter(pc.is_in(held, hashes)).combine_chunks())

    def _release(self, hashes: pa.ChunkedArray) -> None:
        for place, keys in enumerate(self._hashes if len(hashes) else ()):
            if (is_taken := pc.is_in(keys, hashes)).true_count:
                self._write(place, keys.filter(pc.invert(is_taken)))

    def _add(self, hashes: pa.Array) -> None:
        own = [place for place, part in enumerate(self.listed) if part["tenant"] == self.tenant]
        while len(hashes):
            if not own or len(self._hashes[own[-1]]) >= PART_KEYS:
                own.append(len(self.listed))
                self.listed.append({"tenant": self.tenant})
                self._hashes.append(unpack_hashes(""))
            held = self._hashes[own[-1]]
            room = PART_KEYS - len(held)
            self._write(own[-1], pa.concat_arrays([held, hashes[:room]]))
            hashes = hashes[room:]

    def _write(self, place: int, hashes: pa.Array) -> None:
        self._hashes[place] = hashes
        self.listed[place]["token"] = self.parts.write(f"keys{place}", pack_hashes([hashes]))


def _hash(values: list[str]) -> int:
    return int.from_bytes(blake2b(repr(values).encode(), digest_size=8).digest(), "little")
