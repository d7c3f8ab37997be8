"""Snapshots, and positions that hold or are lost."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

import pymysql
import pytest

from apps.engine.cdc.changed_keys import ChangedKeys
from apps.engine.cdc.mysql.events import read_events
from apps.engine.cdc.mysql.position import BinlogPosition
from apps.engine.definition.copy import SourceSpec
from apps.engine.errors import SourceMoved, StepError, Stopped
from tests.support.mysql import MariaDB
from tests.support.waiting import wait_for


def count(store, name):
    return int(store.rows(f"SHOW GLOBAL STATUS LIKE '{name}'")[0][1])


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("mariadb") / "keys").write_text(f"1;{'ab' * 32}\n")
    encrypting = ("--plugin-load-add=file_key_management", f"--file-key-management-filename={keys}")
    with MariaDB("--lower-case-table-names=1", "--encrypt-binlog", *encrypting).running() as server:
        yield server


@pytest.fixture
def shop(own_server, make_store):
    """A database with a table `t`, on a server that the test may reset and restart."""
    store = make_store("shop", "mysql", own_server.create_database())
    store.run("CREATE TABLE t (id int PRIMARY KEY, v text)")
    return store


def test_a_quiet_poll_opens_no_stream_and_costs_the_same_for_any_number_of_tables(shop, tail):
    for number in range(12):
        shop.run(f"CREATE TABLE t{number} LIKE t")
    shop.run("RESET MASTER")  # or else a checkpoint for an earlier file may be logged at any time
    few, log = tail(shop, "t"), tail(shop, *(f"t{number}" for number in range(12)))
    position = log.position

    def measure(log):
        """Return what a poll finds, its connections and its statements."""
        with shop.connect() as client:
            sql = "SHOW GLOBAL STATUS WHERE Variable_name IN ('Connections', 'Questions')"
            before, found, after = client.execute(sql).fetchall(), log.poll(), client.execute(sql).fetchall()
        return found, *(int(new[1]) - int(old[1]) for old, new in zip(before, after, strict=True))

    for found, connections, statements in map(measure, (few, log)):
        assert (found, connections) == ({}, 1)
        assert statements < 25
    assert log.position == position

    shop.run("SET STATEMENT TIMESTAMP = 1700000000 FOR INSERT INTO t0 VALUES (1, ''), (2, '')")
    shop.run("INSERT INTO t VALUES (1, '')")
    shop.run("INSERT INTO t1 VALUES (3, '')")

    assert measure(log)[:2] == ({"t0": {"1", "2"}, "t1": {"3"}}, 2)
    assert (log.stretch.transactions, log.stretch.first_commit_at) == (2, datetime.fromtimestamp(1.7e9, UTC))


def test_events_end_where_the_server_says_when_a_file_is_read_from_its_middle(shop, tail):
    log = tail(shop, "t")
    start = BinlogPosition.parse(log.position)
    shop.run("SET STATEMENT binlog_annotate_row_events = OFF FOR INSERT INTO t VALUES (1, '')")
    number, offset = start.place
    listed = shop.rows(f"SHOW BINLOG EVENTS IN '{start.name_file(number)}' FROM {offset}")
    ends = [(number, end) for _, _, _, _, end, _ in listed]

    with log.connect():
        events = list(read_events(log.source.session, start, start.place, ends[-1]))

    assert [place for _, _, place, _ in events] == [start.place, *ends]


def test_a_commit_that_is_logged_but_not_yet_visible_is_not_passed(shop, tail):
    log = tail(shop, "t")
    shop.run(
        "SET GLOBAL rpl_semi_sync_master_wait_point = AFTER_SYNC, rpl_semi_sync_master_timeout = 600000, "
        "rpl_semi_sync_master_enabled = ON"
    )
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(shop.run, "INSERT INTO t VALUES (1, '')")
            wait_for(lambda: count(shop, "Rpl_semi_sync_master_wait_sessions"))
            log.poll()
            joining = tail(shop, "t")
            assert shop.rows("SELECT id FROM t") == []
        finally:
            shop.run("SET GLOBAL rpl_semi_sync_master_enabled = OFF")

    assert log.poll() == joining.poll() == {"t": {"1"}}


def test_an_xa_transaction_is_read_when_it_commits(shop, tail):
    def prepare(client, number):
        for sql in ("XA START '{}'", "INSERT INTO t VALUES ({}, '')", "XA END '{}'", "XA PREPARE '{}'"):
            client.execute(sql.format(number))

    log = tail(shop, "t")
    with shop.connect() as first, shop.connect() as second:
        prepare(first, 1)
        shop.run("INSERT INTO t VALUES (5, '')")
        prepare(second, 2)
        log.poll()
        late = tail(shop, "t")
        assert log.poll() == {}
        shop.run("FLUSH LOGS")
        second.execute("XA ROLLBACK '2'")
        assert log.poll() == {}
        first.execute("XA COMMIT '1'")

    assert late.poll() == {"t": "all"}
    assert [log.poll() for _ in range(3)] == [{"t": {"1"}}, {"t": {"1"}}, {}]


def test_a_table_that_is_replaced_after_the_snapshot_needs_a_new_one(shop, tail):
    shop.run("CREATE TABLE n LIKE t")
    log = tail(shop, "t")

    def read_after(sql):
        with log.connect() as reading:
            reading.open_snapshot(log.tables)
            shop.run(sql)
            reader = log.source.read(SourceSpec(connection="shop", table="t"), {})
            with suppress(StepError):
                list(reader.scan())
            reading.check_snapshot(log.tables)

    read_after("TRUNCATE n")
    read_after("INSERT INTO t VALUES (1, '')")
    for sql in ("RENAME TABLE t TO x, n TO t, x TO n", "TRUNCATE t", "OPTIMIZE TABLE t"):
        with pytest.raises(SourceMoved):
            read_after(sql)


def test_each_table_is_read_from_its_own_position(shop, tail):
    early = tail(shop, "t")
    shop.run("CREATE TABLE u LIKE t")
    shop.run("INSERT INTO t VALUES (1, '')")
    late = tail(shop, "u")

    with early.connect() as log, ChangedKeys() as changes:
        log.open_snapshot(early.tables + late.tables)
        log.read({early.tables[0]: early.position, late.tables[0]: late.position}, changes)

        assert (early.tables[0] in changes, late.tables[0] in changes) == (True, False)


def test_stop_ends_the_stream(shop, tail):
    log = tail(shop, "t")
    shop.run("INSERT INTO t VALUES (1, '')")

    with log.connect() as reading, ChangedKeys() as changes, pytest.raises(Stopped):
        reading.open_snapshot(log.tables)
        changes.add = lambda table, keys: log.source.monitor.stop()
        reading.read({log.tables[0]: log.position}, changes)


def test_changes_that_the_server_could_not_log_are_found_by_comparing(shop, tail):
    shop.run("CREATE TABLE other (v text) ENGINE = MyISAM")
    log = tail(shop, "t")
    shop.run("SET GLOBAL max_binlog_stmt_cache_size = 4096, binlog_stmt_cache_size = 4096")
    with pytest.raises(pymysql.Error):
        shop.run("INSERT INTO other SELECT MD5(seq) FROM seq_1_to_5000")
    shop.run("SET GLOBAL max_binlog_stmt_cache_size = DEFAULT, binlog_stmt_cache_size = DEFAULT")

    assert log.poll() == {"t": "all"}
    assert "could not log" in log.reasons["t"]


def test_a_replica_keeps_its_stream_and_is_no_source_unless_it_logs(shop, maria, tail):
    maria.run("CREATE TABLE t (id int PRIMARY KEY)")
    log, primary, (file, offset, *_) = tail(maria, "t"), maria.endpoint, *maria.rows("SHOW MASTER STATUS")
    streams = "SELECT id FROM information_schema.processlist WHERE command = 'Binlog Dump'"
    shop.run("SET GLOBAL server_id = 7, replicate_do_db = 'none'")
    shop.run(
        f"CHANGE MASTER TO master_host = '127.0.0.1', master_port = {primary.port}, master_user = 'tester', "
        f"master_password = '{primary.secrets['password']}', "
        f"master_log_file = '{file}', master_log_pos = {offset}"
    )
    shop.run("START SLAVE")
    try:
        wait_for(lambda: count(shop, "Slaves_running") and len(maria.rows(streams)) == 1)
        [replica] = maria.rows(streams)
        maria.run("INSERT INTO t VALUES (1)")

        assert log.poll() == {"t": {"1"}}
        assert replica in maria.rows(streams)
        with pytest.raises(StepError, match="`log_slave_updates = ON`"):
            tail(shop, "t")
    finally:
        shop.run("STOP SLAVE")
        shop.run("RESET SLAVE ALL")
        shop.run("SET GLOBAL server_id = 1, gtid_slave_pos = ''")


def test_a_position_outlasts_rotation_and_restarts_but_no_purge_reset_or_failover(own_server, shop, tail):
    log = tail(shop, "T")
    shop.run("SET GLOBAL binlog_checksum = NONE, log_bin_compress = ON, log_bin_compress_min_len = 10")
    shop.run("INSERT INTO T VALUES (1, REPEAT('a', 999))")
    shop.run("SET GLOBAL binlog_checksum = CRC32")
    shop.run("UPDATE t SET id = 2")
    assert log.poll() == {"T": {"1", "2"}}
    shop.run("ALTER TABLE T COMMENT 'a statement that is compressed'")
    assert log.poll() == {"T": "all"}
    shape = log.logged["T"].shape

    shop.run("DELETE FROM t")
    own_server.restart(stop_signal=signal.SIGTERM)
    shop.run("INSERT INTO t VALUES (3, '')")
    assert (log.poll(), log.loss, log.logged["T"].shape) == ({"T": {"2", "3"}}, "", shape)
    own_server.restart()
    assert (log.poll(), log.loss) == ({"T": "all"}, "")
    assert "has crashed" in log.reasons["T"]

    def purge():
        shop.run("PURGE BINARY LOGS BEFORE '2038-01-01'")
        return len(shop.rows("SHOW BINARY LOGS")) == 1

    shop.run("FLUSH LOGS")
    wait_for(purge)
    log.poll()
    assert "has purged binlog.0" in log.loss

    # The second time, the log ends at the very same place.
    for number in (4, 5):
        shop.run(f"INSERT INTO t VALUES ({number}, '')")
        shop.run("RESET MASTER")
        log.poll()
        assert "was reset" in log.loss
    shop.run("INSERT INTO t VALUES (6, '')")
    assert (log.poll(), log.loss) == ({"T": {"6"}}, "")

    shop.run("SET GLOBAL server_id = 2")
    log.poll()
    shop.run("SET GLOBAL server_id = 1")
    assert "another server" in log.loss


def test_what_the_server_lacks_is_given_as_sql_that_fixes_it(own_server, shop, make_store, tail):
    log = tail(shop, "t")
    shop.run("GRANT SELECT ON * TO \"it's\" IDENTIFIED BY 'plain'")
    shop.run("SET GLOBAL binlog_format = MIXED, binlog_expire_logs_seconds = 60")
    plain = make_store("plain", "mysql", f"mysql://it%27s:plain@{shop.url.partition('@')[2]}")
    with pytest.raises(StepError) as raised:
        tail(plain, "t")
    shop.run('GRANT BINLOG MONITOR ON *.* TO "it\'s"')

    log.store = plain
    with log.connect() as reading:
        lacking = reading.list_requirements()
    assert [one.sql for one in lacking] == [
        "SET GLOBAL binlog_format = ROW;",
        "SET GLOBAL binlog_expire_logs_seconds = 604800;",
        "GRANT REPLICATION SLAVE, BINLOG MONITOR ON *.* TO `it's`@`%`;",
    ]
    for one in lacking:
        assert f"{one.problem} Run: {one.sql}" in raised.value.message
        shop.run(one.sql)
    shop.run("INSERT INTO t VALUES (1, '')")
    assert log.poll() == {"t": {"1"}}

    own_server.restart(f"--binlog-ignore-db={shop.endpoint.database}", stop_signal=signal.SIGTERM)
    with pytest.raises(StepError, match="Remove `binlog_ignore_db = test_"):
        log.poll()
    own_server.restart("--skip-log-bin")
    with log.connect() as reading:
        assert ["`log_bin = binlog`" in one.advice for one in reading.list_requirements()] == [True]
        assert reading.open_snapshot(log.tables)[log.tables[0]].key == ["id"]
        shop.run('REVOKE BINLOG MONITOR ON *.* FROM "it\'s"')
        assert reading.list_requirements()[1].sql == lacking[2].sql
    own_server.restart()
