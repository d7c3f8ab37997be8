"""Reads a server's settings, and how far its binary log has got."""

import re
import time
from functools import cached_property

from apps.engine.cdc.mysql.position import FIRST_OFFSET, BinlogPosition, Place, parse_place
from apps.engine.connectors.mysql.session import Session
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError

# MySQL and MariaDB each have only some of these.
VARIABLES = (
    *("version", "server_id", "server_uuid", "hostname", "port", "lower_case_table_names"),
    *("log_bin", "binlog_format", "binlog_expire_logs_seconds", "expire_logs_days"),
    *("binlog_expire_logs_auto_purge", "log_slave_updates", "log_replica_updates", "gtid_slave_pos"),
    *("wsrep_on", "sync_binlog", "innodb_flush_log_at_trx_commit"),
)
STATUS = (
    *("Uptime", "Com_reset", "Slaves_running", "Binlog_snapshot_file", "Binlog_snapshot_position"),
    "Ongoing_anonymous_transaction_count",
)
COMMIT_WAIT_SECONDS, POLL_SECONDS = 0.5, 0.005


class Server:
    def __init__(self, session: Session) -> None:
        self.session = session
        # As of the last `find_committed`: when the server started, and how far it had logged.
        self.started_at, self.logged = 0, (0, 0)

    @cached_property
    def variables(self) -> dict[str, str]:
        return dict(self.session.query(f"SHOW GLOBAL VARIABLES WHERE Variable_name IN {VARIABLES}"))

    @cached_property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", self.variables["version"])[:3]))

    @property
    def logs_replicated_changes(self) -> bool:
        return "ON" in (self.variables.get("log_replica_updates"), self.variables.get("log_slave_updates"))

    @property
    def is_durable(self) -> bool:
        """Whether the log and the tables agree after a crash."""
        known = self.variables
        return known["sync_binlog"] == "1" and known.get("innodb_flush_log_at_trx_commit") in ("1", "3")

    @cached_property
    def filters(self) -> tuple[list[str], list[str]]:
        """The databases in `binlog_do_db`, and those in `binlog_ignore_db`."""
        only, ignored = (self.fold(names).split(",") if names else [] for names in self._show_log()[2:4])
        return only, ignored

    @property
    def shows_log(self) -> bool:
        """Whether there is a log, and the user may ask how far it has got."""
        try:
            return self.variables["log_bin"] == "ON" and bool(self.filters)
        except StepError as error:
            if error.code != "insufficient_privilege":
                raise
            return False

    def logs_schema(self, schema: str) -> bool:
        only, ignored = self.filters
        return self.fold(schema) in only if only else self.fold(schema) not in ignored

    def fold(self, name: str) -> str:
        """Return the same text for all names that the server takes for the same table or database."""
        return name if self.variables["lower_case_table_names"] == "0" else name.lower()

    def fold_table(self, schema: str, name: str) -> TableName:
        return TableName(self.fold(schema), self.fold(name))

    def read_status(self) -> dict[str, str]:
        return dict(self.session.query(f"SHOW GLOBAL STATUS WHERE Variable_name IN {STATUS}"))

    def list_grants(self) -> list[str]:
        return [grant for (grant,) in self.session.query("SHOW GRANTS")]

    def list_files(self) -> dict[str, int]:
        """Return the size of each file of the log."""
        return {name: int(size) for name, size, *_ in self.session.query("SHOW BINARY LOGS")}

    def find_end(self) -> Place:
        """Return a place after every transaction that a session can see."""
        return parse_place(*self._show_log()[:2])

    def find_committed(self) -> BinlogPosition:
        """Return a position before which every transaction is visible. A commit is logged before that."""
        status = self.read_status()
        if self.session.is_mariadb:
            file, offset = status["Binlog_snapshot_file"], status["Binlog_snapshot_position"]
        else:
            file, offset = self._show_log()[:2]
        self.logged = parse_place(file, offset)
        if not (self.session.is_mariadb or self._wait_for_commits()):
            # The server begins a file only when all transactions in the one before have committed.
            offset = str(FIRST_OFFSET)
        [(now,)] = self.session.query("SELECT UNIX_TIMESTAMP()")
        self.started_at, known = int(now) - int(status["Uptime"]), self.variables
        return BinlogPosition(
            file.rpartition(".")[0],
            parse_place(file, offset),
            known.get("server_uuid") or known["server_id"],
            f"{known['hostname']}:{known['port']}",
            int(now),
            int(status.get("Com_reset", 0)),
        )

    def _wait_for_commits(self) -> bool:
        """Wait briefly until MySQL has committed the transactions that it has logged. Return whether it has.

        From being logged until it has committed, a transaction owns its GTID, or counts as anonymous.
        """
        deadline, owned, is_anonymous = time.monotonic() + COMMIT_WAIT_SECONDS, None, True
        while True:
            [(text,)] = self.session.query("SELECT @@GLOBAL.gtid_owned")
            now_owned = set(re.findall(r"\d+#\d+", text or ""))
            owned = now_owned if owned is None else owned & now_owned
            is_anonymous = is_anonymous and self.read_status()["Ongoing_anonymous_transaction_count"] != "0"
            if not (owned or is_anonymous):
                return True
            if time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)

    def _show_log(self) -> tuple[str, ...]:
        is_renamed = not self.session.is_mariadb and self.version >= (8, 2)
        [row] = self.session.query("SHOW BINARY LOG STATUS" if is_renamed else "SHOW MASTER STATUS")
        return tuple(row)
