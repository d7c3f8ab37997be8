"""Reads from a source's log which rows of a replica the next run will compare. It moves and makes nothing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from apps.engine.cdc import open_log
from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import Position
from apps.engine.cdc.logged_keys import Keys, cast_keys
from apps.engine.cdc.positions import Follower, Positions, choose_options, name_step_stream
from apps.engine.compare.hashes import Hashes
from apps.engine.compare.last_load import hash_batch
from apps.engine.compare.normalize import RowFormat, is_predictable
from apps.engine.compare.round_trip import RoundTrip
from apps.engine.connectors import connect_database
from apps.engine.connectors.database import Database
from apps.engine.definition.copy import Replica
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.load.plan import Plan
from apps.engine.transform.reader import TransformedReader
from apps.engine.verify.evidence import NamedRows, sort_hashes


@dataclass(frozen=True)
class LoggedChanges:
    """What the log says about a table since its position. The reasons are worded to follow "since"."""

    rows: NamedRows | None = None  # no others have changed
    reason: str = ""  # why any row may have changed
    loss: str = ""  # why the log cannot be read from the position
    error: str = ""  # why it cannot be read at all, as a sentence


class LogPeek:
    """Reads the log after the comparison, so that it covers every transaction that the comparison saw."""

    def __init__(self, replica: Replica, job: Job, target: Database) -> None:
        assert replica.step
        self.step, self.item, self.target = replica.step, replica.item, target
        stream = name_step_stream(job.stream, replica.item["table"])
        self.job = replace(job, stream=stream, list_varying=lambda copy: job.varying_constants)

    def read(self, plan: Plan, rows: TransformedReader, *, with_keys: bool) -> LoggedChanges:
        """Unless `with_keys`, only find out whether the position is lost."""
        table, start = self._find_start()
        while table.state:
            try:
                found = self._read_from(table, start, plan, rows, with_keys=with_keys)
            except StepError as error:
                if error.transient:
                    raise
                return LoggedChanges(error=error.message)
            # A run that has nothing for this table takes no lock on it, and moves the slot meanwhile.
            before, (table, start) = start, self._find_start()
            if not found.loss or start == before:
                return found
        return LoggedChanges()

    def _find_start(self) -> tuple[Follower, Position]:
        with ExitStack() as stack:
            target = self.target
            if not target.one_writer:  # The comparison's transaction may show the ledger as it was.
                target = stack.enter_context(connect_database(target.endpoint, self.job.monitor))
            self.positions = Positions(self.step, [self.item], self.job, target)
        [table] = self.positions.tables
        return table, self.positions.find_start(table) if table.state else ""

    def _read_from(
        self, table: Follower, start: Position, plan: Plan, rows: TransformedReader, *, with_keys: bool
    ) -> LoggedChanges:
        job, name = self.job, table.source
        with (
            connect_database(job.endpoints[self.step.source.connection], job.monitor) as source,
            ChangedKeys() as changes,
        ):
            log = open_log(source, choose_options(self.step, job, source, self.target))
            if not (logged := log.open_snapshot([name]).get(name)):
                return LoggedChanges(reason="it is gone from the source")
            if gap := self.positions.explain_gap(table):
                return LoggedChanges(reason=gap if with_keys else "")
            if loss := log.explain_lost(start):
                return LoggedChanges(loss=loss)
            if with_keys and (reason := self.positions.explain_change(table, logged)):
                return LoggedChanges(reason=reason)
            # A table whose keys the log cannot name is always loaded in full, which leaves sums of its rows.
            if not with_keys or logged.obstacle or not (keyed := _narrow(plan, rows, logged.key)):
                return LoggedChanges()
            log.read({name: start}, changes)
            if changes.loss or name in changes.reasons:
                return LoggedChanges(reason=changes.reasons.get(name, ""), loss=changes.loss)
            keys = partial(changes.read, name, logged.key)
            hashes = sort_hashes(self._hash(keyed, rows, keys))
            return LoggedChanges(NamedRows(RowFormat(keyed, is_target=False), hashes))

    def _hash(self, keyed: Plan, rows: TransformedReader, keys: Keys) -> Iterator[Hashes]:
        """Yield the keys' hashes, both as the source has them and as the target prints them."""
        row_format, pairs = RowFormat(keyed, is_target=False), zip(keyed.sources, keyed.targets, strict=True)
        doubtful = [place for place, pair in enumerate(pairs) if not is_predictable(*pair)]
        trip = RoundTrip(self.target, keyed, doubtful)
        for batch in cast_keys(rows, keyed, self.target, keys):
            if len(batch.data):
                for columns in [batch.data.columns, *([trip.convert(batch.data)[0]] if doubtful else [])]:
                    yield hash_batch(row_format, row_format.normalize(columns))[0]
        trip.drop()


def _narrow(plan: Plan, rows: TransformedReader, logged_key: Sequence[str]) -> Plan | None:
    """Return a plan of the columns that hold the logged key, or None if the copy lacks some of it."""
    places = [
        place
        for place, name in enumerate(plan.names)
        if plan.fed.get(name) in logged_key and rows.masks.get(plan.sources[place].name) != "null"
    ]
    names = [plan.names[place] for place in places]
    if not logged_key or {plan.fed[name] for name in names} != set(logged_key):
        return None
    sources, targets = [plan.sources[at] for at in places], [plan.targets[at] for at in places]
    return replace(plan, sources=sources, targets=targets, key=names)
