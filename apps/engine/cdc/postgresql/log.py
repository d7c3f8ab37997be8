"""Reads the keys that changed from a replication slot, through `pgoutput`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.log import ChangeLog, LoggedTable, LogOptions, Position, Requirement, Retention, Stretch
from apps.engine.cdc.postgresql import requirements
from apps.engine.cdc.postgresql.pgoutput import Decoder
from apps.engine.cdc.postgresql.positions import NO_COMMIT, Place, Write, format_lsn
from apps.engine.cdc.postgresql.prepare import Preparation, Prepared, drop_own, read_catalog
from apps.engine.cdc.postgresql.publication import OwnPublication, read_version_mark
from apps.engine.cdc.postgresql.slot import ReplicationSlot, wait_for_flush
from apps.engine.cdc.postgresql.status import Status, read_version
from apps.engine.cdc.postgresql.tables import Family, list_guest_tables
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.postgresql.used_tables import check_used
from apps.engine.connectors.tables import TableName
from apps.engine.errors import SourceMoved, StepError, Stopped

EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
FAR_BYTES = 1024 * 1024
MOVED = "the replication slot was dropped or moved on, or the target was restored from a backup"
INVALIDATED = "the server has invalidated the replication slot, as it does past max_slot_wal_keep_size"
RESTORED = "the source was restored to an earlier point"
# By the error's code, why a stretch will never be decoded. Comparing gets past it.
UNDECODABLE = {
    "undefined_object": "the replication slot or the publication was dropped",
    "object_not_in_prerequisite_state": INVALIDATED,
    "undefined_file": "the server has removed a part of the log",
    "configuration_limit_exceeded": "decoding the log needs more than the server's temp_file_limit",
    "program_limit_exceeded": "a changed row is too large to decode",
    "character_not_in_repertoire": "a changed row has text that is not valid in its encoding",
    "untranslatable_character": "a changed row has text that is not valid in its encoding",
    "internal_error": "the server failed to decode the log",
}
# Every change to a row gives it another place or another xmin.
FINGERPRINT = """
    SELECT concat(count(*), ' ', sum(hashtidextended(ctid, tableoid::bigint << 32 | xmin::text::bigint)))
    FROM {}
