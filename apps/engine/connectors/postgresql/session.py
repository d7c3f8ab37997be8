"""Statements and transactions on one connection, which may lead through a pooler.

Behind a pooler each transaction may get another server connection, which other programs use in between.
So settings are local to a transaction, and a server connection that has run a tenant's SQL is not given back.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.sql import Literal

from apps.engine.connectors.busy import retry_while_busy
from apps.engine.connectors.database import Database
from apps.engine.connectors.postgresql.connect import PostgreSQLConnection, open_connection
from apps.engine.connectors.postgresql.dialect import POSTGRESQL
from apps.engine.connectors.postgresql.errors import translate
from apps.engine.connectors.postgresql.pooler import PinnedConnection
from apps.engine.connectors.postgresql.prepared import Prepared
from apps.engine.connectors.sql.statements import Statement, bind
from apps.engine.errors import CommitInDoubt

READER = "towpath reader"
SETTINGS = {
    # Values must be formatted the same whatever the server's and the role's defaults are.
    "DateStyle": "ISO",
    "IntervalStyle": "postgres",
    "extra_float_digits": "3",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "array_nulls": "on",
    "xmloption": "content",
    # The step has a timeout of its own.
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
}


class Session(Database):
    system = "postgresql"
    dialect = POSTGRESQL
    _connection: PostgreSQLConnection | None = None
    _pin: PinnedConnection | None = None
    _runs_script = False

    @contextmanager
    def calling(self) -> Iterator[PostgreSQLConnection]:
        """Yield the driver's connection. Every use of it happens in this block, where Stop can cancel it."""
        try:
            with self.monitor.cancelling(self.cancel):
                if self._connection is None:
                    self._connection = self._reuse() or retry_while_busy(self.monitor, self._connect)
                    self.monitor.check()
                yield self._connection
        except psycopg.Error as error:
            self.monitor.check()
            # The driver's error may quote a row or a password, so it stays out of tracebacks.
            raise translate(error, self.endpoint) from None

    def _reuse(self) -> PostgreSQLConnection | None:
        """Return the connection that the worker has kept from its last table, if that still answers."""
        if self.monitor.pool is not None:
            # Assigned first, so that Stop can cancel the reset.
            self._connection = self.monitor.pool.take(self.endpoint)
            if self._connection and not self._connection.reset():
                self._connection = None
                self.monitor.check()
        return self._connection

    def _connect(self) -> PostgreSQLConnection:
        try:
            return open_connection(self.endpoint, self.monitor)
        except psycopg.Error as error:
            raise translate(error, self.endpoint) from None

    def cancel(self) -> None:
        if self._connection is not None:
            with suppress(psycopg.Error):
                self._connection.cancel_safe(timeout=2)

    def close(self) -> None:
        if (connection := self._connection) is None:
            return
        # Disconnecting would roll back too, but only after the caller had been told so.
        with suppress(psycopg.Error):
            connection.end_transaction(f"ROLLBACK{self._render_rebegin(connection)}")
        if self.monitor.pool is not None and connection.is_reusable:
            self._connection = None
            self.monitor.pool.put(self.endpoint, connection)
        else:
            connection.close()

    def _render_rebegin(self, connection: PostgreSQLConnection) -> str:
        """Return SQL that reopens a transaction, so that a pooler discards the server connection on close."""
        return "; BEGIN" if self._runs_script and connection.is_pooled else ""

    def autocommit(
        self, statement: Statement | None = None, *, in_pipeline: bool = False
    ) -> AbstractContextManager[object]:
        """Wrap a statement so that a pinned connection commits it as any other connection does."""
        if self._pin:
            return self._pin.autocommit(statement)
        return self._connection.pipeline() if in_pipeline and self._connection else nullcontext()

    def end_stream(self) -> None:
        """Commit a streamed statement, which cannot run inside `autocommit`."""
        with self.autocommit():
            pass

    def number_parameters(self, sql: str, parameters: Mapping[str, Any]) -> tuple[bytes, list[Any]]:
        if not parameters:
            return sql.encode(), []
        values = []

        def render(name: str) -> str:
            values.append(_adapt(parameters[name]))
            return f"${len(values)}"

        return bind(sql, self.dialect, parameters, render).encode(), values

    def quote_parameters(self, sql: str, parameters: Mapping[str, Any]) -> str:
        """Write the parameters into the SQL as literals, for COPY, which takes no parameters."""
        with self.calling() as connection:

            def render(name: str) -> str:
                return f"({Literal(_adapt(parameters[name])).as_string(connection)})"

            return bind(sql, self.dialect, parameters, render)

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        with self.calling() as connection:
            return self._send(connection, sql, parameters).fetchall()

    def execute(self, sql: str, **parameters: Any) -> int:
        with self.calling() as connection:
            return max(self._send(connection, sql, parameters).rowcount, 0)

    def _send(
        self, connection: PostgreSQLConnection, sql: str, parameters: Mapping[str, Any]
    ) -> psycopg.Cursor[Any]:
        cursor = connection.cursor()
        if connection.is_reused and isinstance(sql, Prepared):
            return cursor.execute(sql.prepare_call(connection, parameters))
        with self.autocommit():
            cursor.execute(*self.number_parameters(sql, parameters))
        return cursor

    @property
    def in_transaction(self) -> bool:
        if self._pin:
            return self._pin.in_transaction
        return bool(self._connection and self._connection.info.transaction_status != TransactionStatus.IDLE)

    def prepare_script(self) -> None:
        self._runs_script = True

    def begin(self, *, short_wait: bool = False) -> None:
        if self._runs_script:
            # A role's isolation level and lock timeout are meant for such SQL, which may alter a busy table.
            self._begin("")
        else:
            self._begin("ISOLATION LEVEL READ COMMITTED", lock_timeout="500ms" if short_wait else "0")

    def begin_reading(self, **settings: str) -> None:
        self._begin(
            "ISOLATION LEVEL REPEATABLE READ READ ONLY",
            TimeZone="UTC",
            # A scan that joins another halfway would change which of two rows with one key comes last.
            synchronize_seqscans="off",
            lock_timeout="0",
            application_name=READER,
            **settings,
        )

    @contextmanager
    def administering(self, *, lock_timeout: str = "0") -> Iterator[None]:
        """Run the block in a transaction of its own, whose commit waits for no standby."""
        try:
            mode = "ISOLATION LEVEL READ COMMITTED READ WRITE"
            self._begin(mode, lock_timeout=lock_timeout, synchronous_commit="local", jit="off")
            yield
            if self.in_transaction:
                self.execute("COMMIT")
        except BaseException:
            self.roll_back()
            raise

    def roll_back(self) -> None:
        """End the transaction if there is one, also after a Stop."""
        if self._connection:
            with suppress(psycopg.Error):
                self._connection.end_transaction("ROLLBACK")

    @property
    def has_failed_transaction(self) -> bool:
        return bool(
            self._connection and self._connection.info.transaction_status == TransactionStatus.INERROR
        )

    def _begin(self, mode: str, **settings: str) -> None:
        with self.calling() as connection:
            connection.execute(f"BEGIN {mode}; {_render_settings(connection, 'LOCAL', settings)}".encode())

    def check_deferred(self) -> None:
        self.execute("SET CONSTRAINTS ALL IMMEDIATE")

    def commit(self) -> None:
        # Check deferred constraints first, so that their error is not mistaken for a lost reply.
        self.check_deferred()
        with self.calling() as connection:
            if connection.is_pooled:
                connection.execute("DISCARD TEMP")
            try:
                connection.execute(f"COMMIT{self._render_rebegin(connection)}".encode())
            except psycopg.Error as error:
                raise CommitInDoubt(translate(error, self.endpoint).message) from None

    def tag_session(self, tag: str) -> None:
        self.tag = tag
        if self.in_transaction:
            self.query("SELECT set_config('application_name', :tag, true)", tag=tag)
            return
        # With no transaction to hold them, the settings too must be the session's.
        with self.calling() as connection:
            settings = _render_settings(connection, "SESSION", {"application_name": tag})
            if connection.is_pooled:
                self._pin, self._runs_script = PinnedConnection(connection, settings), True
            else:
                connection.execute(settings.encode())

    def end_session(self, tag: str) -> None:
        self.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
            "WHERE application_name = :tag AND usename = session_user AND datname = current_database()",
            tag=tag,
        )


def _render_settings(connection: PostgreSQLConnection, scope: str, more: Mapping[str, str]) -> str:
    settings = {**SETTINGS, **more}
    if connection.info.server_version >= 170_000:
        settings["transaction_timeout"] = "0"
    return "; ".join(f"SET {scope} {name} = '{value}'" for name, value in settings.items())


def _adapt(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, dict) else value
