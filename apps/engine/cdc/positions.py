"""How far in the source's log each table of a step is, according to the target's ledger.

A table joins the log with the position that its first load stores in the table's stream. From then on the
step's own stream holds one position for all, so that a run need not add a record for an unchanged table.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from typing import Any, TypeVar

from apps.engine.cdc.log import LoggedTable, LogOptions, Position
from apps.engine.compare.varying import RUN_ID
from apps.engine.connectors import find_endpoint
from apps.engine.connectors.database import Database, SqlSource
from apps.engine.connectors.tables import TableName
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.replicate import LOG, ReplicateSpec
from apps.engine.incremental.replica import hash_options
from apps.engine.job import Job, Mark
from apps.engine.ledger import NAME, Entry, Ledger, Record

T = TypeVar("T")

TABLES_PER_QUERY = 200


def choose_options(spec: ReplicateSpec, job: Job, source: SqlSource, target: Database) -> LogOptions:
    """Name the step's slot. Another site may have a step of the same name, but not with the same target."""
    about = json.dumps([job.stream, source.endpoint.database, target.identify(NAME).key])
    return LogOptions(
        f"towpath_{sha256(about.encode()).hexdigest()[:20]}", spec.log.slot or "", spec.log.publication or ""
    )


def register(options: LogOptions, job: Job, source: SqlSource) -> None:
    job.register_log(options.name, source.name_server() if options.slot else "")


def name_table_stream(step: str, table: str) -> str:
    """Return `Job.stream` for one table of a replicate step, as its own node has it."""
    return f"{step[:-1]}, {json.dumps(table)}]" if step.endswith("]") else f"{step}[{json.dumps(table)}]"


def name_step_stream(stream: str, table: str) -> str:
    """Return `Job.stream` for a replicate step, from that of one of its tables."""
    start = stream.removesuffix(f"{json.dumps(table)}]")
    return start[:-1] if start.endswith("[") else f"{start.removesuffix(', ')}]"


def name_source(item: Mapping[str, Any]) -> TableName:
    return TableName(item["schema"], TableName.parse(item["table"]).name)


def hash_table_options(copy: CopySpec, job: Job) -> str:
    """Hash a table's options, without its names and without the values that differ in every run."""
    stable = {name.lower() for name in (*copy.target.key, *copy.target.scope)}
    varying = {name: "" for name in job.varying_constants if name.lower() not in stable}
    options = {
        "constants": copy.with_scope_columns().constants | varying,
        "source": copy.source.model_copy(update={"table": type(copy.source).__name__}),
        "target": copy.target.model_copy(update={"table": ""}),
    }
    if f":{RUN_ID}" not in (copy.where or "") and stable.isdisjoint(map(str.lower, copy.compute)):
        job = replace(job, parameters={**job.parameters, RUN_ID: None})
    return hash_options(copy.model_copy(update=options), job)


def split_for_queries(tables: Sequence[T]) -> Iterator[Sequence[T]]:
    return (tables[at : at + TABLES_PER_QUERY] for at in range(0, len(tables), TABLES_PER_QUERY))


def read_records(ledger: Ledger, streams: Sequence[str]) -> list[Record | None]:
    return [record for some in split_for_queries(streams) for record in ledger.read_each(some)]


@dataclass(eq=False)
class Follower:
    """One table that follows the log."""

    spec: ReplicateSpec
    item: Mapping[str, Any]
    stream: str  # as in `Job.stream`
    target: TableName
    latest: Record | None = None

    @cached_property
    def source(self) -> TableName:
        return name_source(self.item)

    @cached_property
    def copy(self) -> CopySpec:
        return self.spec.make_copy(self.item)

    @property
    def route(self) -> str:
        return f"{self.item['table']} > {self.target}"

    @property
    def ledger_stream(self) -> str:
        return f"{self.stream} > {self.target}"

    @property
    def seq(self) -> int:
        return self.latest.seq if self.latest else 0

    @property
    def is_gone(self) -> bool:
        """Whether a run has reported that the source lacks the table."""
        return bool(self.latest and self.latest.state and self.latest.state.get("gone"))

    @property
    def state(self) -> Mapping[str, Any]:
        """What its last load stored: see `describe_load`. It is empty until the table has joined."""
        state: Mapping[str, Any] = ((self.latest and self.latest.state) or {}).get("log") or {}
        return state


