"""Finds the settings and grants that a server lacks for its binary log to be followed."""

import re
from collections.abc import Iterator, Sequence

from apps.engine.cdc.log import Requirement
from apps.engine.cdc.mysql.events import read_events
from apps.engine.cdc.mysql.position import FIRST_OFFSET
from apps.engine.cdc.mysql.server import Server
from apps.engine.connectors.mysql.session import backquote
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

DAY_SECONDS = 86_400
LEAST_RETENTION_SECONDS, ADVISED_RETENTION_DAYS = 3600, 7
_GLOBAL_GRANT = r"GRANT ([A-Z_, ]*, ?)?(ALL PRIVILEGES|{})(,[A-Z_, ]*)? ON \*\.\* "
_MAY_STREAM = re.compile(_GLOBAL_GRANT.format("REPLICATION SLAVE|REPLICATION REPLICA"))
_MAY_MONITOR = re.compile(_GLOBAL_GRANT.format("REPLICATION CLIENT|BINLOG MONITOR"))


def list_requirements(server: Server, tables: Sequence[TableName]) -> list[Requirement]:
    found = list(_check_settings(server))
    if not _has_grants(server):
        return [*found, _ask_for_grants(server)]
    if server.variables["log_bin"] == "ON":
        found += _check_filters(server, tables)
    if not server.logs_replicated_changes and _is_replica(server):
        name = "log_replica_updates" if "log_replica_updates" in server.variables else "log_slave_updates"
        problem = "The server is a replica, and does not log the changes that it receives."
        found.append(Requirement(problem, advice=_ask_for_restart(f"{name} = ON")))
    return found


def _check_settings(server: Server) -> Iterator[Requirement]:
    known = server.variables
    if known["log_bin"] != "ON":
        yield Requirement("The binary log is off.", advice=_ask_for_restart("log_bin = binlog"))
    if known["binlog_format"] != "ROW":
        problem = f"binlog_format is {known['binlog_format']}, and must be ROW."
        yield _ask_to_set(
            server, problem, "binlog_format", "ROW", "Sessions keep the old format until they end."
        )
    seconds = int(known.get("binlog_expire_logs_seconds", 0))
    seconds = seconds or round(float(known.get("expire_logs_days", 0)) * DAY_SECONDS)
    if 0 < seconds < LEAST_RETENTION_SECONDS and known.get("binlog_expire_logs_auto_purge") != "OFF":
        problem = (
            f"The binary log is kept for only {seconds:,} seconds, and must be kept for an hour or more."
        )
        if "binlog_expire_logs_seconds" in known:
            yield _ask_to_set(
                server, problem, "binlog_expire_logs_seconds", ADVISED_RETENTION_DAYS * DAY_SECONDS
            )
        else:
            yield _ask_to_set(server, problem, "expire_logs_days", ADVISED_RETENTION_DAYS)


def _ask_to_set(server: Server, problem: str, name: str, value: object, advice: str = "") -> Requirement:
    if not server.session.is_mariadb:
        return Requirement(problem, f"SET PERSIST {name} = {value};", advice)
    lasting = f"Also add `{name} = {value}` under [mysqld] in my.cnf, so that it outlasts a restart."
    return Requirement(problem, f"SET GLOBAL {name} = {value};", f"{lasting} {advice}".strip())


def _ask_for_restart(line: str) -> str:
    return f"Add `{line}` under [mysqld] in my.cnf, and restart the server."


def _has_grants(server: Server) -> bool:
    grants = server.list_grants()
    is_listed = any(map(_MAY_STREAM.match, grants))
    if server.variables["log_bin"] != "ON":
        return is_listed and any(map(_MAY_MONITOR.match, grants))
    # A grant may come from a role that the list does not expand.
    return server.shows_log and (is_listed or _try_streaming(server))


def _try_streaming(server: Server) -> bool:
    now = server.find_committed()
    start = (now.place[0], FIRST_OFFSET)
    try:
        return bool(list(read_events(server.session, now, start, start)))
    except StepError as error:
        if error.code != "insufficient_privilege":
            raise
        return False


def _ask_for_grants(server: Server) -> Requirement:
    [(account,)] = server.session.query("SELECT CURRENT_USER()")
    user, _, host = account.rpartition("@")
    is_renamed = server.session.is_mariadb and server.version >= (10, 5, 2)
    grants = f"REPLICATION SLAVE, {'BINLOG MONITOR' if is_renamed else 'REPLICATION CLIENT'}"
    return Requirement(
        f"User {user} may not read the binary log.",
        f"GRANT {grants} ON *.* TO {backquote(user)}@{backquote(host)};",
    )


def _check_filters(server: Server, tables: Sequence[TableName]) -> Iterator[Requirement]:
    for schema in sorted({table.schema for table in tables} or {server.session.endpoint.database}):
        if schema and not server.logs_schema(schema):
            advice = f"Remove `binlog_ignore_db = {schema}` from my.cnf, and restart the server."
            yield Requirement(
                f"The binary log leaves out database {schema}.",
                advice=_ask_for_restart(f"binlog_do_db = {schema}") if server.filters[0] else advice,
            )


def _is_replica(server: Server) -> bool:
    if server.session.is_mariadb:
        return server.variables.get("wsrep_on") == "ON" or server.read_status()["Slaves_running"] != "0"
    return bool(server.session.query(f"SHOW {'REPLICA' if server.version >= (8, 0, 22) else 'SLAVE'} STATUS"))
