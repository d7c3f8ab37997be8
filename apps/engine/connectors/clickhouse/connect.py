"""Opens a client that reaches only an address that the guard allowed, and sends each statement once."""

import re
import ssl
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import clickhouse_connect
import urllib3
from clickhouse_connect.driver.exceptions import DatabaseError

from apps.engine import guard
from apps.engine.connectors.clickhouse.profile import HANDSHAKE
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.tls import make_tls_context

ANSWER_SECONDS = 3600


class Unreachable(Exception):
    """Not one of urllib3's errors, after which the driver would send the statement again."""


class Pool(urllib3.PoolManager):
    # Sent with every request, also those that the driver makes by itself while it connects.
    settings: Mapping[str, str] = {}

    def urlopen(self, method: str, url: str, redirect: bool = True, **options: Any) -> Any:  # type: ignore[override]
        if self.settings:
            url += ("&" if "?" in url else "?") + urlencode(self.settings)
        try:
            return super().urlopen(method, url, redirect=False, **options | {"retries": False})
        except urllib3.exceptions.HTTPError as error:
            if isinstance(cause := next(iter(error.args), None), ssl.SSLCertVerificationError):
                message = f"The ClickHouse server's certificate was not accepted: {cause.verify_message}"
                advice = "Give the connection its CA certificate, and a host name that the certificate lists."
                raise StepError("connection_failed", f"{message.rstrip('.')}. {advice}") from None
            raise Unreachable(re.sub(r"<[^>]*>: |\w+\(host=[^)]*\): ", "", str(error))) from None


def _is_secure(endpoint: Endpoint) -> bool:
    return bool(endpoint.options.get("ca_certificate")) or endpoint.options.get("secure") == "true"


def make_pool(endpoint: Endpoint) -> Pool:
    if not _is_secure(endpoint):
        return Pool(maxsize=2)
    context = make_tls_context(endpoint.options.get("ca_certificate"))
    return Pool(maxsize=2, ssl_context=context, server_hostname=endpoint.host)


def open_client(endpoint: Endpoint, pool: Pool) -> Any:
    if not (addresses := guard.resolve_server(endpoint)):
        raise StepError("bad_url", "ClickHouse is reached by a host and its HTTP port, not by a socket.")
    while True:
        try:
            return _open_at(addresses.pop(0), endpoint, pool)
        except Unreachable:
            if not addresses:
                raise


def _open_at(address: str, endpoint: Endpoint, pool: Pool) -> Any:
    def open_with(settings: Mapping[str, str]) -> Any:
        pool.settings = settings
        return clickhouse_connect.get_client(
            interface="https" if _is_secure(endpoint) else "http",
            host=f"[{address}]" if ":" in address else address,
            port=endpoint.port or 8123,
            username=endpoint.username or "default",
            password=endpoint.secrets.get("password", ""),
            database=endpoint.database,
            compress=False,
            query_retries=0,
            send_receive_timeout=ANSWER_SECONDS,
            pool_mgr=pool,
            server_host_name=endpoint.host,
            autogenerate_session_id=False,
        )

    try:
        return open_with(HANDSHAKE)
    except DatabaseError as error:
        if not re.search(r"\((READONLY|SETTING_CONSTRAINT_VIOLATION)\)", str(error)):
            raise
    return open_with({})
