"""Sends statements to a ClickHouse server, with the settings that keep their results whole."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from tempfile import SpooledTemporaryFile
from typing import Any, TypeVar
from uuid import uuid4

import pyarrow as pa
import urllib3
from clickhouse_connect.driver.exceptions import ClickHouseError

from apps.engine.connectors.base import BATCH_BYTES
from apps.engine.connectors.busy import refuse_busy, retry_while_busy
from apps.engine.connectors.clickhouse.connect import Pool, Unreachable, make_pool, open_client
from apps.engine.connectors.clickhouse.profile import FOR_OWN, FOR_READS, FOR_SCRIPTS, LIST_SETTINGS, Profile
from apps.engine.connectors.sql.dialect import SqlDialect
from apps.engine.connectors.sql.statements import bind
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

T = TypeVar("T")
CLICKHOUSE = SqlDialect(
    tokens=r"""
        (?P<comment> (?:--|\#[ !]|//)[^\n]* ) | (?P<nesting> /\* )
        | (?P<special> (?P<edge>['"`])(?:(?!(?P=edge))[^\\]|\\.)*+(?:(?P=edge)|\\?\Z) )
    """,
    reads_iso_dates=True,
    sqlglot="clickhouse",
)
FAILURES = (ClickHouseError, Unreachable, urllib3.exceptions.HTTPError, OSError, pa.ArrowInvalid)
PARAMETER_TYPES = {bool: "Bool", int: "Int64", float: "Float64", date: "Date32"}
# The server's messages for these name only what the statement named. Others may quote a row.
QUOTABLE = re.compile(
    r"UNKNOWN_\w+|SYNTAX_ERROR|ACCESS_DENIED|READONLY|NOT_AN_AGGREGATE|ILLEGAL_TYPE\w+"
    r"|TOO_MANY_(ROWS|BYTES)\w*|TIMEOUT_EXCEEDED|SETTING_CONSTRAINT_VIOLATION"
)
TRANSIENT = re.compile(r"TOO_MANY_(?!ROWS|BYTES)\w+|TIMEOUT_EXCEEDED|MEMORY_LIMIT_EXCEEDED")
BUSY = ("TOO_MANY_SIMULTANEOUS_QUERIES", "USER_SESSION_LIMIT_EXCEEDED")


class Session:
    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        self.endpoint, self.monitor = endpoint, monitor
        self._client: Any = None
        self._pool: Pool | None = None
        self._profile: Profile | None = None
        self._running: set[str] = set()

    @property
    def profile(self) -> Profile:
        """The user's settings. Reading this first is what connects."""
        self._profile = self._profile or retry_while_busy(self.monitor, self._connect)
        return self._profile

    def _connect(self) -> Profile:
        pool = self._pool = self._pool or make_pool(self.endpoint)
        with self._calling():
            self._client = self.monitor.connect(lambda: open_client(self.endpoint, pool))
            answer = self._client.raw_query(LIST_SETTINGS, fmt="JSONCompactEachRow")
        profile = Profile.read(self.endpoint.name, json.loads(answer.partition(b"\n")[0] or "[[]]")[0])
        if "readonly" not in profile.values:
            message = (
                f"ClickHouse gave connection {self.endpoint.name} no rows of system.settings, so it would "
                "cut other reads too. Remove `offset` and any filter of results from the user's profile."
            )
            raise StepError("unsafe_profile", message)
        pool.settings = {**pool.settings, **profile.make_exact()}
        return profile

    @contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            with self.monitor.cancelling(self.cancel):
                yield
        except FAILURES as error:
            self.monitor.check()
            raise self._translate(error) from None

    def _send(self, settings: Mapping[str, str], call: Callable[[dict[str, Any]], T], *, again: bool) -> T:
        """Send a statement. With `again`, it is repeated while the server is too busy for it."""
        # The server sends nothing until a statement has ended, so a failure cannot pass for fewer rows.
        sent = {**self.profile.override(settings), "wait_end_of_query": 1}

        def attempt() -> T:
            self._running.add(name := f"towpath-{uuid4()}")
            try:
                with self._calling():
                    return call({**sent, "query_id": name})
            finally:
                self._running.discard(name)

        return retry_while_busy(self.monitor, attempt) if again else attempt()

    def _translate(self, error: Exception) -> StepError:
        text, name = str(error), self.endpoint.name
        if not (codes := re.findall(r"\(([A-Z][A-Z_]{3,})\)", text)):
            return StepError(
                "connection_failed",
                f"Connection {name} got no proper answer from ClickHouse: {text[:200].rstrip('.')}. Check "
                "the host, that the port is the HTTP one (8123, or 8443 with ?secure=true), and TLS.",
                transient=True,
            )
        code = codes[-1]
        if code in ("AUTHENTICATION_FAILED", "REQUIRED_PASSWORD"):
            return StepError("login_failed", f"ClickHouse refused the user or password of connection {name}.")
        if code in BUSY:
            return refuse_busy(self.endpoint, code)
        said = re.search(r"DB::Exception: (.{1,400})", text) if QUOTABLE.fullmatch(code) else None
        detail = said[1] if said else f"{code}. The server's query log has the details."
        return StepError(
            code.lower(), f"ClickHouse answered: {detail}", transient=bool(TRANSIENT.match(code))
        )

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        """Run a statement, and return its rows if it has any."""
        fmt = "JSONCompactEachRow" if sql.lstrip().startswith(("SELECT", "DESCRIBE", "EXPLAIN")) else None
        bound = _bind(sql, parameters)
        # A tenant's query must be described under the settings that it is read with.
        settings = FOR_READS if sql.startswith(("DESCRIBE", "EXPLAIN")) else FOR_OWN
        answer = self._send(
            settings, lambda sent: self._client.raw_query(*bound, settings=sent, fmt=fmt), again=True
        )
        return [json.loads(line.decode(errors="replace")) for line in answer.splitlines()] if fmt else []

    def change(self, sql: str, parameters: Mapping[str, Any]) -> None:
        """Run a tenant's statement. It may have reached other servers before one of them was too busy."""
        bound = _bind(sql, parameters)
        self._send(FOR_SCRIPTS, lambda sent: self._client.raw_query(*bound, settings=sent), again=False)

    def stream(
        self, sql: str, parameters: Mapping[str, Any], *, final: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Yield a query's rows. With `final`, each table is read as though its parts had been merged."""
        bound, settings = _bind(sql, parameters), dict(FOR_READS)
        if final:
            settings["final"] = "1"
        if self.profile.values["readonly"] == "0":
            settings["readonly"] = "2"

        # The answer is taken at once, since the server disconnects a reader that pauses for half a minute.
        with SpooledTemporaryFile(8 * BATCH_BYTES) as file:

            def download(sent: dict[str, Any]) -> None:
                with closing(self._client.raw_stream(*bound, settings=sent, fmt="ArrowStream")) as answer:
                    while piece := answer.read(BATCH_BYTES):
                        self.monitor.check()
                        file.write(piece)

            self._send(settings, download, again=True)
            file.seek(0)
            with self._calling():
                for rows in pa.ipc.open_stream(file):
                    self.monitor.check()
                    yield rows

    def insert(self, table: str, rows: pa.Table) -> None:
        """Insert rows. `table` is SQL, with its list of columns."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        block = sink.getvalue().to_pybytes()
        self._send(
            FOR_OWN,
            lambda sent: self._client.raw_insert(table, insert_block=block, settings=sent, fmt="ArrowStream"),
            again=True,
        )

    def cancel(self) -> None:
        for name in list(self._running):
            if self._client:
                with suppress(ClickHouseError, Unreachable):
                    self._client.raw_query(f"KILL QUERY WHERE query_id = '{name}' ASYNC")

    def close(self) -> None:
        if self._pool:
            self._pool.clear()


def _bind(sql: str, parameters: Mapping[str, Any]) -> tuple[str, dict[str, Any] | None]:
    used: dict[str, Any] = {}

    def render(name: str) -> str:
        value, place = parameters[name], f"p{len(used)}"
        if value is None:
            return "NULL"
        kind = PARAMETER_TYPES.get(type(value), "String")
        if isinstance(value, datetime):
            moment = value.astimezone(UTC).replace(tzinfo=None) if value.tzinfo else value
            kind, value = "DateTime64(6, 'UTC')", str(moment)
        elif isinstance(value, Decimal):
            kind = f"Decimal(76, {max(0, -int(value.as_tuple().exponent))})"
        elif kind == "String":
            value = json.dumps(value) if isinstance(value, dict | list) else str(value)
        used[place] = value
        return f"{{{place}:{kind}}}"

    return bind(sql, CLICKHOUSE, parameters, render), used or None
