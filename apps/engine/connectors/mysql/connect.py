"""Opens a session with nothing but what the endpoint itself holds."""

import socket
import ssl
from functools import partial
from io import BufferedReader
from typing import Any

import pymysql
from pymysql.constants import CLIENT, FIELD_TYPE
from pymysql.converters import encoders

from apps.engine import guard
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.ssh import tunnel
from apps.engine.tls import make_tls_context

# A copy's own dates are checked beforehand, and an old table may have a zero date as a column's default.
STRICT = "STRICT_ALL_TABLES,ERROR_FOR_DIVISION_BY_ZERO,NO_ENGINE_SUBSTITUTION,NO_AUTO_VALUE_ON_ZERO"
STRICT_FOR_SCRIPTS = f"{STRICT},NO_ZERO_DATE,NO_ZERO_IN_DATE"
# Values must be formatted and checked the same whatever the server's defaults are. Any user may set these.
SETTINGS = f"""
    SET SESSION sql_mode = '{STRICT}', time_zone = '+00:00', lc_messages = 'en_US', sql_notes = 1,
        sql_safe_updates = 0, sql_select_limit = 18446744073709551615, sql_auto_is_null = 0,
        foreign_key_checks = 1, unique_checks = 1, completion_type = 0, sql_quote_show_create = 1,
        max_sort_length = 4096, group_concat_max_len = 1073741824
"""
# Every other value stays the server's own text, which unlike Python's types holds them all.
WHOLE = (FIELD_TYPE.TINY, FIELD_TYPE.SHORT, FIELD_TYPE.INT24, FIELD_TYPE.LONG, FIELD_TYPE.LONGLONG)
CONVERSIONS: dict[Any, Any] = {**encoders, **dict.fromkeys(WHOLE, int)}
LARGEST_PACKET = 2**30
READ_BUFFER_BYTES = 128 * 1024


def _choose_tls(endpoint: Endpoint, mode: str) -> dict[str, Any]:
    authority = endpoint.options.get("ca_certificate")
    if mode == "disable":
        return {"ssl_disabled": True}
    if mode == "prefer" or (mode == "require" and not authority):
        # Nothing is verified, so the system's authorities, which are slow to load, are not needed.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return {"ssl": context}
    context = make_tls_context(authority)
    context.check_hostname = mode == "verify-full"
    return {"ssl": context}


def _open_socket(endpoint: Endpoint, seconds: int) -> socket.socket:
    if not (addresses := guard.resolve_server(endpoint)):
        local = socket.socket(socket.AF_UNIX)
        try:
            local.connect(endpoint.host)
        except OSError:
            local.close()
            raise
        return local
    while True:
        try:
            raw = socket.create_connection((addresses.pop(0), endpoint.port or 3306), seconds)
            break
        except OSError:
            if not addresses:
                raise
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
        if hasattr(socket, name):
            raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return raw


def connect(endpoint: Endpoint, *, seconds: int | None = None) -> Any:
    """Open a connection. With `seconds`, no call on it waits longer than that."""
    if not endpoint.username:
        # The driver would use the name of the account that Towpath runs as.
        raise StepError("bad_url", f"Connection {endpoint.name} names no user. Add one to its URL.")
    timeout = seconds or int(endpoint.options.get("connect_timeout", 10))
    mode = endpoint.options.get(
        "sslmode", "verify-full" if endpoint.options.get("ca_certificate") else "prefer"
    )
    connection: Any = pymysql.Connection(
        host=endpoint.host,
        user=endpoint.username,
        password=endpoint.secrets.get("password", "").encode(),
        database=endpoint.database,
        charset="utf8mb4",
        conv=CONVERSIONS,
        autocommit=True,
        client_flag=CLIENT.FOUND_ROWS,
        init_command=SETTINGS,
        # With it, a server could ask for any of the worker's files.
        local_infile=False,
        max_allowed_packet=LARGEST_PACKET,
        read_timeout=timeout,
        program_name="towpath",
        defer_connect=True,
        **_choose_tls(endpoint, mode),
    )
    # Given `ssl`, the driver insists on it. One without this attribute might log in unencrypted instead.
    if mode == "prefer":
        # The driver sets the flag again if the server has TLS. MySQL refuses it otherwise.
        connection._ssl_required, connection.client_flag = False, connection.client_flag & ~CLIENT.SSL
    elif mode != "disable" and getattr(connection, "_ssl_required", None) is not True:
        message = f"The installed PyMySQL cannot be relied on to encrypt connection {endpoint.name}."
        raise StepError("unsupported_driver", f"{message} Install Towpath again, with its own dependencies.")
    if endpoint.bastion:
        connection.connect(tunnel.open_socket(endpoint, seconds=seconds, probe=partial(connect, endpoint)))
    else:
        connection.connect(_open_socket(endpoint, timeout))
    # The driver has no timeout for the greeting alone.
    connection._read_timeout = seconds
    # Its own buffer holds only some dozens of rows. Nothing is in it between statements.
    connection._rfile = BufferedReader(connection._rfile.detach(), READ_BUFFER_BYTES)
    return connection
