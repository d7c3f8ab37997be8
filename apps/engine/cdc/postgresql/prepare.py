"""Sets a source up to log a step's tables, and takes that down again."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

from apps.engine.cdc.log import LogOptions, refuse
from apps.engine.cdc.postgresql import requirements
from apps.engine.cdc.postgresql.positions import Write
from apps.engine.cdc.postgresql.publication import (
    OwnPublication,
    find_recent,
    read_version_mark,
    wait_for_writers,
)
from apps.engine.cdc.postgresql.slot import ReplicationSlot
from apps.engine.cdc.postgresql.status import SHARED_PUBLICATION, Status, read_status, read_version
from apps.engine.cdc.postgresql.tables import Family, Relation, describe_tables
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor

# For transactions that began before their table was published: in the run that published it, and in later
# ones. A table that still has some is compared, so they hold up the other tables no longer than this.
FIRST_WAIT_SECONDS, LATER_WAIT_SECONDS = 10, 1
CLEAN_UP_SECONDS = 15


@dataclass(frozen=True)
class Prepared:
    status: Status
    families: Mapping[TableName, Family]
    unsettled: set[int]  # the OIDs of tables with changes that are neither visible nor published
    writes: Mapping[TableName, set[Write]]  # to published tables, that were open after `status` was read
    was_invalidated: bool  # whether the slot had to be replaced for that reason


def read_catalog(
    source: PostgreSQL, options: LogOptions, tables: Sequence[TableName] = (), *, with_shapes: bool = False
) -> tuple[Status, dict[TableName, Family]]:
    """Read in the source's snapshot if it has one, and else in a transaction that ends here."""
    if is_own := not source.in_transaction:
        source.begin_reading(jit="off")
    try:
        return read_status(source, options), describe_tables(source, tables, with_shapes=with_shapes)
    finally:
        if is_own:
            source.roll_back()


class Preparation:
    def __init__(self, source: PostgreSQL, options: LogOptions, tables: Sequence[TableName]) -> None:
        self.source, self.options, self.tables = source, options, tables
        self.slot, self.publication = (
            ReplicationSlot(source, options.name),
            OwnPublication(source, options.name),
        )
        self.makes_slot = self.makes_publication = False

    def run(self, joining: Sequence[TableName]) -> Prepared:
        if read_version(self.source) < requirements.MIN_VERSION:
            raise refuse(self.source.endpoint.name, [requirements.TOO_OLD])
        self._read()
        if (slot := self.status.slot) and slot.is_suitable and not slot.confirmed:
            ReplicationSlot(self.source, slot.name).wait_until_made()
            self._read()
        if blockers := requirements.list_blockers(self.status, self.families.values()):
            raise refuse(self.source.endpoint.name, blockers)
        was_invalidated = bool(self.status.slot and self.status.slot.is_lost)
        try:
            self._drop_outdated()
            has_added = self.status.manages_publication and self._publish()
            if not self.status.slot:
                self.makes_slot = True
                self.slot.create()
                self._read()
            unsettled, writes = self._settle(joining, FIRST_WAIT_SECONDS if has_added else LATER_WAIT_SECONDS)
        except BaseException:
            self._clean_up()
            raise
        return Prepared(self.status, self.families, unsettled, writes, was_invalidated)

    def _read(self) -> None:
        self.status, self.families = read_catalog(self.source, self.options, self.tables)

    def _drop_outdated(self) -> None:
        """Drop what Towpath has made and can no longer use, or what an owner's has replaced."""
        status, slot = self.status, self.status.own_slot
        is_replaced = status.own_publication and (self.options.publication or self._needs_shared())
        # A slot cannot decode what was written before its publication existed.
        drops_slot = slot and (self.options.slot or slot.is_lost or is_replaced or not status.publication)
        if drops_slot:
            self.slot.drop()
        if is_replaced:
            self.publication.drop()
        if drops_slot or is_replaced:
            self._read()

    def _needs_shared(self) -> bool:
        """Return whether an owner has published a table for Towpath that it could not publish itself."""
        shared = self.status.publications.get(SHARED_PUBLICATION)
        foreign = requirements.list_foreign(self.status, self.families.values()) if shared else []
        return any(not family.list_unpublished(shared) for family in foreign)

    def _publish(self) -> bool:
        """Make Towpath's publication hold the tables for which that is safe. Return whether any is new."""
        status, existing = self.status, self.status.publication
        listed = existing.tables.keys() if existing else set()
        wanted: dict[int, Relation] = {
            leaf.oid: leaf
            for family in self.families.values()
            if not family.explain_unpublishable(status.version)
            and all(leaf.is_ours or leaf.oid in listed for leaf in family.leaves)
            for leaf in family.leaves
        }
        if not existing:
            self.makes_publication = True
            self.publication.create()
        elif not (status.slot and existing.has_all_actions) or existing.via_root:
            self.makes_slot = not status.slot
            self.publication.reset()
        elif listed == wanted.keys():
            return False
        self.publication.remove(listed - wanted.keys())
        self.publication.add(added := [leaf for oid, leaf in wanted.items() if oid not in listed])
        if status.slot and not existing:
            [(flushed,)] = self.source.query("SELECT pg_current_wal_flush_lsn() - '0/0'")
            ReplicationSlot(self.source, status.slot.name).advance(int(flushed), is_far=True)
        self._read()
        return bool(added)

    def _settle(
        self, joining: Sequence[TableName], seconds: float
    ) -> tuple[set[int], dict[TableName, set[Write]]]:
        """Wait for the writes that the log may lack, which spares their tables a comparison."""
        status = self.status
        if not (status.slot and status.publication):
            message = (
                "The replication slot or its publication was dropped while the step was starting. Run again."
            )
            raise StepError("log_dropped", message, transient=True)
        published = {
            table: {leaf.oid for leaf in family.leaves if leaf.find_entries(status.publication)}
            for table, family in self.families.items()
        }
        recent = find_recent(status, (leaf for family in self.families.values() for leaf in family.leaves))
        awaited = recent.union(*(published.get(table, ()) for table in joining))
        writes = wait_for_writers(self.source, set().union(*published.values()), awaited, seconds)
        unsettled = recent & {oid for oid, _ in writes}
        if recent and not unsettled:
            self.publication.mark_settled(read_version_mark(status))
        return unsettled, {
            table: {(self.families[table].root.oid, xid) for oid, xid in writes if oid in leaves}
            for table, leaves in published.items()
        }

    def _clean_up(self) -> None:
        if not (self.makes_slot or self.makes_publication):
            return
        # The step's own session refuses all work after a Stop.
        monitor = Monitor()
        with (
            suppress(StepError, Stopped),
            monitor.stopping_after(CLEAN_UP_SECONDS),
            closing(PostgreSQL(self.source.endpoint, monitor)) as session,
        ):
            drop_own(session, self.options)


def drop_own(source: PostgreSQL, options: LogOptions) -> None:
    """Drop the slot and the publication that Towpath has made."""
    status, _ = read_catalog(source, options)
    if status.own_slot:
        ReplicationSlot(source, options.name).drop()
    if status.own_publication and status.is_standby:
        raise refuse(source.endpoint.name, requirements.list_blockers(status, ()))
    if status.own_publication:
        OwnPublication(source, options.name).drop()
