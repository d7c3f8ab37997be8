"""Reads from the catalog what the log can say about each table, and what it would not show."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from apps.engine.cdc.postgresql.status import Entry, Publication
from apps.engine.connectors.postgresql.database import PostgreSQL
from apps.engine.connectors.tables import TableName

INDEXED = """
    SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid
        AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1])
    WHERE indrelid = c.oid AND {} ORDER BY attnum
"""
# The server passes over a deferrable primary key, as if there were none.
IS_IDENTITY = """
    indisvalid AND indimmediate
    AND CASE relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END
"""
# Renaming an enum's label, or altering a composite type, changes values however deeply they hold that type.
TYPES = """
    WITH RECURSIVE used(type) AS (
        SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384
        UNION SELECT part FROM used JOIN pg_type t ON t.oid = type, LATERAL (
            SELECT refobjid FROM pg_depend
            WHERE classid = t.tableoid AND objid = type AND refclassid = classid
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
        ) parts(part)
    )
    SELECT md5(string_agg(part, ',' ORDER BY part)) FROM used JOIN pg_type t ON t.oid = type, LATERAL (
        SELECT concat(oid, ' ', xmin) FROM pg_enum WHERE enumtypid = type
        UNION ALL SELECT concat(type, ' ', attnum, ' ', xmin) FROM pg_attribute
        WHERE attrelid = typrelid AND attnum > 0
    ) parts(part)
"""
# The table, and those of which it is a partition.
LINEAGE = "ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid)) || c.oid"
# The xmin of a catalog row shows even a change that was taken back, or a rewrite to the same type.
DEFINITION = f"""
    concat_ws('/', (SELECT md5(string_agg(concat(attnum, ' ', xmin), ',' ORDER BY attnum))
                    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0),
              ARRAY(SELECT (SELECT string_agg(xmin::text, ',' ORDER BY inhseqno) FROM pg_inherits
                            WHERE inhrelid = heir) FROM unnest({LINEAGE}) heir ORDER BY heir),
              CASE WHEN c.oid = root THEN ({TYPES}) END)
"""
# Names are looked up by joins, since to_regclass would look past the snapshot.
DESCRIBE = f"""
    WITH RECURSIVE family(place, root, member) AS (
        SELECT place, c.oid, c.oid
        FROM unnest(:schemas::name[], :names::name[]) WITH ORDINALITY asked(schema, name, place)
        JOIN pg_namespace n ON nspname = schema JOIN pg_class c ON relnamespace = n.oid AND relname = name
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f')
        UNION SELECT place, root, inhrelid FROM family JOIN pg_inherits ON inhparent = member
    )
    SELECT place, c.oid, nspname, relname, relkind, relfilenode, relpersistence = 'p',
           relam IN (0, 2) AND nspname <> '_timescaledb_internal', row_security_active(c.oid),
           pg_has_role(relowner, 'USAGE'), has_schema_privilege(n.oid, 'USAGE'),
           has_any_column_privilege(c.oid, 'SELECT'), relreplident = 'f',
           ARRAY({INDEXED.format("indisprimary")})::text[], ARRAY({INDEXED.format(IS_IDENTITY)})::text[],
           ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attgenerated <> '')::text[],
           {{definition}},
           ARRAY(SELECT ARRAY[objid::bigint, refobjid::bigint, xmin::text::bigint] FROM pg_depend
                 WHERE classid = c.tableoid AND refclassid = n.tableoid AND objsubid = 0
                   AND objid = ANY({LINEAGE}) ORDER BY objid),
           ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid),
           CASE WHEN current_setting('track_counts')::bool THEN concat_ws(
               ' ', pg_stat_get_tuples_inserted(c.oid), pg_stat_get_tuples_updated(c.oid),
               pg_stat_get_tuples_deleted(c.oid), relfilenode) END
    FROM family JOIN pg_class c ON c.oid = member JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relpersistence <> 't' ORDER BY place, c.oid <> root, c.oid
"""
READABLE = """
    SELECT nspname, relname, pg_has_role(relowner, 'USAGE') FROM pg_class c
    JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p') AND relpersistence = 'p' AND NOT relispartition
      AND nspname NOT IN ('pg_catalog', 'information_schema')
      AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
    ORDER BY 1, 2
