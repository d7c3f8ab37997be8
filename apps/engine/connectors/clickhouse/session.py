"""Sends statements to a ClickHouse server: each once, and only to an address that the guard allowed."""

import json
import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any
from uuid import uuid4

import pyarrow as pa
import urllib3
from clickhouse_connect.driver.exceptions import ClickHouseError
from clickhouse_connect.driver.httpclient import HttpClient

from apps.engine import guard
from apps.engine.connectors.statements import bind
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor

ANSWER_SECONDS = 3600
# The server sends nothing until a statement has ended, so that a failure cannot pass for a short answer.
SETTINGS = {"wait_end_of_query": 1, "output_format_json_quote_64bit_integers": 0}
READING = {"readonly": 2, "output_format_arrow_string_as_string": 0}
WRITING = {"async_insert": 0, "insert_deduplicate": 0, "max_partitions_per_insert_block": 10_000}
PARAMETER_TYPES = {bool: "Bool", int: "Int64", float: "Float64", date: "Date32"}
# The server's words for these name only what the statement named. Others may quote a row.
QUOTABLE = re.compile(r"UNKNOWN_\w+|SYNTAX_ERROR|ACCESS_DENIED|READONLY|NOT_AN_AGGREGATE|ILLEGAL_TYPE\w+")
PASSING = re.compile(r"TOO_MANY_\w+|TIMEOUT_EXCEEDED|MEMORY_LIMIT_EXCEEDED")


class Unreachable(Exception):
    """Not one of urllib3's errors, after which the driver would send the statement again."""


class Pool(urllib3.PoolManager):
    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> Any:  # type: ignore[override]
        try:
            return super().urlopen(method, url, redirect=False, **options | {"retries": False})
        except urllib3.exceptions.HTTPError as error:
            raise Unreachable(re.sub(r"<[^>]*>: |\w+\(host=[^)]*\): ", "", str(error))) from None


class Session:
    def __init__(self, endpoint: Endpoint, monitor: Monitor) -> None:
        self.endpoint, self.monitor = endpoint, monitor
        self._client: HttpClient | None = None
        self._pool: Pool | None = None
        self._running: set[str] = set()

    def _dial(self) -> HttpClient:
        endpoint = self.endpoint
        authority = endpoint.options.get("ca_certificate")
        secure = bool(authority) or endpoint.options.get("secure") == "true"
        if not (addresses := guard.resolve_server(endpoint)):
            raise StepError("bad_url", "ClickHouse is reached by a host and its HTTP port, not by a socket.")
        self._pool = Pool(maxsize=2)
        if secure:
            context = ssl.create_default_context(cadata=authority)
            self._pool = Pool(maxsize=2, ssl_context=context, server_hostname=endpoint.host)
        while True:
            address = addresses.pop(0)
            try:
                return HttpClient(
                    "https" if secure else "http",
                    f"[{address}]" if ":" in address else address,
                    endpoint.port or 8123,
                    endpoint.username or "default",
                    endpoint.secrets.get("password", ""),
                    endpoint.database,
                    compress=False,
                    query_retries=0,
                    send_receive_timeout=ANSWER_SECONDS,
                    pool_mgr=self._pool,
                    server_host_name=endpoint.host,
                    autogenerate_session_id=False,
                )
            except Unreachable:
                if not addresses:
                    raise

    @contextmanager
    def _calling(self, settings: Mapping[str, Any]) -> Iterator[tuple[HttpClient, dict[str, Any]]]:
        name = f"towpath-{uuid4()}"
        self._running.add(name)
        try:
            with self.monitor.cancelling(self.cancel):
                self._client = self._client or self._dial()
                yield self._client, {**SETTINGS, **settings, "query_id": name}
        except (
            ClickHouseError,
            Unreachable,
            urllib3.exceptions.HTTPError,
            OSError,
            pa.ArrowInvalid,
        ) as error:
            self.monitor.check()
            raise self._translate(error) from None
        finally:
            self._running.discard(name)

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
        said = re.search(r"DB::Exception: (.{1,400})", text) if QUOTABLE.fullmatch(code) else None
        detail = said[1] if said else f"{code}. The server's query log has the details."
        return StepError(code.lower(), f"ClickHouse answered: {detail}", transient=bool(PASSING.match(code)))

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        """Run a statement, and give its rows if it has any."""
        with self._calling(WRITING) as (client, settings):
            fmt = "JSONCompactEachRow" if sql.lstrip().startswith(("SELECT", "DESCRIBE")) else None
            answer = client.raw_query(*_bind(sql, parameters), settings=settings, fmt=fmt)
        return [json.loads(line) for line in answer.splitlines()] if fmt else []

    def change(self, sql: str, parameters: Mapping[str, Any]) -> None:
        """Run a tenant's statement. By itself the server would answer before a mutation had ended."""
        with self._calling({"async_insert": 0, "mutations_sync": 2}) as (client, settings):
            client.raw_query(*_bind(sql, parameters), settings=settings)

    def stream(self, sql: str, parameters: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
        with self._calling(READING) as (client, settings):
            answer = client.raw_stream(*_bind(sql, parameters), settings=settings, fmt="ArrowStream")
            with closing(answer):
                for rows in pa.ipc.open_stream(answer):
                    self.monitor.check()
                    yield rows

    def insert(self, table: str, rows: pa.Table) -> None:
        """`table` is SQL, with its list of columns."""
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, rows.schema) as writer:
            writer.write_table(rows)
        block = sink.getvalue().to_pybytes()
        with self._calling(WRITING) as (client, settings):
            client.raw_insert(table, insert_block=block, settings=settings, fmt="ArrowStream")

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

    def spell(name: str) -> str:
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

    return bind(sql, "clickhouse", parameters, spell), used or None
