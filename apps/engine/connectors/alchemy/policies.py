"""Finds the tables of a read whose rows a security policy may hide."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from apps.engine.connectors.postgresql.policies import PolicyWatch

if TYPE_CHECKING:
    from apps.engine.connectors.alchemy.source import AlchemySource


class PolicyCheck:
    def __init__(self, source: "AlchemySource") -> None:
        self.source = source

    def check_plan(self, probe: Any, sql: str) -> None:
        """Report policies before the read. `sql` is its text, and `probe`, if any, the same with no rows."""
        dialect = self.source.dialect
        with self.source.calling() as connection:
            tables = dialect.list_filtered(connection, sql)
        for table in tables:
            self.source.note_filtered(str(table))

    def check_run(self) -> None:
        """Report policies that show only after the last row. Call this in the read's transaction."""


class PostgreSQLPolicyCheck(PolicyCheck):
    def __init__(self, source: "AlchemySource") -> None:
        super().__init__(source)
        self.watch = PolicyWatch(source, self._query)

    def check_plan(self, probe: Any, sql: str) -> None:
        if probe is not None:
            with self.source.calling() as connection:
                connection.execute(probe).close()
        self.watch.check_plan(lambda: probe is None or self._needs_row_security(probe))

    def check_run(self) -> None:
        self.watch.check_run()

    def _query(self, sql: str) -> Sequence[Any]:
        with self.source.calling() as connection:
            return connection.exec_driver_sql(sql).all()

    def _needs_row_security(self, probe: Any) -> bool:
        with self.source.calling() as connection, connection.begin_nested() as savepoint:
            connection.exec_driver_sql("SET LOCAL row_security = off")
            try:
                connection.execute(probe).close()
            except sa.exc.DBAPIError as error:
                # Each driver has its own place for the error's code, but the probe has just run without one.
                if error.connection_invalidated:
                    raise
                return True
            finally:
                savepoint.rollback()
        return False