"""


class WriteAheadLog(ChangeLog):
    def __init__(self, source: PostgreSQL, options: LogOptions) -> None:
        self.source, self.options = source, options
        self.slot = ReplicationSlot(source, options.slot or options.name)
        self._prepared: Prepared | None = None
        self._places: set[Place] = set()  # that the caller has, and from which the log can be read
        self._is_far = True

    def prepare(self, tables: Sequence[TableName], joining: Sequence[TableName] = ()) -> Position:
        self.source.roll_back()
        self._prepared = Preparation(self.source, self.options, tables).run(joining)
        status = self._prepared.status
        assert status.slot
        doubted = tuple(sorted(self._list_writes(joining)))
        return str(Place(status.slot.confirmed, *self._identify(status), doubted=doubted))

    def _list_writes(self, tables: Iterable[TableName]) -> set[Write]:
        writes = self._prepared.writes if self._prepared else {}
        return {write for table in tables for write in writes.get(table, ())}

    def _identify(self, status: Status) -> tuple[str, int]:
        server = f"{self.source.identify_server()}/{status.timeline}"
        return server, status.publication.oid if status.publication else 0

    def open_snapshot(self, tables: Sequence[TableName]) -> dict[TableName, LoggedTable]:
        self.source.roll_back()
        self.source.begin_reading(jit="off")
        self._status, self._families = read_catalog(self.source, self.options, tables, with_shapes=True)
        self._places = set()
        return {table: self._describe(table, family) for table, family in self._families.items()}

    def _describe(self, table: TableName, family: Family) -> LoggedTable:
        status, publication = self._status, self._status.publication
        # The hint is from before the snapshot, which so holds every write that the hint counts.
        earlier = self._prepared.families.get(table) if self._prepared else None
        is_settled = self._is_settled(family)
        shape = family.hash_shape(
            publication, publication and publication.oid, read_version_mark(status), is_settled
        )
        obstacle = family.explain_unlogged() or self._explain_unpublished(family)
        if not (obstacle or is_settled):
            obstacle = "a transaction that began before it was published may still be open"
        return LoggedTable(shape, family.key, obstacle, hint=earlier.hint if earlier and obstacle else "")

    def _is_settled(self, family: Family) -> bool:
        """Return whether `prepare` saw it published as it is now, and outwaited its earlier writers."""
        if not (self._prepared and (now := self._status.publication)):
            return True
        before = self._prepared.status
        if not before.publication or read_version_mark(before) != read_version_mark(self._status):
            return False
        return all(
            leaf.oid not in self._prepared.unsettled
            and leaf.find_entries(now) == leaf.find_entries(before.publication)
            for leaf in family.leaves
        )

    def _explain_unpublished(self, family: Family) -> str:
        status, publication = self._status, self._status.publication
        if publication and not family.list_unpublished(publication):
            if family.is_filtered(publication):
                return f"the publication {publication.name} has a row filter or a column list for it"
            if not publication.has_all_actions:
                return f"the publication {publication.name} leaves out some kinds of change"
            return ""
        if (reason := family.explain_unpublishable(status.version)) or not self._prepared:
            return reason
        if not requirements.list_foreign(status, [family]):
            return "it could not be locked to publish it, which the next run will try again"
        return requirements.explain_foreign(status, family, self._families.values())

    def explain_lost(self, position: Position) -> str:
        status, place = self._status, Place.parse(position)
        server, publication = self._identify(status)
        if place.server != server:
            return "the source is another server, or has failed over or been restored"
        if place.lsn > status.inserted:
            return RESTORED
        if (self._prepared and self._prepared.was_invalidated) or (status.slot and status.slot.is_lost):
            return INVALIDATED
        # First, since Towpath replaces its own slot along with the publication.
        if status.publication and place.publication != publication:
            return "the publication was dropped or replaced"
        if not (status.publication and status.slot and 0 < status.slot.confirmed <= place.lsn):
            return MOVED
        self._places.add(place)
        return ""

    def read(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> Stretch:
        status, slot, publication = self._status, self._status.slot, self._status.publication
        for position in set(starts.values()):
            if reason := self.explain_lost(position):
                changes.lose(reason)
        if not (slot and publication) or status.is_standby or self._was_advanced(slot.confirmed):
            changes.lose(MOVED)
            return self._skip(starts, changes)
        places, end = self._places, wait_for_flush(self.source, status)
        commits = {place.commit for place in places}
        # The slot falls back in a crash, so it may give again what the target has.
        applied = min(commits, default=NO_COMMIT)[0]
        decoder = Decoder(self._map_relations(), starts, status.snapshot, changes, applied)
        snapshot = sha256(f"{status.started} {status.snapshot.text}".encode()).hexdigest()[:16]
        if end > slot.confirmed and {(place.lsn, place.snapshot) for place in places} != {(end, snapshot)}:
            decoder.unseen = {commit for commit in commits if commit[0] >= slot.confirmed}
            if reason := self._decode(publication.name, end, decoder):
                changes.lose(reason)
                return self._skip(starts, changes)
            if decoder.unseen:
                changes.lose(RESTORED)
                commits = set()
        end = max(min(end, decoder.first_lacking or end), slot.confirmed)
        self._is_far = end - slot.confirmed > FAR_BYTES
        doubted = self._review_doubts(starts, changes)
        return Stretch(
            str(Place(end, *self._identify(status), max({*commits, decoder.last}), snapshot, doubted)),
            decoder.transactions,
            EPOCH + timedelta(microseconds=decoder.first[1]) if decoder.transactions else None,
            bytes=max(end - min((place.lsn for place in places), default=slot.confirmed), 0),
            # A crash empties an unlogged table without any transaction.
            is_silent={place.snapshot for place in places} == {snapshot}
            and all(one.is_logged for family in self._families.values() for one in family.members),
        )

    def _was_advanced(self, confirmed: int) -> bool:
        """Return whether the slot may have passed the commit of a write that began after `prepare`."""
        return bool(self._prepared and confirmed > self._prepared.status.flushed)

    def _decode(self, publication: str, end: int, decoder: Decoder) -> str:
        """Return why the stretch could not be read whole, or ""."""
        try:
            self.slot.peek(publication, end, decoder)
        except StepError as error:
            if error.code not in UNDECODABLE:
                raise
            return UNDECODABLE[error.code]
        # Someone may have moved the slot since the snapshot.
        confirmed = self.slot.read_confirmed()
        if not confirmed or self._was_advanced(confirmed) or any(one.lsn < confirmed for one in self._places):
            return MOVED
        decoder.unseen = {commit for commit in decoder.unseen if commit[0] >= confirmed}
        return ""

    def _skip(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> Stretch:
        """Return a stretch that could not be decoded. It ends where the log did before the snapshot."""
        end = self._prepared.status.flushed if self._prepared else 0
        doubted = self._review_doubts(starts, changes)
        return Stretch(str(Place(end, *self._identify(self._status), doubted=doubted)))

    def _review_doubts(self, starts: Mapping[TableName, Position], changes: ChangedKeys) -> tuple[Write, ...]:
        """Have the tables compared whose doubted writes have ended. Return those to doubt from now on."""
        has_ended = self._status.snapshot.holds
        doubted = {write for place in self._places for write in place.doubted}
        ended = {oid for oid, xid in doubted if has_ended(xid)}
        for table, family in self._families.items():
            if table in starts and family.root.oid in ended:
                changes.add_all(table, "a transaction has ended whose changes the log may lack")
        doubted |= self._list_writes(one for one in self._families if changes.loss or one not in starts)
        return tuple(sorted((oid, xid) for oid, xid in doubted if not has_ended(xid)))

    def _map_relations(self) -> dict[int, dict[TableName, Sequence[str]]]:
        tables: dict[int, dict[TableName, Sequence[str]]] = defaultdict(dict)
        for table, family in self._families.items():
            # A publication may give a partition's rows as those of a table above it.
            for oid in (*(member.oid for member in family.members), *family.root.ancestors):
                tables[oid][table] = family.key
        return dict(tables)

    def fingerprint(self, table: TableName) -> str:
        family = self._families[table]
        if not family.hint or not self.source.query(
            "SELECT WHERE has_table_privilege(:oid::oid, 'SELECT')", oid=family.root.oid
        ):
            return ""
        return str(self.source.query(FINGERPRINT.format(table.sql))[0][0])

    def check_snapshot(self, tables: Sequence[TableName]) -> None:
        if not tables:
            return
        # Only another session can answer after a failed statement, or see that a partition has left since.
        is_failed = self.source.has_failed_transaction
        if not is_failed:
            check_used(self.source)
        if doubted := [table for table in tables if is_failed or self._has_members(table)]:
            _, now = read_catalog(self.source.side_session, self.options, doubted, with_shapes=True)
            for table in doubted:
                if _list_storage(now.get(table)) != _list_storage(self._families.get(table)):
                    raise SourceMoved(table)

    def _has_members(self, table: TableName) -> bool:
        family = self._families.get(table)
        return bool(family and (len(family.members) > 1 or family.root.kind == "p"))

    def confirm(self, position: Position) -> None:
        self.source.roll_back()
        try:
            with suppress(Stopped):
                self.slot.advance(Place.parse(position).lsn, is_far=self._is_far)
        except StepError as error:
            self.source.monitor.log(
                f"The replication slot was not advanced. The next run will do so. {error.message}"
            )

    def format_position(self, position: Position) -> str:
        return format_lsn(Place.parse(position).lsn)

    def list_requirements(self, tables: Sequence[TableName] = ()) -> list[Requirement]:
        if read_version(self.source) < requirements.MIN_VERSION:
            return [requirements.TOO_OLD]
        status, found = read_catalog(self.source, self.options, tables)
        if not (tables or status.publication):
            # Whichever tables such a user will choose, only their owner can publish them.
            status, found = read_catalog(self.source, self.options, list_guest_tables(self.source))
        blockers = requirements.list_blockers(status, found.values())
        return (
            blockers if status.is_standby else [*blockers, *requirements.check_tables(status, found.values())]
        )

    def _read_status(self) -> Status | None:
        """Return None for a server on which Towpath can have made nothing."""
        if read_version(self.source) < requirements.MIN_VERSION:
            return None
        return read_catalog(self.source, self.options)[0]

    def measure(self) -> Retention | None:
        status = self._read_status()
        if not (status and (slot := status.slot) and slot.is_suitable):
            return None
        size = 0 if slot.is_lost or not slot.restart else max(status.inserted - slot.restart, 0)
        return Retention(slot.name, size, slot.is_lost)

    def unpublish_keyless(self) -> None:
        status = self._read_status()
        if status and status.own_publication and not status.is_standby:
            OwnPublication(self.source, self.options.name).remove_keyless(status.own_publication)

    def release(self) -> None:
        self.source.roll_back()
        if not (status := self._read_status()):
            return
        if self.options.slot and status.slot and status.slot.is_suitable:
            self.slot.advance(status.flushed or status.inserted, is_far=True)
        drop_own(self.source, self.options)


def _list_storage(family: Family | None) -> list[tuple[int, int, str]]:
    return [(one.oid, one.file, one.definition) for one in family.members] if family else []