"""
KINDS = {"v": "is a view", "m": "is a materialized view", "f": "is a foreign table"}


@dataclass(frozen=True)
class Relation:
    """A table itself, or one of its partitions or heirs."""

    oid: int
    schema: str
    relname: str
    kind: str
    file: int
    is_logged: bool
    is_heap: bool
    has_policies: bool
    is_ours: bool
    may_use_schema: bool
    may_select: bool
    logs_whole_rows: bool
    primary_key: Sequence[str]
    identity: Sequence[str]
    generated: Sequence[str]
    definition: str
    # For it and each table of which it is a partition: the OID, the schema's, and the xid that put it there.
    placements: Sequence[Sequence[int]]
    ancestors: Sequence[int]
    counters: str | None

    @property
    def name(self) -> TableName:
        return TableName(self.schema, self.relname)

    def can_be_published(self, version: int) -> bool:
        """Return False if the server would refuse its UPDATEs and DELETEs once it is published."""
        if version >= 180_000 and any(
            self.logs_whole_rows or name in self.identity for name in self.generated
        ):
            return False
        return self.logs_whole_rows or bool(self.identity)

    def find_entries(self, publication: Publication) -> list[Entry]:
        """Return all that puts it in a publication."""
        if publication.has_all_tables:
            return [Entry(0, publication.altered_by, False)]
        entries = [
            publication.tables[oid] for oid in (self.oid, *self.ancestors) if oid in publication.tables
        ]
        for _, schema, moved_by in self.placements:
            if entry := publication.schemas.get(schema):
                entries += [entry, Entry(schema, moved_by, False)]
        return entries


@dataclass(frozen=True)
class Family:
    """A table with all its partitions and heirs."""

    members: Sequence[Relation]  # the table itself comes first

    @property
    def root(self) -> Relation:
        return self.members[0]

    @cached_property
    def leaves(self) -> list[Relation]:
        """The members that hold rows."""
        return [member for member in self.members if member.kind != "p"]

    @cached_property
    def key(self) -> Sequence[str]:
        """The columns that tell its rows apart, if the log has their old values too."""
        for key in (self.root.primary_key, self.root.identity):
            if key and all(
                (leaf.logs_whole_rows or set(key) <= set(leaf.identity))
                and set(key).isdisjoint(leaf.generated)
                for leaf in self.leaves
            ):
                return key
        return ()

    def explain_unlogged(self) -> str:
        """Return why its rows may change with nothing written to the log, to follow "since", or ""."""
        if self.root.has_policies:
            return "row-level security decides which of its rows the connection's user sees"
        for member in self.members:
            if member.kind in KINDS:
                return f"{self._refer(member)} {KINDS[member.kind]}"
            if not member.is_logged:
                return f"{self._refer(member)} is unlogged"
            if not member.is_heap:
                return f"{self._refer(member)} is stored by an extension"
        return ""

    def explain_unpublishable(self, version: int) -> str:
        """Return why Towpath would never publish it, to follow "since", or ""."""
        if reason := self.explain_unlogged():
            return reason
        if not (self.root.primary_key or self.root.identity):
            return "it has no primary key"
        for leaf in self.leaves:
            if not leaf.can_be_published(version):
                lacks = "has no usable replica identity" if leaf.primary_key else "has no primary key"
                return f"{self._refer(leaf)} {lacks}, so publishing it would make its UPDATEs fail"
        return ""

    def list_unpublished(self, publication: Publication | None) -> list[Relation]:
        return [leaf for leaf in self.leaves if not (publication and leaf.find_entries(publication))]

    def is_filtered(self, publication: Publication) -> bool:
        return any(entry.is_filtered for leaf in self.leaves for entry in leaf.find_entries(publication))

    def hash_shape(self, publication: Publication | None, *more: object) -> str:
        parts: list[object] = [self.key, self.explain_unlogged(), more]
        for member in self.members:
            entries = member.find_entries(publication) if publication else []
            # A new file may be no more than VACUUM FULL. But a table that is not listed by name can be
            # unlogged for a while, and the TRUNCATE of a partition is not published as its root's.
            is_pinned = publication and member.oid in publication.tables and not publication.via_root
            entry_ids = [(entry.id, entry.added_by) for entry in entries]
            parts.append((member.oid, member.definition, entry_ids, 0 if is_pinned else member.file))
        return sha256(repr(parts).encode()).hexdigest()[:32]

    @property
    def hint(self) -> str:
        """Text that changes soon after its rows have, or "" if there is none."""
        if self.root.has_policies or any(one.kind in KINDS or not one.is_heap for one in self.members):
            return ""
        counters = [leaf.counters for leaf in self.leaves]
        return sha256(repr(counters).encode()).hexdigest()[:16] if all(counters) else ""

    def _refer(self, member: Relation) -> str:
        if member is self.root:
            return "it"
        return f"its {'partition' if self.root.kind == 'p' else 'child table'} {member.name}"


def list_guest_tables(source: PostgreSQL) -> list[TableName]:
    """Return the tables that the user may read, if it owns none of them."""
    rows = source.query(READABLE)
    return [] if any(is_ours for _, _, is_ours in rows) else [TableName(*row[:2]) for row in rows]


def describe_tables(
    source: PostgreSQL, tables: Sequence[TableName], *, with_shapes: bool
) -> dict[TableName, Family]:
    """Describe those of the tables that exist."""
    if not tables:
        return {}
    members = defaultdict(list)
    schemas, names = [table.schema for table in tables], [table.name for table in tables]
    sql = DESCRIBE.format(definition=DEFINITION if with_shapes else "''")
    for place, *row in source.query(sql, schemas=schemas, names=names):
        members[place].append(Relation(*row))
    return {tables[place - 1]: Family(family) for place, family in members.items()}
