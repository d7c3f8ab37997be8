"""How far in the source's log each table of a step is, according to the target's ledger.

A load stores the table's position in the table's stream. The step has a stream too, whose position holds for
each table that has not been written since, so that a run need not add a record for the unchanged ones.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from apps.engine.cdc.log import LoggedTable, LogOptions, Position
from apps.engine.connectors.database import Database, SqlSource, TableName
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.incremental.replica import hash_options
from apps.engine.job import Job
from apps.engine.ledger import NAME, Entry, Record

STREAMS_PER_QUERY = 200


def choose_options(spec: ReplicateSpec, job: Job, source: SqlSource, target: Database) -> LogOptions:
    """Name the step's slot. Another site may have a step of the same name, but not with the same target."""
    about = json.dumps([job.stream, source.endpoint.database, target.identify(NAME).key])
    return LogOptions(
        f"towpath_{sha256(about.encode()).hexdigest()[:20]}", spec.log.slot or "", spec.log.publication or ""
    )


def name_table_stream(step: str, table: str) -> str:
    """Return `Job.stream` for one table of a replicate step, as its own node has it."""
    return f"{step[:-1]}, {json.dumps(table)}]" if step.endswith("]") else f"{step}[{json.dumps(table)}]"


def name_step_stream(stream: str, table: str) -> str:
    """Return `Job.stream` for a replicate step, from that of one of its tables."""
    start = stream.removesuffix(f"{json.dumps(table)}]")
    return start[:-1] if start.endswith("[") else f"{start.removesuffix(', ')}]"


@dataclass
class Follower:
    """One table that follows the log."""

    item: Mapping[str, Any]
    copy: CopySpec
    source: TableName
    stream: str  # as in `Job.stream`
    latest: Record | None = None

    @property
    def state(self) -> Mapping[str, str]:
        """What its last load stored as `Replica.log_state`. It is empty until the table has joined."""
        state: Mapping[str, str] = ((self.latest and self.latest.state) or {}).get("log") or {}
        return state

    def make_state(self, logged: LoggedTable, job: Job, position: Position) -> dict[str, str]:
        return {"shape": logged.shape, "options": hash_options(self.copy, job), "position": position}


class Positions:
    def __init__(
        self, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]], job: Job, target: Database
    ) -> None:
        self.stream = f"{job.stream} > log"
        self.tables = [
            Follower(
                item,
                spec.make_copy(item),
                TableName(item["schema"], TableName.parse(item["table"]).name),
                name_table_stream(job.stream, item["table"]),
            )
            for item in items
        ]
        names = [self.stream, *(f"{one.stream} > {target.locate(one.item['target'])}" for one in self.tables)]
        ledger, size = target.open_ledger(), STREAMS_PER_QUERY
        self.latest, *records = (
            record for at in range(0, len(names), size) for record in ledger.read_each(names[at : at + size])
        )
        for table, record in zip(self.tables, records, strict=True):
            table.latest = record
        self.state: Mapping[str, Any] = (self.latest and self.latest.state) or {}

    def find_start(self, table: Follower) -> Position:
        """Return the position from which the log has all that a joined table lacks."""
        assert table.latest
        is_carried = self.state.get("tables", {}).get(table.item["table"]) == table.latest.seq
        return str((self.state if is_carried else table.state)["position"])

    def advance(self, entry: Entry, position: Position, seqs: Mapping[str, int]) -> None:
        """Record that these tables, whose streams end at these records, are at a position."""
        entry.extend(self.stream, self.latest, {"position": position, "tables": dict(seqs)})
