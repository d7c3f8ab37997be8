"""Opens a session with nothing but what the endpoint itself holds."""

import os
import re
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any

import psycopg
from psycopg import pq

from apps.engine import guard
from apps.engine.catalogue.builtin import POSTGRESQL
from apps.engine.connectors.postgresql.errors import POOL_IS_FULL
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.ssh.tunnel import Tunnel, open_tunnel

# An empty value would make libpq look in the home folder.
NO_FILE = f"{os.devnull}/none"
ANSWER_SECONDS = 10  # for a statement that takes the server no time
CANCEL_SECONDS = 2
MAX_PID = 2**22  # on Linux
# Undoes what a trigger or a function may have left in a session. DISCARD ALL cannot share a round trip.
RESET_SESSION = (
    "SET SESSION AUTHORIZATION DEFAULT; RESET ALL; CLOSE ALL; UNLISTEN *; DISCARD TEMP; DISCARD SEQUENCES"
)
CLAIM_TAG = re.compile(r"towpath [0-9a-f-]{36}")


class NoAnswer(psycopg.OperationalError):
    """The connection was aborted, since the server had stopped answering."""


class PostgreSQLConnection(psycopg.Connection[Any]):
    """A connection that aborts when the server stops answering, where the driver would wait for ever."""

    is_pooled = False
    is_reused = False
    prepared_names: frozenset[str] = frozenset()
    server_id = ""  # once it has been asked for
    _cancelled_at: float | None = None
    _is_aborted = False

    def cancel_safe(self, *, timeout: float = 30.0) -> None:
        self._cancelled_at = self._cancelled_at or time.monotonic()
        try:
            super().cancel_safe(timeout=min(timeout, CANCEL_SECONDS))
        finally:
            if time.monotonic() - self._cancelled_at >= CANCEL_SECONDS and self._may_abort():
                self.abort()

    def end_transaction(self, sql: str) -> None:
        # In mid-command, whoever left it may still hold the driver's lock.
        if self.info.transaction_status not in (pq.TransactionStatus.IDLE, pq.TransactionStatus.ACTIVE):
            with self.expecting_answer():
                self.execute(sql.encode())

    @contextmanager
    def expecting_answer(self) -> Iterator[None]:
        timer = threading.Timer(ANSWER_SECONDS, self.abort)
        timer.daemon = True
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if not self._is_aborted:
                raise
            raise NoAnswer(f"the server said nothing for {ANSWER_SECONDS} seconds") from None
        finally:
            timer.cancel()

    @property
    def is_reusable(self) -> bool:
        """Whether the next table may use it. A cancel can arrive late, and a pooler does its own reuse."""
        is_idle = self.info.transaction_status == pq.TransactionStatus.IDLE
        return is_idle and not (self.is_pooled or self._cancelled_at or self._is_aborted)

    def reset(self) -> bool:
        """Make the session like a new one. If the server has ended it meanwhile, close and return False."""
        self.is_reused = True
        sql = f"{RESET_SESSION}; SELECT pg_advisory_unlock_all(), {_render_idle_setting(self)}"
        try:
            with self.expecting_answer():
                self.execute(sql.encode())
        except psycopg.Error:
            self.close()
        return not self.closed

    def _may_abort(self) -> bool:
        # A writer's statement could go on and keep its locks, so that session is left for recovery to end.
        return not CLAIM_TAG.fullmatch(self.info.parameter_status("application_name") or "")

    def abort(self) -> None:
        self._is_aborted = True
        with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self.fileno())) as raw:
            raw.shutdown(socket.SHUT_RDWR)


