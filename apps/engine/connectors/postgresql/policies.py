"""Finds where row-level security hides rows from a read."""

from collections.abc import Callable, Sequence
from typing import Any

from apps.engine.connectors.base import Connector
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.connectors.tables import TableName

# A transaction holds a lock on each table that it has used, also through a view or a function.
USED = "SELECT relation FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'"
LIST_SECURED = Prepared(f"SELECT oid::bigint FROM pg_class WHERE oid = ANY(ARRAY({USED})) AND relrowsecurity")
# Whether the policy `p` holds for the role `r`.
_APPLIES = """EXISTS (
    SELECT FROM unnest(polroles) named WHERE named = 0 OR pg_has_role(r.oid, nullif(named, 0), 'USAGE')
)"""
# A view reads with its owner's rights. A policy of USING (true) hides nothing.
LIST_FILTERED = f"""
    SELECT DISTINCT nspname, relname
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace, pg_roles r
    WHERE c.oid IN ({{tables}}) AND NOT rolsuper AND NOT rolbypassrls
      AND (rolname = current_user
           OR r.oid IN (SELECT relowner FROM pg_class WHERE relkind = 'v' AND oid = ANY(ARRAY({USED}))))
      AND (relforcerowsecurity OR NOT pg_has_role(r.oid, relowner, 'USAGE'))
      AND (
        SELECT bool_or(is_open) FILTER (WHERE polpermissive)
               AND coalesce(bool_and(is_open) FILTER (WHERE NOT polpermissive), true)
        FROM pg_policy p, LATERAL (SELECT pg_get_expr(polqual, polrelid) = 'true') qual(is_open)
        WHERE polrelid = c.oid AND polcmd IN ('r', '*') AND {_APPLIES}
      ) IS NOT TRUE
    ORDER BY 1, 2
"""


class PolicyWatch:
    """Reports the tables whose policies filter a read: in the log, and in `filtered_tables`."""

    def __init__(
        self,
        source: Connector,
        query: Callable[[str], Sequence[Any]],
        list_secured: Callable[[], set[int]] | None = None,
    ) -> None:
        """`query` runs SQL in the read's transaction. `list_secured` takes the place of LIST_SECURED."""
        self.source, self.query = source, query
        self._list_secured = list_secured or (lambda: {oid for (oid,) in query(LIST_SECURED)})
        self.checked: set[int] = set()

    def check_plan(self, is_affected: Callable[[], bool]) -> None:
        """Report policies once the server has planned the read, and before any of it has run.

        `is_affected` plans it again with row security off, which the server refuses if a policy applies.
        """
        if (tables := self._list_secured()) and is_affected():
            self._report(tables)
        self.checked |= tables

    def check_run(self) -> None:
        """Report policies on the tables that a function reads, which show only once it has run."""
        if (tables := self._list_secured() - self.checked) and not self.source.filtered_tables:
            self._report(tables)

    def _report(self, tables: set[int]) -> None:
        for row in self.query(LIST_FILTERED.format(tables=", ".join(map(str, tables)))):
            self.source.note_filtered(str(TableName(*row)))
