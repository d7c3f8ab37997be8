"""Reads a server's settings, and a step's slots and publications, in one statement."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from apps.engine.cdc.log import LogOptions
from apps.engine.cdc.postgresql.positions import Snapshot
from apps.engine.connectors.postgresql.database import PostgreSQL

# An owner's publication of this name is used without being named.
SHARED_PUBLICATION = "towpath"
SLOTS = """
    SELECT slot_name AS name, coalesce(confirmed_flush_lsn - '0/0', 0) AS confirmed,
           coalesce(restart_lsn - '0/0', 0) AS restart,
           wal_status = 'lost' OR to_jsonb(s) ->> 'invalidation_reason' IS NOT NULL AS is_lost,
           plugin = 'pgoutput' AND database = current_database() AND NOT temporary
               AND to_jsonb(s) -> 'two_phase' IS DISTINCT FROM 'true' AS is_suitable
    FROM pg_replication_slots s WHERE slot_name IN (:own, :slot)
"""
# Through to_jsonb, since row filters and column lists came with version 15.
LISTED = """
    SELECT prrelid::bigint, r.oid::bigint, r.xmin::text::bigint,
           coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL
    FROM pg_publication_rel r WHERE prpubid = p.oid
"""
SCHEMAS = """
    SELECT pnnspid::bigint, oid::bigint, xmin::text::bigint, false
    FROM pg_publication_namespace WHERE pnpubid = p.oid
"""
ENTRIES = (
    "SELECT json_object_agg(member, json_build_array(id, xid, is_filtered))"
    " FROM ({}) entry(member, id, xid, is_filtered)"
)
PUBLICATIONS = f"""
    SELECT pubname AS name, p.oid::bigint, p.xmin::text::bigint AS altered_by, puballtables AS has_all_tables,
           pubinsert AND pubupdate AND pubdelete AND pubtruncate AS has_all_actions, pubviaroot AS via_root,
           (SELECT description FROM pg_description d WHERE objoid = p.oid AND classoid = p.tableoid
               AND d.xmin = p.xmin) AS comment,
           ({ENTRIES.format(LISTED)}) AS tables, ({{schemas}}) AS schemas
    FROM pg_publication p WHERE pubname IN (:own, :publication)
"""
STATUS = f"""
    SELECT to_json(status) FROM (
        SELECT pg_current_snapshot()::text AS snapshot, is_standby,
               CASE WHEN is_standby THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_insert_lsn() END - '0/0'
                   AS inserted,
               CASE WHEN NOT is_standby THEN pg_current_wal_flush_lsn() - '0/0' END AS flushed,
               CASE WHEN NOT is_standby THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) END AS timeline,
               pg_size_bytes(current_setting('wal_segment_size')) AS segment_bytes,
               extract(epoch FROM pg_postmaster_start_time())::text AS started,
               current_setting('server_version_num')::int AS version,
               current_setting('wal_level') = 'logical' AS is_logical,
               current_setting('max_replication_slots')::int AS max_slots,
               (SELECT count(*) FROM pg_replication_slots) AS used_slots,
               current_database() AS database, rolname AS role, rds.oid IS NOT NULL AS is_rds,
               rolsuper OR rolreplication OR coalesce(pg_has_role(rds.oid, 'MEMBER'), false) AS may_replicate,
               has_database_privilege(current_database(), 'CREATE') AS may_create,
               (SELECT json_object_agg(name, s) FROM ({SLOTS}) s) AS slots,
               (SELECT json_object_agg(name, p) FROM ({PUBLICATIONS}) p) AS publications
        FROM pg_is_in_recovery() is_standby JOIN pg_roles ON rolname = current_user
        LEFT JOIN (SELECT oid FROM pg_roles WHERE rolname = 'rds_replication') rds ON true
    ) status
"""


@dataclass(frozen=True)
class Slot:
    name: str
    confirmed: int  # 0 while it is being made
    restart: int
    is_lost: bool
    is_suitable: bool


@dataclass(frozen=True)
class Entry:
    """What puts a table, or a schema, in a publication."""

    id: int
    added_by: int  # a transaction's id
    is_filtered: bool


@dataclass(frozen=True)
class Publication:
    name: str
    oid: int
    altered_by: int  # the id of the transaction that last set its options
    has_all_tables: bool
    has_all_actions: bool
    via_root: bool
    comment: str | None  # if that transaction wrote it
    tables: Mapping[int, Entry]
    schemas: Mapping[int, Entry]


@dataclass(frozen=True)
class Status:
    snapshot: Snapshot
    inserted: int  # an LSN past the commit of every transaction that the snapshot holds
    flushed: int
    timeline: str
    segment_bytes: int
    started: str
    version: int
    is_standby: bool
    is_logical: bool
    max_slots: int
    used_slots: int
    database: str
    role: str
    is_rds: bool
    may_replicate: bool
    may_create: bool
    slots: Mapping[str, Slot]
    publications: Mapping[str, Publication]
    options: LogOptions

    @property
    def slot(self) -> Slot | None:
        return self.slots.get(self.options.slot or self.options.name)

    @property
    def own_slot(self) -> Slot | None:
        return None if self.options.name == self.options.slot else self.slots.get(self.options.name)

    @property
    def own_publication(self) -> Publication | None:
        is_owners = self.options.name in (self.options.publication, SHARED_PUBLICATION)
        return None if is_owners else self.publications.get(self.options.name)

    @property
    def publication(self) -> Publication | None:
        if self.options.publication:
            return self.publications.get(self.options.publication)
        return self.own_publication or self.publications.get(SHARED_PUBLICATION)

    @property
    def manages_publication(self) -> bool:
        """Whether the publication is Towpath's own, or will be."""
        return not self.options.publication and self.publication is self.own_publication


def read_version(source: PostgreSQL) -> int:
    with source.calling() as connection:
        return connection.info.server_version


def read_status(source: PostgreSQL, options: LogOptions) -> Status:
    schemas = ENTRIES.format(SCHEMAS) if read_version(source) >= 150_000 else "NULL::json"
    [(found,)] = source.query(
        STATUS.format(schemas=schemas),
        own=options.name,
        slot=options.slot,
        publication=options.publication or SHARED_PUBLICATION,
    )
    found["snapshot"] = Snapshot(found["snapshot"])
    found["slots"] = {name: Slot(**slot) for name, slot in (found["slots"] or {}).items()}
    found["publications"] = {
        name: Publication(**one | {part: _read_entries(one[part]) for part in ("tables", "schemas")})
        for name, one in (found["publications"] or {}).items()
    }
    return Status(**found, options=options)


def _read_entries(found: Mapping[str, Any] | None) -> dict[int, Entry]:
    return {int(oid): Entry(*entry) for oid, entry in (found or {}).items()}
