"""What a run costs when little or nothing has changed, and what it still notices."""

import pytest

from apps.engine.cdc import backlog
from apps.engine.connectors.postgresql.session import Session
from apps.engine.connectors.sql import ledger
from tests.engine.cdc.test_apply import TARGETS, fill, read
from tests.support.cdc import LogMirror


@pytest.fixture
def unhurried(monkeypatch):
    """No stream is due to record its position, whatever the clock and the server's other tests do."""
    monkeypatch.setattr(backlog, "CHECK_SECONDS", 10**6)
    monkeypatch.setattr(backlog, "UNCONFIRMED_BYTES", 10**15)


def test_statements_do_not_grow_with_the_tables(steps, postgres, make_store, monkeypatch):
    mirror, sent, send = LogMirror(steps, postgres, make_store("dw", "postgresql")), [], Session._send
    monkeypatch.setattr(Session, "_send", lambda self, *given: sent.append(given[1]) or send(self, *given))

    def count_quiet():
        mirror.run()
        items = list(mirror.list_items().values())
        sent.clear()
        assert mirror.apply_log(*mirror.plan(items)) == []
        assert not mirror.job.monitor.messages
        # The slot moves only if the server has written since, and old states are cleared from the sixth on.
        return len([sql for sql in sent if "slot_advance" not in sql and "state = NULL" not in sql])

    fill(postgres, "a")
    few = count_quiet()
    fill(postgres, "b c d e f g")
    assert count_quiet() == few

    postgres.run("DELETE FROM a WHERE id = 1")
    sent.clear()
    assert mirror.run() == {"a": (0, 0, 1)}
    assert not [sql for sql in sent if "count(*)" in sql and '"a"' in sql]


@pytest.mark.usefixtures("unhurried")
def test_a_stream_writes_nothing_while_quiet_and_its_ledger_stays_small(steps, postgres, sqlite, monkeypatch):
    monkeypatch.setattr(ledger, "PRUNE_EVERY", 2)
    fill(postgres, "a")
    mirror = LogMirror(steps, postgres, sqlite)
    mirror.run()
    [item], sizes = mirror.plan(), []
    for number in range(10):
        postgres.run(f"UPDATE a SET v = '{number}'")
        mirror.apply_log(item, is_stream=True)
        sizes += sqlite.rows("SELECT count(*) FROM towpath_ledger")
    assert sizes[-1] == sizes[-3]
    assert read(sqlite, "a") == read(postgres, "a")

    before = sqlite.rows("SELECT * FROM towpath_ledger")
    mirror.apply_log(item, is_stream=True)
    assert sqlite.rows("SELECT * FROM towpath_ledger") == before

    monkeypatch.setattr(backlog, "UNCONFIRMED_BYTES", 1000)
    fill(postgres, "unlisted", rows=100)
    mirror.apply_log(item, is_stream=True)
    [mark] = mirror.result.marks
    assert mark.before != mark.after == mirror.result.outputs["position"]


@pytest.mark.usefixtures("unhurried")
@pytest.mark.parametrize("system", TARGETS)
def test_a_damaged_copy_is_rebuilt(steps, postgres, make_store, duck, monkeypatch, system):
    target, names = duck if system == "duckdb" else make_store("dw", system), "dropped emptied altered"
    fill(postgres, names)
    mirror = LogMirror(steps, postgres, target)
    mirror.run()
    target.run("DROP TABLE dropped")
    target.run("DELETE FROM emptied")
    target.run("ALTER TABLE altered DROP COLUMN v")
    target.run("ALTER TABLE altered ADD COLUMN v varchar(9)" if system != "duckdb" else "SELECT 1")
    postgres.run("UPDATE altered SET v = 'new' WHERE id = 1")

    assert mirror.run(is_stream=True) == {"altered": (0, 3, 0)}
    monkeypatch.setattr(backlog, "CHECK_SECONDS", 0)
    assert mirror.run(is_stream=True) == {"dropped": (3, 0, 0), "emptied": (3, 0, 0)}


@pytest.mark.usefixtures("unhurried")
def test_a_table_without_a_key_is_sent_only_if_it_has_changed(steps, postgres, sqlite):
    fill(postgres, "a")
    postgres.run("CREATE TABLE keyless AS TABLE a; CREATE VIEW shown AS TABLE a")
    mirror = LogMirror(steps, postgres, sqlite, reading={"tables": ["*", "shown"]})
    mirror.run()

    postgres.run("UPDATE a SET v = 'new' WHERE id = 1")
    assert mirror.run(is_stream=True) == {"a": (0, 1, 0), "shown": (1, 0, 1)}
    assert list(mirror.compared) == ["shown"]

    # The statistics may not show this transaction yet, and half of it must not be applied.
    postgres.run("UPDATE a SET v = 'newer' WHERE id = 1; DELETE FROM keyless WHERE id = 1")
    assert mirror.run(is_stream=True)["keyless"] == (0, 0, 1)

    # A view that is no longer named is not reported as a table that has gone.
    assert list(LogMirror(steps, postgres, sqlite).list_items()) == ["a", "keyless"]