def build_parameters(endpoint: Endpoint, tunnel: Tunnel | None = None) -> dict[str, str]:
    """Return every libpq parameter, since libpq fills gaps from the worker's environment and files."""
    # libpq connects to the address, also to cancel, and verifies the certificate by the host's name.
    addresses = [tunnel.address] if tunnel else guard.resolve_server(endpoint)
    if not endpoint.username and not endpoint.access.trusted:
        raise StepError("bad_url", f"Connection {endpoint.name} names no user. Add one to its URL.")
    known = {option.keyword.decode(): option for option in pq.Conninfo.get_defaults()}
    blanks = {
        keyword: (option.compiled or b"").decode()
        for keyword, option in known.items()
        if option.envvar and keyword != "service"
    }
    options = {name: value for name, value in endpoint.options.items() if name in POSTGRESQL.options}
    has_authority = endpoint.options.get("ca_certificate")
    if has_authority and options.setdefault("sslmode", "verify-full") in ("disable", "allow", "prefer"):
        message = (
            f"Connection {endpoint.name} has a CA certificate, but its sslmode allows unverified servers."
        )
        raise StepError("bad_url", f"{message} Remove sslmode from its URL.")
    verifies = options.get("sslmode", "").startswith("verify")
    ours = {
        "host": ",".join([endpoint.host] * max(len(addresses), 1)),
        "hostaddr": ",".join(addresses),
        "port": str(tunnel.port if tunnel else endpoint.port or 5432),
        "dbname": endpoint.database,
        "user": endpoint.username,
        "password": endpoint.secrets.get("password", ""),
        "passfile": NO_FILE,
        "sslcert": NO_FILE,
        "sslkey": NO_FILE,
        "sslcrl": NO_FILE,
        "sslrootcert": (ssl.get_default_verify_paths().cafile or "system") if verifies else NO_FILE,
        "sslcertmode": "disable",
        "gssencmode": "disable",
        "require_auth": "!gss,!sspi",
        "min_protocol_version": "3.0",
        "max_protocol_version": "3.0",
        "client_encoding": "UTF8",
        "application_name": "towpath",
        "connect_timeout": "10",
        "keepalives_idle": "30",
        "keepalives_interval": "10",
        "keepalives_count": "3",
    }
    return blanks | {keyword: value for keyword, value in ours.items() if keyword in known} | options


def open_connection(endpoint: Endpoint, monitor: Monitor | None = None) -> PostgreSQLConnection:
    return (monitor or Monitor()).connect(partial(_open, endpoint))


def _open(endpoint: Endpoint) -> PostgreSQLConnection:
    with (
        open_tunnel(endpoint, probe=partial(_open, endpoint)) if endpoint.bastion else nullcontext() as tunnel
    ):
        return _connect_trusting(endpoint.options.get("ca_certificate"), build_parameters(endpoint, tunnel))


def _connect_trusting(authority: str | None, parameters: dict[str, str]) -> PostgreSQLConnection:
    if not authority:
        return _connect(parameters)
    # libpq takes only a file, and reads it again for each cancel, so it stays as long as the session.
    file = NamedTemporaryFile(prefix="towpath-ca-", buffering=0)  # noqa: SIM115
    try:
        file.write(authority.encode())
        connection = _connect(parameters | {"sslrootcert": file.name})
    except BaseException:
        file.close()
        raise
    weakref.finalize(connection, file.close)
    return connection


def _connect(parameters: dict[str, str]) -> PostgreSQLConnection:
    conninfo = psycopg.conninfo.make_conninfo("", **parameters)
    # A raw cursor leaves % alone.
    connection = PostgreSQLConnection.connect(
        conninfo, autocommit=True, prepare_threshold=None, cursor_factory=psycopg.RawCursor
    )
    try:
        _detect_pooler(connection)
    except psycopg.Error:
        connection.close()
        raise
    return connection


def _detect_pooler(connection: PostgreSQLConnection) -> None:
    """Detect a pooler, which makes up a process id at login, since it must pass on cancel requests."""
    announced = connection.info.backend_pid
    try:
        with connection.expecting_answer():
            probe = f"SELECT {_render_idle_setting(connection)} WHERE pg_backend_pid() = {announced}"
            connection.is_pooled = not connection.execute(probe.encode()).fetchall()
    except NoAnswer:
        if 0 < announced <= MAX_PID:
            raise
        # A pooler lets a client in at once, and then has it wait for a server connection.
        raise psycopg.OperationalError(POOL_IS_FULL) from None


def _render_idle_setting(connection: PostgreSQLConnection) -> str:
    """Return an expression that lifts the idle timeout, since a source sits idle while its target works."""
    has_timeout = connection.info.server_version >= 140_000
    return "set_config('idle_session_timeout', '0', false)" if has_timeout else "1"
