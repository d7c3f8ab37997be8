"""Says which settings and grants a source lacks, with the SQL that its owner can run."""

from collections.abc import Collection, Iterator, Sequence

from apps.engine.cdc.log import Requirement
from apps.engine.cdc.postgresql.status import SHARED_PUBLICATION, Status
from apps.engine.cdc.postgresql.tables import Family
from apps.engine.connectors.tables import quote

MIN_VERSION = 130_000
MAX_LISTED = 20
TOO_OLD = Requirement(
    "Following the log needs PostgreSQL 13 or later.", advice="Upgrade the server, or use `changes: compare`."
)
RESTART = "Then restart the server."


def list_blockers(status: Status, families: Collection[Family]) -> list[Requirement]:
    """Return what keeps the step from reading the log at all."""
    if status.is_standby:
        advice = "Connect to the primary, or use `changes: compare`."
        return [Requirement("The server is a standby, whose log Towpath does not read.", advice=advice)]
    return [*_check_server(status), *_check_publication(status, families), *_check_slot(status)]


def _check_server(status: Status) -> Iterator[Requirement]:
    role = quote(status.role)
    if not status.is_logical and status.is_rds:
        advice = "Set rds.logical_replication to 1 in the parameter group, and reboot the instance."
        yield Requirement("wal_level is not logical.", advice=advice)
    elif not status.is_logical:
        yield Requirement("wal_level is not logical.", "ALTER SYSTEM SET wal_level = logical;", RESTART)
    if not status.may_replicate:
        sql = f"GRANT rds_replication TO {role};" if status.is_rds else f"ALTER ROLE {role} REPLICATION;"
        yield Requirement(f"The user {status.role} may not use replication slots.", sql)


def _check_publication(status: Status, families: Collection[Family]) -> Iterator[Requirement]:
    publication = status.publication
    if publication and not (publication.has_all_actions or status.manages_publication):
        actions = "insert, update, delete, truncate"
        yield Requirement(
            f"The publication {publication.name} leaves out some kinds of change.",
            f"ALTER PUBLICATION {quote(publication.name)} SET (publish = '{actions}');",
        )
    elif not publication and status.options.publication:
        problem = f"There is no publication {status.options.publication} in the database {status.database}."
        yield Requirement(problem, render_publishing(status, families))
    elif not publication and not status.may_create:
        problem = f"The user {status.role} may not create a publication."
        if list_foreign(status, families):
            yield Requirement(problem, render_publishing(status, families))
        else:
            yield Requirement(
                problem,
                f"GRANT CREATE ON DATABASE {quote(status.database)} TO {quote(status.role)};",
                f"Or have the tables' owner make a publication named {SHARED_PUBLICATION}.",
            )


def _check_slot(status: Status) -> Iterator[Requirement]:
    slot, named = status.slot, status.options.slot
    if not slot and status.used_slots >= status.max_slots:
        yield Requirement(
            f"All of the server's {status.max_slots} replication slots are in use.",
            f"ALTER SYSTEM SET max_replication_slots = {status.max_slots + 5};",
            f"{RESTART} Or drop a slot that nothing reads.",
        )
    literal = "'" + named.replace("'", "''") + "'"
    create = f"SELECT pg_create_logical_replication_slot({literal}, 'pgoutput');"
    if named and not slot:
        yield Requirement(f"There is no replication slot {named}.", create, "Make the publication first.")
    elif slot and not slot.is_suitable:
        yield Requirement(
            f"The slot {slot.name} is not a permanent pgoutput slot of this database, or it is two-phase.",
            advice="Name another one in `log: {slot: ...}`.",
        )
    elif named and slot and slot.is_lost:
        problem = f"The server has invalidated the replication slot {named}."
        yield Requirement(problem, f"SELECT pg_drop_replication_slot({literal}); {create}")


def list_foreign(status: Status, families: Collection[Family]) -> list[Family]:
    """Return the tables that only someone else can put in the publication."""
    return [
        family
        for family in families
        if not family.explain_unpublishable(status.version)
        and any(
            not (leaf.is_ours and status.manages_publication)
            for leaf in family.list_unpublished(status.publication)
        )
    ]


def render_publishing(status: Status, families: Collection[Family]) -> str:
    """Return the SQL with which an owner publishes those of the tables for which that is safe."""
    name = status.options.publication or SHARED_PUBLICATION
    existing = status.publications.get(name)
    tables = {
        # Through its root, a partitioned table's later partitions are published too.
        f"ONLY {member.name.sql}": None
        for family in families
        if not family.explain_unpublishable(status.version) and (missing := family.list_unpublished(existing))
        for member in ([family.root] if family.root.kind == "p" else missing)
    }
    if existing:
        return f"ALTER PUBLICATION {quote(name)} ADD TABLE {', '.join(tables)};"
    listed = f" FOR TABLE {', '.join(tables)}" if tables else ""
    return f"CREATE PUBLICATION {quote(name)}{listed};"


def explain_foreign(status: Status, family: Family, families: Collection[Family]) -> str:
    """Return the obstacle of one of the step's tables that only someone else can publish."""
    if not status.manages_publication:
        return f"it is not published. Its owner can run: {render_publishing(status, [family])}"
    if len(families) <= MAX_LISTED:
        # The owner's publication would take the place of Towpath's, so it must hold the other tables too.
        return f"it is not published. Its owner can run: {render_publishing(status, families)}"
    listed = ", ".join(f"ONLY {leaf.name.sql}" for leaf in family.list_unpublished(status.publication))
    return (
        f"it is not published. Its owner can put all the step's tables in a publication named "
        f"{SHARED_PUBLICATION}, or a superuser can run: "
        f"ALTER PUBLICATION {quote(status.options.name)} ADD TABLE {listed};"
    )


def check_tables(status: Status, families: Collection[Family]) -> Iterator[Requirement]:
    """Yield what keeps single tables from being read, or from following the log."""
    role, roots = quote(status.role), [family.root for family in families]
    for schema in sorted({root.schema for root in roots if not root.may_use_schema}):
        problem = f"The user {status.role} may not use the schema {schema}."
        yield Requirement(problem, f"GRANT USAGE ON SCHEMA {quote(schema)} TO {role};")
    if unreadable := [root.name for root in roots if not root.may_select]:
        yield Requirement(
            f"The user {status.role} may not read {_name_some(unreadable)}.",
            f"GRANT SELECT ON {', '.join(name.sql for name in unreadable)} TO {role};",
        )
    has_publication = status.publication or (status.manages_publication and status.may_create)
    if has_publication and (foreign := list_foreign(status, families)):
        names = _name_some([family.root.name for family in foreign])
        problem = f"The user {status.role} does not own {names}, and only a table's owner may publish it."
        if status.publication and not status.manages_publication:
            problem = f"The publication {status.publication.name} lacks {names}."
        yield Requirement(
            problem, render_publishing(status, families), "Until then, each run compares all rows."
        )


def _name_some(names: Sequence[object]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(str, names[:3])) + more
