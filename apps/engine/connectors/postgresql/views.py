"""Drops the views that use some columns of a table, and makes them again as they were."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from apps.engine.connectors.database import Transactional
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

# The views on the columns `:columns`, or on any if that is NULL, and the views on those. Each follows all
# that it reads. A partition's column has its parent's name, but perhaps another number.
DEPENDENTS = """
    WITH RECURSIVE family(member) AS (
        SELECT to_regclass(:name)::oid
        UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member
    ), edge(view, used, number) AS NOT MATERIALIZED (
        SELECT ev_class, refobjid, refobjsubid FROM pg_depend JOIN pg_rewrite r ON r.oid = objid
        WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass
          AND rulename = '_RETURN' AND ev_class <> refobjid
    ), dependent(view, depth) AS (
        SELECT view, 1 FROM edge JOIN family ON used = member
        LEFT JOIN pg_attribute ON attrelid = used AND attnum = number
        WHERE :columns::text[] IS NULL OR attname = ANY(:columns::text[])
        UNION SELECT edge.view, depth + 1 FROM edge JOIN dependent d ON used = d.view WHERE depth < 100
    )
    SELECT c.oid::bigint, format('%I.%I', nspname, relname) AS name, relkind = 'm', relispopulated,
        format('GRANT %s TO %I', relowner::regrole, current_user)
    FROM (SELECT view, max(depth) AS depth FROM dependent GROUP BY view) found
    JOIN pg_class c ON c.oid = view JOIN pg_namespace n ON n.oid = relnamespace ORDER BY depth, 2
"""
DEFINE = """
    SELECT format(
        'CREATE %s %s %s %s %s AS %s %s; ALTER %1$s %2$s OWNER TO %8$s', :kind::text, :name::text,
        (SELECT 'USING ' || quote_ident(amname) FROM pg_am WHERE oid = relam),
        'WITH (' || array_to_string(reloptions, ', ') || ')',
        (SELECT 'TABLESPACE ' || quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace),
        rtrim(pg_get_viewdef(oid), ';'), CASE relkind WHEN 'm' THEN 'WITH NO DATA' END, relowner::regrole
    ) FROM pg_class WHERE oid = :oid::oid
"""
LIST_PARTS = """
    SELECT sql FROM (
        SELECT 1, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = :oid::oid
        UNION ALL SELECT 1, pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = :oid::oid
        UNION ALL SELECT 1, pg_get_ruledef(oid) FROM pg_rewrite
            WHERE ev_class = :oid::oid AND rulename <> '_RETURN'
        UNION ALL SELECT 1, pg_get_statisticsobjdef(oid) FROM pg_statistic_ext WHERE stxrelid = :oid::oid
        UNION ALL SELECT 1, format(
                'ALTER VIEW %s ALTER %I SET DEFAULT %s', :name::text, attname, pg_get_expr(adbin, adrelid)
            ) FROM pg_attrdef JOIN pg_attribute ON attrelid = adrelid AND attnum = adnum
            WHERE adrelid = :oid::oid
        UNION ALL SELECT 2, format(
                'COMMENT ON %s %s IS %L', CASE WHEN objsubid > 0 THEN 'COLUMN' ELSE type END,
                identity, description
            ) FROM pg_description, pg_identify_object(classoid, objoid, objsubid)
            WHERE (classoid, objoid) IN (
                SELECT 'pg_class'::regclass::oid, :oid::oid
                UNION SELECT classid, objid FROM pg_depend
                WHERE refclassid = 'pg_class'::regclass AND refobjid = :oid::oid AND deptype = 'a'
            )
        UNION ALL SELECT 2, format(
                'SECURITY LABEL FOR %I ON %s %s IS %L', provider,
                CASE WHEN objsubid > 0 THEN 'COLUMN' ELSE type END, identity, label
            ) FROM pg_seclabel, pg_identify_object(classoid, objoid, objsubid)
            WHERE classoid = 'pg_class'::regclass AND objoid = :oid::oid
        UNION ALL SELECT 3, format(
                'GRANT %s %s ON %s TO %s %s', privilege_type, '(' || quote_ident(attname) || ')', :name::text,
                CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END
            ) FROM (
                SELECT NULL::name, coalesce(relacl, acldefault('r', relowner)) FROM pg_class
                WHERE oid = :oid::oid
                UNION ALL SELECT attname, attacl FROM pg_attribute WHERE attrelid = :oid::oid
            ) lists(attname, list), aclexplode(list)
    ) parts(place, sql) ORDER BY place
"""
# Default privileges may open a new view to roles that the old one was closed to.
LIST_REVOCATIONS = """
    SELECT DISTINCT format(
        'REVOKE ALL ON %s FROM %s', :name::text,
        CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    ) FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = to_regclass(:name)
"""


@dataclass(frozen=True)
class View:
    kind: str
    name: str  # as SQL
    definition: str
    parts: Sequence[str]  # the statements for its indexes, triggers, comments, labels and grants
    is_filled: bool  # whether it is materialized, and has been refreshed
    grant: str  # the statement that would give the connection's user the rights of its owner


def reserve_views(database: Transactional, table: TableName) -> None:
    """Wait for other loads that are making a view on this table again. Call this before locking the table.

    Two loads that alter the two tables of a join would otherwise each wait for the other's table.
    """
    for name in sorted(row[1] for row in database.query(DEPENDENTS, name=table.sql, columns=None)):
        database.query("SELECT pg_advisory_xact_lock(hashtext('towpath view'), hashtext(:name))", name=name)


@contextmanager
def remaking_views(
    database: Transactional, table: TableName, columns: Sequence[str], unfilled: list[View]
) -> Iterator[None]:
    """Drop the views that use these columns, and make them again after the block.

    The materialized views that had rows are added to `unfilled`, to be refreshed after the load.
    """
    found = database.query(DEPENDENTS, name=table.sql, columns=list(columns)) if columns else []
    views = [_read_view(database, *row) for row in found]
    for view in reversed(views):
        with _naming(view, "dropped"):
            database.execute(f"DROP {view.kind} {view.name}")
    yield
    for view in views:
        with _naming(view, "made again"):
            database.execute(view.definition)
            revocations = [sql for (sql,) in database.query(LIST_REVOCATIONS, name=view.name)]
            database.execute("; ".join([*revocations, *view.parts]))
    unfilled += [view for view in views if view.is_filled]
    if views:
        database.monitor.log(f"Making views again, with their grants: {', '.join(v.name for v in views)}.")


def refresh_views(database: Transactional, unfilled: list[View]) -> None:
    while unfilled:
        view = unfilled.pop(0)
        with _naming(view, "refreshed"):
            database.execute(f"REFRESH MATERIALIZED VIEW {view.name}")


def _read_view(
    database: Transactional, oid: int, name: str, is_materialized: bool, is_filled: bool, grant: str
) -> View:
    kind = "MATERIALIZED VIEW" if is_materialized else "VIEW"
    [(definition,)] = database.query(DEFINE, oid=oid, name=name, kind=kind)
    parts = [sql for (sql,) in database.query(LIST_PARTS, oid=oid, name=name)]
    return View(kind, name, definition, parts, is_materialized and is_filled, grant)


@contextmanager
def _naming(view: View, verb: str) -> Iterator[None]:
    """Name the view in the block's errors."""
    try:
        yield
    except StepError as error:
        message = f"The view {view.name} uses the column, and cannot be {verb}. {error.message}"
        if error.code == "insufficient_privilege":
            message += f" To let it act for the view's owner, run `{view.grant}`."
        raise StepError(error.code, message, transient=error.transient) from None
