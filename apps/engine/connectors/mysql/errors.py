"""Turns the server's errors into messages that quote no row."""

import re

from apps.engine.connectors.busy import refuse_busy
from apps.engine.connectors.database import RowRefused
from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError
from apps.engine.ssh.tunnel import blame_hop

_MISFIT = ("invalid_value", "The column's type or character set cannot hold the value exactly.")
_CHECK = ("check_violation", "The row breaks a check constraint of the table.")
_ORPHAN = ("foreign_key_violation", "The row refers to a row that is not there, through a foreign key.")
_PARENT = ("foreign_key_violation", "Other rows refer to it through a foreign key.")
_REPEAT = ("unique_violation", "Another row has the same unique key, as the column's collation compares it.")
_MISSING = ("not_null_violation", "The value is missing, and the column does not allow NULL.")
# The server's own messages for these quote values.
ROW_ERRORS = {
    **dict.fromkeys((1265, 1292, 1300, 1366, 1367, 1411, 1416, 1525, 3140, 3157, 3643, 3854), _MISFIT),
    **dict.fromkeys((1369, 3819, 4025), _CHECK),
    **dict.fromkeys((1216, 1452), _ORPHAN),
    **dict.fromkeys((1217, 1451), _PARENT),
    **dict.fromkeys((1062, 1586), _REPEAT),
    **dict.fromkeys((1048, 1263), _MISSING),
    **dict.fromkeys((1264, 1690), ("overflow", "The number is out of range for the column.")),
    1365: ("division_by_zero", "There is a division by zero."),
    1406: ("too_long", "The value is too long for the column."),
    1526: ("no_partition", "The table has no partition for the row."),
    1644: ("raise_exception", "A trigger on the table refused the row."),
}
SIGNAL = 1644
DENIED = ("insufficient_privilege", "Grant it to the connection's user.")
KNOWN = {
    **dict.fromkeys((1044, 1142, 1143, 1227, 1370), DENIED),
    **dict.fromkeys((1153, 1301), ("packet_too_large", "Raise the server's max_allowed_packet.")),
    **dict.fromkeys((1173, 3750, 4108), ("needs_primary_key", "")),
    **dict.fromkeys((1969, 3024), ("query_canceled", "Raise the user's time limit for statements.")),
    **dict.fromkeys((1290, 1836), ("read_only", "If this server is a replica, connect to its primary.")),
    1665: ("binlog_format", "Set the server's binlog_format to ROW or MIXED."),
    1049: ("invalid_schema_name", "Check the database's name, or create it."),
    1050: ("duplicate_table", ""),
    1054: ("undefined_column", ""),
    1059: ("name_too_long", "Shorten it to 64 characters."),
    1064: ("syntax_error", ""),
    **dict.fromkeys((1117, 1118), ("table_too_wide", "Copy fewer columns, with `exclude`.")),
    1146: ("undefined_table", "Check the table's name and its letter case."),
    1205: ("lock_not_available", "Another session is using the table."),
    1213: ("deadlock_detected", ""),
    1792: ("read_only_sql_transaction", "A source is read-only."),
}
TRANSIENT = (1205, 1213, 1317, 1412)
LOST = (0, 1053, 1152, 1158, 1159, 1160, 1161, 1927, 2003, 2006, 2013, 2014, 4031)
REFUSED = (1045, 1130, 1698, 1820, 1862, 2026, 2059, 3118, 3159, 4151)
BUSY = (1040, 1203)
OVER_USER_LIMIT = 1226  # of connections, or of statements in an hour


def translate(error: Exception, endpoint: Endpoint) -> StepError:
    if isinstance(error, UnicodeError):
        return StepError(
            "bad_text", f"Text to or from {endpoint.name} is not valid UTF-8. Read it as binary."
        )
    number = error.args[0] if error.args and isinstance(error.args[0], int) else 0
    if isinstance(error, OSError):
        number = 0
    return explain(number, str(error.args[-1] if error.args else "") or "it was closed", endpoint)


def explain(number: int, text: str, endpoint: Endpoint) -> StepError:
    text = scrub(text, [endpoint]).rstrip(".")
    if number in BUSY or (number == OVER_USER_LIMIT and "max_user_connections" in text):
        return refuse_busy(endpoint, text)
    if number in LOST or number in REFUSED:
        tls = "SSL" in text or number == 3159
        advice = "Check that the server is reachable." if number in LOST else "Check its user and password."
        if tls:
            advice = "Check the server's certificate, and the `sslmode` in the URL."
        if "mismatch" in text:
            advice = "A certificate that MySQL made for itself names no host, and needs `sslmode=verify-ca`."
        lasting = number in REFUSED or "CERTIFICATE" in text
        message = f"Connection {endpoint.name} failed: {text}. {advice}"
        return blame_hop(endpoint, StepError("connection_failed", message, transient=not lasting))
    if number in ROW_ERRORS:
        code, reason = ROW_ERRORS[number]
        named = re.search(r"[`']([^`']+)[`'] (?:at row \d+|cannot be null)$|FOREIGN KEY \(`([^`]+)`", text)
        column = (named[1] or named[2]) if named else ""
        said = f"{text}." if number == SIGNAL else reason + (f" The column is {column}." if column else "")
        if index := re.search(r"for key '(?:[^']*\.)?([^'.]+)'$", text):
            column = index[1]
        return RowRefused(code, f"MySQL ({endpoint.name}) said: {said}", reason=reason, column=column)
    code, advice = KNOWN.get(number, (f"mysql_{number}", ""))
    message = f"MySQL ({endpoint.name}) said: {text}. {advice}".strip()
    return StepError(code, message, transient=number in TRANSIENT)
