"""Keeps one server connection behind a pooler, for a tenant's SQL that runs outside a transaction.

A pooler in transaction mode takes a server connection back whenever it reports that no transaction is open.
So an empty one is kept open between statements, and the server is never asked to report in between.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg

from apps.engine.connectors.postgresql.connect import PostgreSQLConnection
from apps.engine.connectors.sql.statements import Statement


class PinnedConnection:
    def __init__(self, connection: PostgreSQLConnection, settings: str) -> None:
        self.connection = connection
        self.in_transaction = False  # one that the tenant's SQL began
        connection.execute(f"BEGIN; {settings}; COMMIT; BEGIN".encode())

    @contextmanager
    def autocommit(self, statement: Statement | None = None) -> Iterator[None]:
        """Commit the block's one statement, if it has any. Its result can be read afterwards."""
        connection, failure = self.connection, None
        try:
            with connection.pipeline():
                try:
                    if not self.in_transaction:
                        connection.execute("COMMIT")
                    yield
                    if statement and statement.controls_transaction:
                        self.in_transaction = _opens_transaction(statement)
                    for command in () if self.in_transaction else ("BEGIN", "COMMIT", "BEGIN"):
                        connection.execute(command)
                    # Fetching waits for all that was sent, and unlike the pipeline's end asks for no report.
                    connection.execute("SHOW server_version").fetchall()
                except psycopg.Error as error:
                    # The pooler then closes the server connection, with whatever the SQL has set on it.
                    failure = error
                    connection.abort()
        except psycopg.OperationalError:
            if not failure:
                raise
        if failure:
            raise failure


def _opens_transaction(statement: Statement) -> bool:
    return statement.verb in ("BEGIN", "START") or statement.words[-2:] == ("AND", "CHAIN")
