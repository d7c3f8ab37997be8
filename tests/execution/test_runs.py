import pytest

from apps.engine.errors import StepError
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.foreground import run_in_foreground
from apps.locks.models import Lock
from apps.nodes import logs
from tests.support.cast import LOAD_PRICES, PRICES, apply, connect, reload
from tests.support.running import list_statuses, read_log, run_now, start, work_off

pytestmark = pytest.mark.django_db(transaction=True)

BRANCHES = """
    name: branches
    steps:
      - id: broken
        sql: {connection: warehouse, run: "CREATE TABLE half (a); INSERT INTO nowhere VALUES (1)"}
      - id: after
        sql: {connection: warehouse, run: "CREATE TABLE never (a)"}
      - id: aside
        needs: []
        sql: {connection: warehouse, run: "CREATE TABLE aside (a)"}
"""


def test_a_run_loads_its_rows_and_records_what_it_did(prices, warehouse):
    run = run_now(prices)

    assert (run.status, run.received, run.loaded, run.files) == ("success", 3, 3, 1)
    assert run.duration == run.finished_at - run.started_at
    assert [str(one) for one in run.file_operations.all()] == ["read prices.csv"]
    assert warehouse.query("SELECT sku FROM prices") == [("A-1",), ("A-2",), ("A-3",)]
    assert not Lock.objects.exists()


def test_a_failure_rolls_its_step_back_and_blocks_only_what_needs_it(acme, warehouse):
    run = start(apply(acme, BRANCHES))

    work_on(claim_node("default"))
    assert reload(run).status == "running_error"
    work_off()

    run = reload(run)
    assert (run.status, run.error_step) == ("failed", "broken")
    assert "nowhere" in run.error
    assert list_statuses(run) == {"broken": "failed", "after": "skipped", "aside": "success"}
    assert run.nodes.get(step="after").skip_reason == "It needs broken, which failed."
    assert warehouse.query("SELECT name FROM sqlite_master WHERE name IN ('half', 'aside')") == [("aside",)]


def test_a_bad_row_is_named_and_the_target_stays_as_it_was(prices, inbox, warehouse):
    run_now(prices)
    (inbox / "prices.csv").write_text(PRICES + "A-4,Cleat,ask Stores\n")

    run = run_now(prices)

    assert (run.status, run.loaded, run.failed) == ("failed", 0, 1)
    assert all(words in run.error for words in ("prices.csv", "line 5", "price"))
    assert "Stores" not in run.error + run.trace + read_log(run)
    assert warehouse.query("SELECT count(*) FROM prices") == [(3,)]


def test_a_run_keeps_the_version_that_it_started_with(acme, prices, warehouse):
    run = start(prices)
    apply(acme, LOAD_PRICES.replace("table: prices", "table: other"))

    work_off()

    assert reload(run).version.number == 1
    assert warehouse.query("SELECT count(*) FROM prices") == [(3,)]


def test_a_wrong_password_is_in_no_record_of_the_run(acme, inbox, postgres_url):
    (inbox / "prices.csv").write_text(PRICES)
    connect(acme, "warehouse", f"{postgres_url}?password=%24wrong-word")

    run = run_now(apply(acme, LOAD_PRICES))

    assert run.status == "failed"
    assert "password" in run.error
    assert "wrong-word" not in str([*run.nodes.values(), *run.log.values()])


def test_the_log_is_capped_and_takes_any_text(prices, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LINES", 3)
    run = start(prices)

    for text in ["nul \0 and half \ud800", "x" * 30_000, "one too many", "two too many"]:
        logs.log(run.pk, None, text)

    _, odd, long, notice = read_log(run).splitlines()
    assert odd == r"nul \0 and half \ud800"
    assert long.endswith("(10,000 more characters)")
    assert "limit of 3 lines" in notice


def test_workers_leave_a_foreground_run_to_its_command(prices):
    run = start(prices, foreground=True)

    assert claim_node("default") is None
    assert run_in_foreground(run).status == "success"


def test_a_foreground_run_ends_with_its_command(acme, postgres_url):
    connect(acme, "pg", postgres_url)
    slow = apply(acme, "name: slow\nsteps: [{id: nap, sql: {connection: pg, run: SELECT pg_sleep(30)}}]")
    run = start(slow, foreground=True)

    def break_terminal(run):
        raise StepError("closed", "The terminal has gone.")

    with pytest.raises(StepError):
        run_in_foreground(run, on_progress=break_terminal)

    assert (reload(run).status, reload(run).error_code) == ("error", "command_lost")
