"""A session that only reads, and never commits."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from apps.engine import guard
from apps.engine.columns import find_name
from apps.engine.connectors.alchemy.dialects import Dialect, MySQL, Oracle, PostgreSQL
from apps.engine.connectors.alchemy.mssql import SQLServer
from apps.engine.connectors.alchemy.reader import QueryReader, TableReader
from apps.engine.connectors.base import Connector
from apps.engine.connectors.busy import refuse_busy, retry_while_busy
from apps.engine.connectors.reader import CursorReader, Reader
from apps.engine.connectors.tables import TableName
from apps.engine.definition.copy import SourceSpec
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.ssh.tunnel import Tunnel, blame_hop, open_tunnel

DRIVERS = {"mssql": "mssql+pymssql", "oracle": "oracle+oracledb"}
# These take the database's name for a file's.
ON_DISK = ("sqlite", "duckdb", "access")
# Some drivers join the parts into one string, in which other characters could add a host or a file.
PLAIN = re.compile(r"[\w$][\w .$@\\-]*")
HOST = re.compile(r"[\w.:-]+")
DIALECTS = {
    "postgresql": PostgreSQL(),
    "mysql": MySQL(),
    "mariadb": MySQL(),
    "oracle": Oracle(),
    "mssql": SQLServer(),
}
OWN_SCHEMAS = ("information_schema", "performance_schema", "pg_catalog", "mysql", "sys")
# No standard names this error, and a foreign driver has only its server's message for it.
BUSY = re.compile(
    r"too many (clients|connections)|remaining connection slots|max_user_connections"
    r"|ORA-(00018|00020|02391|12516|12519|12520)|maximum number of .* user connections|session limit for",
    re.IGNORECASE,
)


def build_url(endpoint: Endpoint) -> sa.URL:
    driver = DRIVERS.get(endpoint.scheme) or endpoint.scheme.removeprefix("sqlalchemy+")
    if driver.partition("+")[0] in ON_DISK:
        raise StepError("bad_url", f"Connection {endpoint.name} must name a database server, not a file.")
    if not (
        HOST.fullmatch(endpoint.host) and all(map(PLAIN.fullmatch, (endpoint.database, endpoint.username)))
    ):
        raise StepError(
            "bad_url",
            f"Connection {endpoint.name} needs a host, a user and a database, each a plain name.",
        )
    allowed = endpoint.kind.options
    options = {key: value.replace("+", " ") for key, value in endpoint.options.items() if key in allowed}
    database: str | None = endpoint.database
    if driver.startswith("oracle"):
        options["service_name"], database = endpoint.database, None
    password = endpoint.secrets.get("password")
    port = endpoint.port or endpoint.kind.port
    return sa.URL.create(driver, endpoint.username, password, endpoint.host, port, database, options)


def route_url(url: sa.URL, tunnel: Tunnel) -> sa.URL:
    """Point a URL at a tunnel. A driver that cannot be told the real name fails to verify a certificate."""
    driver, real_name = url.get_driver_name(), url.host or ""
    if driver.startswith("psycopg"):
        return url.set(port=tunnel.port).update_query_dict({"hostaddr": tunnel.address})
    names = {"HostNameInCertificate": real_name} if url.drivername in ("mssql", "mssql+pyodbc") else {}
    return url.set(host=tunnel.address, port=tunnel.port).update_query_dict(names)


def _keep_json(text: str | bytes) -> str:
    return text if isinstance(text, str) else bytes(text).decode()


class AlchemySource(Connector):
    source_key = "table"
    _connection: sa.Connection | None = None
    _driver: Any = None

    def _connect(self) -> sa.Connection:
        url = build_url(self.endpoint)
        if not self.endpoint.access.trusted:
            # A foreign driver looks up the host again, follows redirects and reads its own settings.
            message = f"Only a site admin can add connection {self.endpoint.name}. Ask one to."
            raise StepError("address_refused", message)
        if url.port is None:
            raise StepError("bad_url", f"Connection {self.endpoint.name} names no port. Add it to the URL.")
        with self._translating():
            connection = self.monitor.connect(partial(self._open, url))
        self._driver = connection.connection.driver_connection
        return connection

    def _open(self, url: sa.URL) -> sa.Connection:
        if not self.endpoint.bastion:
            guard.resolve_server(self.endpoint)
            return self._create_engine(url).connect()
        with open_tunnel(self.endpoint, probe=partial(self._open, url)) as tunnel:
            return self._create_engine(url, tunnel).connect()

    def _create_engine(self, url: sa.URL, tunnel: Tunnel | None = None) -> sa.Engine:
        try:
            takes_json = "json_deserializer" in sa.util.get_cls_kwargs(url.get_dialect())
            extra = {"json_deserializer": _keep_json} if takes_json else {}
            routed = route_url(url, tunnel) if tunnel else url
            return sa.create_engine(routed, poolclass=sa.NullPool, hide_parameters=True, **extra)
        except (sa.exc.NoSuchModuleError, ImportError):
            raise StepError(
                "missing_driver",
                f"The SQLAlchemy dialect or driver {url.drivername} is not installed. "
                "A site admin can install it with pip on each server and worker.",
            ) from None

    @contextmanager
    def calling(self) -> Iterator[sa.Connection]:
        with self._translating():
            connection = self._connection = self._connection or retry_while_busy(self.monitor, self._connect)
            if not connection.in_transaction():
                _get_dialect(connection).begin(connection)
            self.monitor.check()
            yield connection

    def roll_back(self) -> None:
        with self._translating():
            if self._connection is not None:
                self._connection.rollback()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            with self.monitor.cancelling(self.cancel):
                yield
        except (StepError, Stopped):
            raise
        except Exception as error:  # A foreign driver may raise anything.
            self.monitor.check()
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> StepError:
        cause = getattr(error, "orig", None) or error
        text = scrub(str(cause).partition("\n")[0], [self.endpoint]).rstrip(".")
        if self._connection is None and BUSY.search(text):
            return refuse_busy(self.endpoint, text)
        if self._connection is None or getattr(error, "connection_invalidated", False):
            message = f"Connection {self.endpoint.name} failed: {text}. Check its address, user and password."
            failure = StepError("connection_failed", message, transient=self._connection is not None)
            return blame_hop(self.endpoint, failure)
        if isinstance(error, sa.exc.DataError) or re.search("conver|invalid input", text, re.IGNORECASE):
            # These quote a value.
            text = re.sub(r"""["'].*["']""", "(hidden)", text)
        return StepError("source_failed", f"Connection {self.endpoint.name} said: {text}.")

    @contextmanager
    def streaming(self, statement: Any) -> Iterator[sa.CursorResult[Any]]:
        options = {"stream_results": True, "max_row_buffer": 200}
        with self.calling() as connection, connection.execute(statement, execution_options=options) as result:
            yield result
        self.monitor.check()

    @property
    def dialect(self) -> Dialect:
        with self.calling() as connection:
            return _get_dialect(connection)

    def cancel(self) -> None:
        # No standard names this. Without it, a step stops when the next rows come.
        with suppress(Exception):
            if hasattr(self._driver, "cancel_safe"):
                # psycopg's plain `cancel` stops every thread of the process until the server has answered.
                self._driver.cancel_safe(timeout=2)
            else:
                self._driver.cancel()

    def close(self) -> None:
        if self._connection is not None:
            with suppress(Exception):
                self._connection.close()

    def describe(self) -> str:
        with self.calling() as connection:
            dialect = connection.dialect
            version = ".".join(map(str, (dialect.server_version_info or ())[:3]))
            return f"{dialect.name} {version} through {dialect.driver}, database {self.endpoint.database}"

    def list_sources(self) -> list[str]:
        with self.calling() as connection:
            inspector = sa.inspect(connection)
            found = []
            for schema in inspector.get_schema_names():
                if schema.lower() not in OWN_SCHEMAS:
                    with suppress(sa.exc.DBAPIError):  # The user may not look into every schema.
                        found += [TableName(schema, name).text for name in _list(inspector, schema)]
            return found

    @property
    def dialect_name(self) -> str:
        with self.calling() as connection:
            return connection.dialect.name

    def query(self, sql: str, **parameters: Any) -> list[Any]:
        with self.calling() as connection:
            return list(connection.execute(sa.text(sql), parameters))

    def find_own_schema(self) -> str:
        with self.calling() as connection:
            return connection.dialect.default_schema_name or ""

    def reflect_tables(self, is_wanted: Callable[[str], bool]) -> list[tuple[str, str, bool]]:
        """Return the schema and name of each table or view in the wanted schemas, and which are views."""
        own, found = self.find_own_schema(), []
        with self.calling() as connection:
            inspector = sa.inspect(connection)
            for schema in filter(is_wanted, dict.fromkeys([own, *inspector.get_schema_names()])):
                if schema.lower() not in OWN_SCHEMAS:
                    views = set(_list_views(inspector, schema or None))
                    found += [(schema, name, name in views) for name in _list(inspector, schema or None)]
        return found

    def read(self, source: SourceSpec, parameters: Mapping[str, Any]) -> CursorReader:
        if source.query is None:
            return self._read_table(source, None)
        return QueryReader(self, self.dialect.parse_query(source.query, parameters))

    def read_sample(self, source: SourceSpec, rows: int) -> Reader:
        return self._read_table(source, rows)

    def _read_table(self, source: SourceSpec, limit: int | None) -> TableReader:
        if source.table is None:
            message = f"Connection {self.endpoint.name} is a database. Read a `table` or a `query`."
            raise StepError("bad_source", message)
        asked = TableName.parse(source.table)
        with self.calling() as connection:
            inspector, schema = sa.inspect(connection), asked.schema or None
            if (name := find_name(asked.name, _list(inspector, schema))) is None:
                message = (
                    f"There is no table {source.table} in connection {self.endpoint.name}. Check its name."
                )
                raise StepError("missing_table", message)
            types = {one["name"]: one["type"] for one in inspector.get_columns(name, schema)}
            key = inspector.get_pk_constraint(name, schema)["constrained_columns"]
            is_view = name in inspector.get_view_names(schema)
        table = sa.table(name, *map(sa.column, types), schema=schema)
        return TableReader(self, table, types, key, limit=limit, is_view=is_view)


def _get_dialect(connection: sa.Connection) -> Dialect:
    return DIALECTS.get(connection.dialect.name) or Dialect()


def _list(inspector: sa.Inspector, schema: str | None) -> list[str]:
    return [*inspector.get_table_names(schema), *_list_views(inspector, schema)]


def _list_views(inspector: sa.Inspector, schema: str | None) -> list[str]:
    views = inspector.get_view_names(schema)
    with suppress(NotImplementedError):
        return [*views, *inspector.get_materialized_view_names(schema)]
    return views
