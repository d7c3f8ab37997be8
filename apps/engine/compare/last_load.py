"""Records what a load took from its source, so that verify can tell later changes there from tampering."""

import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from apps.engine.columns import Batch, Reject, find_name
from apps.engine.compare.differences import Differences, Observer
from apps.engine.compare.digest import Digest, Sums, mix_keys
from apps.engine.compare.hashes import KEY, ROW_HASH, Hashes
from apps.engine.compare.normalize import RowFormat
from apps.engine.compare.rejected_keys import narrow_to_key
from apps.engine.compare.target_rows import read_target
from apps.engine.compare.varying import list_varying
from apps.engine.connectors.base import Connector
from apps.engine.connectors.database import Database
from apps.engine.connectors.postgresql import row_versions
from apps.engine.connectors.tables import ALL_ROWS
from apps.engine.definition.copy import CopySpec
from apps.engine.job import Job
from apps.engine.load.plan import Plan
from apps.engine.load.scope import match_scope
from apps.engine.load.state_parts import StateParts
from apps.engine.transform.reader import TransformedReader

# Rows that went to PostgreSQL undecoded are read back to be hashed, up to this many.
MAX_READ_BACK_ROWS = 20_000
MAX_REFUSED_ROWS = 10_000


def plan_verification(plan: Plan, reader: TransformedReader, spec: CopySpec, source: Connector) -> Plan:
    """Return the plan by which verify compares. A replace gets a key, and varying columns become stamps."""
    names = {given.name: column.name for given, column in zip(plan.sources, plan.targets, strict=True)}
    key = list(plan.key)
    if spec.target.mode == "replace":
        choices = spec.target.key, plan.table.key, [names.get(name, "") for name in reader.key]
        matches = ([find_name(name, plan.names) or "" for name in choice] for choice in choices)
        key = next((found for found in matches if all(found) and set(found) - set(plan.scope)), [])
    varying = [names[name] for name in sorted(list_varying(reader, spec, source)) if name in names]
    unstable = [name for name in varying if name not in (*key, *plan.scope)]
    return replace(plan, key=key, stamps=[*plan.stamps, *unstable])


def hash_batch(row_format: RowFormat, rows: pa.RecordBatch) -> tuple[Hashes, Hashes]:
    """Return the hashes of normalized rows' keys, and those of their compared columns."""
    records = row_format.hash(rows)
    return records[:, KEY], records[:, ROW_HASH]


def hash_reject(reject: Reject) -> str:
    """Return a hash of a rejected row that has been redacted."""
    return xxh3_64_hexdigest(json.dumps(reject.row, sort_keys=True).encode())


@dataclass(frozen=True)
class LastLoad:
    """What a stream's state holds about its last load. The sums are in a part of the state."""

    scope: dict[str, str] = field(default_factory=dict)
    key: list[str] = field(default_factory=list)  # the columns that were hashed, in order
    columns: list[str] = field(default_factory=list)
    slot: int = 0
    token: str = ""  # of the part, if there is one
    summed_rows: int = 0
    writer: str | None = None  # the transaction that wrote all rows, where they were not hashed
    rows: int = 0  # how many it wrote
    refused: list[str] = field(default_factory=list)  # the hashes of the rows that the target refused

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> Self:
        return cls(**state.get("last_load", {}))

    @classmethod
    def describe(cls, plan: Plan) -> Self:
        row_format = RowFormat(plan, is_target=False)
        key, columns = ([plan.names[at] for at in one] for one in (row_format.key, row_format.compared))
        return cls(dict(plan.scope), key, columns)

    def read_sums(self, parts: StateParts) -> tuple[Sums | None, Sums | None]:
        """Return the sums of the keys, and those of the rows."""
        keys, _, rows = ((self.token and parts.read(f"sums{self.slot}", self.token)) or "").partition(" ")
        return Sums(keys) if keys else None, Sums(rows) if rows else None


