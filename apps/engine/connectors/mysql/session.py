"""One connection to the server, on which Stop can cancel any call."""

import json
import re
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date, datetime
from functools import partial
from typing import Any

import pymysql
from pymysql.constants import SERVER_STATUS
from pymysql.cursors import SSCursor

from apps.engine.connectors.busy import retry_while_busy
from apps.engine.connectors.database import RowRefused
from apps.engine.connectors.mysql import timeouts
from apps.engine.connectors.mysql.connect import STRICT_FOR_SCRIPTS, connect
from apps.engine.connectors.mysql.dialect import MYSQL
from apps.engine.connectors.mysql.errors import ROW_ERRORS, explain, translate
from apps.engine.connectors.sql.statements import bind
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

# The driver raises RuntimeError when a server asks it for a file.
FAILURES = (pymysql.Error, OSError, UnicodeError, RuntimeError)
CUT_TO_PACKET, CUT_BY_GROUP_CONCAT = 1301, 1260
NOT_ROLLED_BACK, DEFINITION_CHANGED = 1196, 1412
IN_READ_ONLY_TRANSACTION = 0x2000  # a flag of the server's status
CANCEL_SECONDS = 2
WARNINGS_NEEDED = 64
_STANDARD = re.compile(r"""'(?:[^'\\]|\\.)*'|`[^`]*`|"((?:[^"]|"")*)"|:(\w+)""")


