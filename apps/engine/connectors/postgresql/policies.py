"""Finds where row-level security hides rows from a read, or keeps them from a write."""

from typing import TYPE_CHECKING

from apps.engine.connectors.database import TableName
from apps.engine.errors import StepError

if TYPE_CHECKING:
    from apps.engine.connectors.postgresql.database import PostgreSQL

# A transaction holds a lock on each table that it has used, also through a view or a function.
_USED = "SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
LIST_SECURED = f"SELECT oid::bigint FROM pg_class WHERE oid = ANY(ARRAY({_USED})) AND relrowsecurity"
# Whether the policy `p` holds for the role `r`.
_APPLIES = """EXISTS (
    SELECT FROM unnest(polroles) named WHERE named = 0 OR pg_has_role(r.oid, nullif(named, 0), 'USAGE')
)"""
# A view reads with its owner's rights. A policy of USING (true) hides nothing.
LIST_FILTERED = f"""
    SELECT DISTINCT nspname, relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, pg_roles r
    WHERE c.oid = ANY(:tables::oid[]) AND NOT rolsuper AND NOT rolbypassrls
      AND (rolname = current_user
           OR r.oid IN (SELECT relowner FROM pg_class WHERE relkind = 'v' AND oid = ANY(ARRAY({_USED}))))
      AND (relforcerowsecurity OR NOT pg_has_role(r.oid, relowner, 'USAGE'))
      AND (
        SELECT bool_or(is_open) FILTER (WHERE polpermissive)
               AND coalesce(bool_and(is_open) FILTER (WHERE NOT polpermissive), true)
        FROM pg_policy p, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true') qual(is_open)
        WHERE polrelid = c.oid AND polcmd IN ('r', '*') AND {_APPLIES}
      ) IS NOT TRUE
    ORDER BY 1, 2
"""


class ReadWatch:
    """Reports the tables whose policies filter a read: in the log, and in `filtered_tables`."""

    def __init__(self, database: "PostgreSQL") -> None:
        self.database = database
        self.judged: set[int] = set()

    def check_plan(self, relation: str) -> None:
        probe = f"SELECT FROM {relation} AS source LIMIT 0"
        self.database.execute(probe)
        if (tables := self._list_secured()) and self._is_affected(probe):
            self._report(tables)
        self.judged |= tables

    def check_run(self) -> None:
        """The tables that a function reads show only once it has run."""
        if not self.database.filtered_tables and (tables := self._list_secured() - self.judged):
            self._report(tables)

    def _list_secured(self) -> set[int]:
        return {oid for (oid,) in self.database.query(LIST_SECURED)}

    def _is_affected(self, probe: str) -> bool:
        """With row security off, the server refuses a query to which it would have added a policy."""
        is_affected = False
        try:
            self.database.execute(f"SAVEPOINT towpath; SET LOCAL row_security = off; {probe}")
        except StepError as error:
            if error.code != "insufficient_privilege":
                raise
            is_affected = True
        self.database.roll_back_savepoint()
        return is_affected

    def _report(self, tables: set[int]) -> None:
        database = self.database
        for row in database.query(LIST_FILTERED, tables=list(tables)):
            if (name := str(TableName(*row))) not in database.filtered_tables:
                database.filtered_tables.append(name)
                database.monitor.log(
                    f"Row-level security filters {name}: connection {database.endpoint.name} reads only "
                    "the rows that a policy shows it."
                )