class LoadRecorder:
    """Follows one load into a table, and returns what to add to its stream's state."""

    def __init__(
        self, spec: CopySpec, job: Job, source: Connector, state: Mapping[str, Any], parts: StateParts
    ) -> None:
        self.spec, self.job, self.source, self.parts = spec, job, source, parts
        self.old, self.new = LastLoad.read(state), LastLoad()
        self.is_whole = False  # set by the caller, if the load reads all of the source's rows
        self.refused: list[str] = []
        self._digest: Digest | None = None
        self._keys: Sums | None = None  # the sums of the keys, where the rows have none
        self.rereads_refused = False  # set by the caller, if the load may take rows that were refused before

    def begin(self, plan: Plan, reader: TransformedReader) -> None:
        if self.is_whole and not self.spec.explain_unverifiable():
            # By the time of a verify, this load has filled its new columns.
            self._plan = plan_verification(replace(plan, new=()), reader, self.spec, self.source)
            self.new, self._digest = LastLoad.describe(self._plan), Digest()

    def share_hashes(self, plan: Plan) -> Observer | None:
        """Return a function that takes a comparison's hashes, if it hashes the same columns as verify."""
        return self._digest.add if self._digest and LastLoad.describe(plan) == self.new else None

    def watch(self, batches: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Hash the source's rows as they pass, once they are cast."""
        if not (digest := self._digest):
            yield from batches
            return
        row_format = RowFormat(self._plan, is_target=False)
        for batch in batches:
            if len(batch.data):
                digest.add(*hash_batch(row_format, row_format.normalize(batch.data.columns)))
            yield batch

    def note_relayed(self, target: Database, rows: int) -> None:
        """Record rows that went undecoded into an empty scope of a PostgreSQL table."""
        if not self._digest:
            return
        plan = self._plan
        if not row_versions.stores_as_sent(target, plan.table.name):
            self._digest = None
        elif rows > MAX_READ_BACK_ROWS:
            writer = row_versions.find_writer(target, plan.table.name, match_scope(plan.scope))
            self.new, self._digest = replace(self.new, writer=writer, rows=rows), None
            # The next load by a cursor ends what the writer shows, and updates these sums instead.
            if self.spec.incremental and self.spec.deletes != "keep":
                self._keys = _read_back(target, narrow_to_key(plan)).keys
                self.new = replace(self.new, summed_rows=rows)
        elif rows:
            self._digest = _read_back(target, plan)

    def note_keys(self, found: Differences, read: Digest, unread: int) -> None:
        """Sum the source's keys after a comparison of keys, which `read` them all but for `unread`."""
        if self.is_whole or self.spec.deletes == "keep":
            return
        plan, layout = found.plan, LastLoad.describe(found.plan)
        self.new = LastLoad(layout.scope, layout.key, summed_rows=read.count + unread)
        if not unread:
            self._keys = read.keys
        elif (self.old.scope, self.old.key) == (layout.scope, layout.key):
            self._keys = self.old.read_sums(self.parts)[0]
        if not self._keys:
            self.new = LastLoad()
        elif unread:
            for batches, is_target in ((found.read_missing(), False), (found.read_extra(), True)):
                for batch in batches:
                    keys = hash_key_columns(plan, layout.key, batch.data, is_target=is_target)
                    self._keys.add(keys, -mix_keys(keys) if is_target else mix_keys(keys))

    def note_refused(self, reject: Reject) -> None:
        if len(self.refused) < MAX_REFUSED_ROWS:
            self.refused.append(hash_reject(reject))

    def conclude(self) -> dict[str, Any]:
        if self.spec.explain_unverifiable():
            return {}
        old, new, refused, counts = self.old, self.new, self.refused, self.job.monitor.counts
        if not (self.is_whole or self.rereads_refused):
            refused = list(dict.fromkeys([*refused, *old.refused]))[:MAX_REFUSED_ROWS]
        is_idle = not (self.is_whole or counts.loaded or counts.deleted)
        if self._digest:
            self.new = replace(new, summed_rows=self._digest.count)
            new = self._store(f"{self._digest.keys.pack()} {self._digest.rows.pack()}")
        elif is_idle and (not self._keys or self._keys == old.read_sums(self.parts)[0]):
            new = old
        elif self._keys:
            new = self._store(self._keys.pack())
        return {"last_load": asdict(replace(new, refused=refused))}

    def _store(self, content: str) -> LastLoad:
        old = self.old
        if old.token and self.parts.read(f"sums{old.slot}", old.token) == content:
            return replace(self.new, slot=old.slot, token=old.token)
        # With two slots, the sums of the load before are still there after an Undo.
        slot = 1 - old.slot
        return replace(self.new, slot=slot, token=self.parts.write(f"sums{slot}", content))


def _read_back(target: Database, plan: Plan) -> Digest:
    digest, row_format = Digest(), RowFormat(plan, is_target=True)
    for found in filter(len, read_target(target, plan, ALL_ROWS, (), None)):
        digest.add(*hash_batch(row_format, row_format.normalize(found.columns)))
    return digest


def hash_key_columns(plan: Plan, key: Sequence[str], rows: pa.RecordBatch, *, is_target: bool) -> Hashes:
    """Return the hashes of the keys in rows that need have no other column. `key` leaves out the scope."""
    places = [plan.names.index(name) for name in key]
    sources, targets = [plan.sources[at] for at in places], [plan.targets[at] for at in places]
    row_format = RowFormat(replace(plan, sources=sources, targets=targets), is_target=is_target)
    return hash_batch(row_format, row_format.normalize(rows.select(key).columns))[0]