class Positions:
    """Reads the ledger in a few statements, however many tables there are."""

    def __init__(
        self, spec: ReplicateSpec, items: Sequence[Mapping[str, Any]], job: Job, target: Database
    ) -> None:
        self.spec, self.job, self.stream = spec, job, f"{job.stream} > {LOG}"
        ledger, own_schema = target.open_ledger(), target.locate(NAME).schema
        self.latest = ledger.read_latest(self.stream)
        self.seq = self.latest.seq if self.latest else 0
        self.state: Mapping[str, Any] = (self.latest and self.latest.state) or {}
        # By route, the record at which each table's stream ended when the position was stored.
        self.seqs: Mapping[str, int] = self.state.get("tables", {})
        self.tables = []
        for item in items:
            asked = TableName.parse(item["target"])
            stream = name_table_stream(job.stream, item["table"])
            table = Follower(spec, item, stream, TableName(asked.schema or own_schema, asked.name))
            if table.route not in self.seqs:
                table.target = target.locate(item["target"])
            self.tables.append(table)
        records = read_records(ledger, [table.ledger_stream for table in self.tables])
        for table, record in zip(self.tables, records, strict=True):
            table.latest = record
        self.address = hash_address(spec, job)
        self._options: dict[object, str] = {}

    def find_start(self, table: Follower) -> Position:
        """Return the position from which the log has all that a joined table lacks, unless it has a gap."""
        if self.seqs.get(table.route) == table.seq:
            return str(self.state["position"])
        # A first load's own position holds until the step stores one without the table.
        return str(table.state["position"]) if table.state.get("step_seq") == self.seq else ""

    def explain_gap(self, table: Follower) -> str:
        """Return why a joined table has no position in this log, to follow "since", or "" if it has one."""
        if table.state["address"] != self.address:
            return "the source has another address, slot or publication"
        if table.is_gone:
            return "it was gone from the source"
        if table.state["seq"] != table.seq:
            return "its last load was undone"
        return "" if self.find_start(table) else "an earlier run left it out"

    def explain_change(self, table: Follower, logged: LoggedTable) -> str:
        """Return why rows that the log does not name may differ, to follow "since", or "" if none can."""
        if logged.shape != table.state["shape"]:
            return "it was altered or emptied at the source"
        keys = self.spec.find_options(table.source.schema, table.source.name)
        if (kind := (*keys[:1], bool(table.item.get("is_parent")))) not in self._options:
            job = replace(self.job, varying_constants=self.job.list_varying(table.copy))
            self._options[kind] = hash_table_options(table.copy, job)
        return "its options have changed" if self._options[kind] != table.state["options"] else ""

    def have_moved(self, ledger: Ledger, tables: Sequence[Follower]) -> bool:
        """Return whether the step's stream, or that of one of these tables, was written since it was read."""
        found = read_records(ledger, [self.stream, *(table.ledger_stream for table in tables)])
        before = [self.latest, *(table.latest for table in tables)]
        return [record and record.seq for record in found] != [record and record.seq for record in before]

    def advance(self, entry: Entry, shown: str, state: Mapping[str, Any]) -> None:
        """Store the step's state. `shown` is its position as people see it."""
        about = {"step": self.job.stream, "target": LOG, "column": "log position"}
        seq = entry.extend(self.stream, self.latest, {**state, **about, "watermark": shown})
        entry.add_mark(Mark(self.job.stream, LOG, seq, about["column"], self.state.get("watermark"), shown))


def hash_address(spec: ReplicateSpec, job: Job) -> str:
    """Return a hash that changes when the step may be reading another log."""
    about = [
        find_endpoint(job.endpoints, spec.source.connection).full_address,
        spec.log.slot,
        spec.log.publication,
    ]
    return sha256(json.dumps(about).encode()).hexdigest()[:16]