def backquote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class Session:
    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        self.endpoint, self.monitor = endpoint, monitor
        self.connection: Any = None
        self.max_packet = 0
        self.max_warnings = 0  # how many of a statement's warnings the server keeps
        self._script_settings = ""
        self.atomic = False  # whether the whole step is one transaction
        self.unique_keys: dict[str, list[str]] = {}  # of the table last inspected, by their names
        self.is_snapshot_too_old = False  # for a table that was rebuilt after it was taken
        self._cancelled_at: float | None = None

    @contextmanager
    def calling(self) -> Iterator[Any]:
        if self.connection is None:
            retry_while_busy(self.monitor, self._connect)
        with self._translating():
            yield self.connection

    def _connect(self) -> None:
        with self._translating():
            self.connection = self.monitor.connect(partial(connect, self.endpoint))
            with self.connection.cursor() as cursor:
                cursor.execute(timeouts.render_show("max_allowed_packet", "max_error_count"))
                found = dict(cursor.fetchall())
                cursor.execute(timeouts.render_lift(found))
                self.max_packet, self.max_warnings = (
                    int(found["max_allowed_packet"]),
                    int(found["max_error_count"]),
                )
                if self.max_warnings < WARNINGS_NEEDED:
                    # MySQL lets only an administrator change it.
                    with suppress(pymysql.OperationalError):
                        cursor.execute(f"SET SESSION max_error_count = {WARNINGS_NEEDED}")
                        self.max_warnings = WARNINGS_NEEDED
            limits = (f", {name} = {found[name]}" for name in timeouts.STATEMENT_LIMITS if name in found)
            self._script_settings = f"SET SESSION sql_mode = '{STRICT_FOR_SCRIPTS}'{''.join(limits)}"
            self.monitor.check()

    def prepare_for_script(self) -> None:
        """Restore the user's time limit, once, so that what one of a tenant's statements sets stays set."""
        with self.calling():
            if settings := self._script_settings:
                self._script_settings = ""
                self.query(settings)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            with self.monitor.cancelling(self.cancel):
                yield
        except FAILURES as error:
            self.monitor.check()
            self.is_snapshot_too_old |= error.args[:1] == (DEFINITION_CHANGED,)
            # The driver's error may quote a row or a password, so it stays out of tracebacks.
            raise translate(error, self.endpoint) from None

    @property
    def in_transaction(self) -> bool:
        connection = self.connection
        return bool(
            connection and connection.open and connection.server_status & SERVER_STATUS.SERVER_STATUS_IN_TRANS
        )

    @property
    def is_mariadb(self) -> bool:
        with self.calling() as connection:
            return "MariaDB" in connection.server_version

    def render_literal(self, value: Any) -> str:
        with self.calling() as connection:
            if type(value) is date or (isinstance(value, datetime) and not value.tzinfo):
                return f"{'DATE' if type(value) is date else 'TIMESTAMP'} '{value}'"
            # The driver would drop a timestamp's offset.
            plain = str(value) if isinstance(value, datetime) else value
            return str(connection.escape(json.dumps(value) if isinstance(value, dict | list) else plain))

    def from_standard(self, sql: str, parameters: Mapping[str, Any]) -> str:
        """Backquote Towpath's double-quoted names. ANSI_QUOTES would change what tenants' SQL means."""

        def convert(found: re.Match[str]) -> str:
            if found[1] is not None:
                return backquote(found[1].replace('""', '"'))
            return self.render_literal(parameters[found[2]]) if found[2] else found[0]

        return _STANDARD.sub(convert, sql)

    def from_tenant(self, sql: str, parameters: Mapping[str, Any]) -> str:
        return bind(sql, MYSQL, parameters, lambda name: self.render_literal(parameters[name]))

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        return list(self.send_own(self.from_standard(sql, parameters).encode()).fetchall())

    def send(self, sql: bytes) -> Any:
        with self.calling() as connection:
            # The server would disconnect, perhaps with no error.
            if len(sql) + 2 > self.max_packet:
                raise explain(1153, f"A statement of {len(sql):,} bytes is too large", self.endpoint)
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor

    def send_own(self, sql: bytes) -> Any:
        """Send Towpath's own SQL. A table is made even if a row with every value long would not fit it."""
        try:
            return self.send(sql)
        except StepError as error:
            if error.code != "table_too_wide" or not sql.startswith((b"CREATE", b"ALTER")):
                raise
            try:
                # A row that is really too large is still refused. MySQL 8 needs SESSION_VARIABLES_ADMIN.
                self.send(b"SET SESSION innodb_strict_mode = OFF")
            except StepError:
                raise error from None
            return self.send(sql)

    def change(self, sql: bytes) -> int:
        """Run a write, and raise if it rounded or trimmed a value, which even strict mode only notes."""
        try:
            cursor = self.send_own(sql)
        except RowRefused as refusal:
            if refusal.code == "unique_violation":
                refusal.column = ", ".join(self.unique_keys.get(refusal.column, ()))
            raise
        if cursor.warning_count:
            for number, text in self._list_warnings():
                if number in ROW_ERRORS:
                    raise explain(number, text, self.endpoint)
        return int(cursor.rowcount)

    def _list_warnings(self) -> list[tuple[int, str]]:
        if not self.max_warnings:
            raise StepError(
                "warnings_hidden",
                f"MySQL ({self.endpoint.name}) gave a warning, which may mean that it changed a value, and "
                "keeps no warnings to show. Raise the server's max_error_count from 0.",
            )
        return [(number, text) for _, number, text in self.query("SHOW WARNINGS")]

    @contextmanager
    def streaming(self, sql: str) -> Iterator[Any]:
        """Yield an unbuffered cursor. Leaving the block early closes the connection."""
        with self.calling() as connection:
            cursor = connection.cursor(SSCursor)
            try:
                cursor.execute(sql)
                yield cursor
                cursor.close()
            except BaseException:
                if self._is_streaming():
                    self.close()
                raise
        # A killed query can end as though it were complete.
        self.monitor.check()

    def roll_back(self) -> bool:
        """Roll back, and return False if a table that cannot roll back was changed."""
        warned = self.send(b"ROLLBACK").warning_count
        return not warned or all(number != NOT_ROLLED_BACK for number, _ in self._list_warnings())

    def refuse_cut_values(self) -> None:
        """Raise if the last query returned NULL, or a part, for a value that the server found too long."""
        for number, text in self._list_warnings():
            if number in (CUT_TO_PACKET, CUT_BY_GROUP_CONCAT):
                raise explain(CUT_TO_PACKET, text, self.endpoint)

    def cancel(self) -> None:
        if not ((connection := self.connection) and connection.open):
            return
        self._cancelled_at = self._cancelled_at or time.monotonic()
        if self._only_reads() and time.monotonic() - self._cancelled_at > CANCEL_SECONDS:
            # The query was killed, but this connection has not heard of it.
            self._abort()
            return
        try:
            with connect(self.endpoint, seconds=CANCEL_SECONDS) as other, other.cursor() as cursor:
                cursor.execute(f"KILL QUERY {int(connection.thread_id())}")
        except (*FAILURES, StepError):
            # The server has no room for another session, or is gone. It rolls back when this one ends.
            self._abort()

    def close(self) -> None:
        if not (connection := self.connection):
            return
        if self._is_streaming():
            # Before anything else, the driver would read the rest of the rows, even from a lost connection.
            self.cancel()
            connection._result.unbuffered_active = False
        elif connection.open and not self._only_reads():
            # Disconnecting would roll back too, but only after the caller had been told so.
            with suppress(*FAILURES):
                connection.rollback()
        with suppress(*FAILURES):
            connection.close()

    def _abort(self) -> None:
        with suppress(OSError, AttributeError, TypeError):
            socket.socket.shutdown(self.connection._sock, socket.SHUT_RDWR)

    def _only_reads(self) -> bool:
        return bool(self.connection.server_status & IN_READ_ONLY_TRANSACTION)

    def _is_streaming(self) -> bool:
        return bool(self.connection._result and self.connection._result.unbuffered_active)
