"""Checks, loop items, and the outputs of SQL steps."""

import pytest

from apps.engine.definition.check import CheckSpec
from apps.engine.errors import StepError
from apps.engine.steps import check, items

SERIES = "WITH RECURSIVE s(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s {}) SELECT n, 'private' AS v FROM s"


def run_check(steps, store, query, **options):
    return steps.do(check, CheckSpec(connection=store.name, query=query, **options), parameters={"top": 250})


def test_a_check_passes_fails_or_warns_and_keeps_rows_out_of_its_message(steps, store):
    assert run_check(steps, store, "SELECT * FROM s") == {"rows": 0}
    query = SERIES.format("WHERE n < :top")

    with pytest.raises(StepError, match="250 rows: Orphans") as failure:
        run_check(steps, store, query, message="Orphans")
    assert len(steps.rejects) == 100
    assert steps.rejects[0].row == {"n": "1", "v": "private"}
    assert "private" not in failure.value.message + steps.log

    assert run_check(steps, store, query, severity="warn") == {"rows": 250}
    assert "250 rows" in steps.job.monitor.warnings[0]
    assert not store.has_table("towpath_ledger")


def test_a_check_cannot_write(steps, postgres):
    postgres.run("CREATE SEQUENCE q")
    for query in ("SELECT nextval('q')", "DROP SEQUENCE q"):
        with pytest.raises(StepError, match=r"read-only|one SELECT"):
            run_check(steps, postgres, query)


def test_items_are_exact_and_in_order(steps, store):
    store.run("CREATE TABLE i (n bigint, ok boolean, d date, t text, p numeric(6,2))")
    store.run(
        "INSERT INTO i VALUES (1, false, NULL, '', 2), (9007199254740993, true, '2024-03-10', '007', 1.25)"
    )

    first, second = items.list_query(store.endpoint, "SELECT * FROM i ORDER BY n DESC; -- all", steps.job, 2)

    assert first == {"n": 9007199254740993, "ok": True, "d": "2024-03-10", "t": "007", "p": "1.25"}
    assert (second["ok"], second["d"], second["t"]) == (False, None, "")


def test_too_many_or_too_large_items_are_refused(steps, store, monkeypatch):
    with pytest.raises(StepError, match="over 10 items"):
        items.list_query(store.endpoint, SERIES.format(""), steps.job, 10)
    monkeypatch.setattr(items, "MAX_BYTES", 100)
    with pytest.raises(StepError, match="MB of items"):
        items.list_query(store.endpoint, SERIES.format("WHERE n < 9"), steps.job, 10)


def test_files_are_listed_in_order_up_to_a_limit(steps):
    inbox = steps.endpoints["inbox"]
    assert items.list_files(inbox, "*.csv", steps.job, 2) == []
    for name in ("b.csv", "a.csv", ".partial.csv"):
        (steps.inbox / name).touch()
    assert items.list_files(inbox, "*.csv", steps.job, 2) == ["a.csv", "b.csv"]
    with pytest.raises(StepError, match="over 1 items"):
        items.list_files(inbox, "*.csv", steps.job, 1)


def test_a_loop_refuses_a_file_whose_name_is_not_utf8(steps):
    (steps.inbox / "caf\udce9.csv").touch()

    with pytest.raises(StepError, match=r"caf\\udce9.csv .* Rename"):
        items.list_files(steps.endpoints["inbox"], "*.csv", steps.job, 2)


def test_a_last_select_gives_outputs_and_a_copy_its_counts(steps, store):
    steps.sql(store, "INSERT INTO s (id) VALUES (1), (2); SELECT id AS top, v FROM s ORDER BY id DESC")
    assert steps.result.outputs == {"rows": 2, "top": 2, "v": None}
    steps.sql(store, "SELECT count(*) AS rows FROM s")
    assert steps.result.outputs == {"rows": 2}
    steps.sql(store, "SELECT id FROM s WHERE id < 0")
    assert steps.result.outputs == {"rows": 0}
    steps.copy(store, store, table="s")
    assert steps.result.outputs.items() >= {"rows": 2, "inserted": 2, "failed": 0}.items()


def test_outputs_are_exact_and_whole_or_absent(steps, postgres):
    steps.sql(
        postgres,
        "SET LOCAL TimeZone = 'Asia/Tokyo'; SELECT 0.10000000000000000001 AS d, 'infinity'::date AS never, "
        "'2024-03-10 02:30Z'::timestamptz AS at, true AS ok, ARRAY[1] AS a, repeat('x', 70000) AS big",
    )
    assert steps.result.outputs == {
        "rows": 0,
        "d": "0.10000000000000000001",
        "never": "infinity",
        "at": "2024-03-10 02:30:00+00",
        "ok": True,
        "a": "{1}",
    }
    assert "character: big" in steps.log


def test_a_procedure_gives_notices_and_out_values_and_may_commit_if_told(steps, postgres):
    postgres.run("""
        CREATE TABLE t (n int);
        CREATE PROCEDURE twice(INOUT n int) LANGUAGE plpgsql
            AS $$ BEGIN RAISE NOTICE 'got %', n; n := n * 2; END $$;
        CREATE PROCEDURE batch() LANGUAGE plpgsql AS $$ BEGIN INSERT INTO t VALUES (1); COMMIT; END $$
    """)
    steps.prepare(parameters={"n": 21})
    steps.sql(postgres, "CALL twice(:n)")
    assert steps.result.outputs == {"rows": 0, "n": 42}
    assert "NOTICE: got 21" in steps.log

    with pytest.raises(StepError, match="transaction: false"):
        steps.sql(postgres, "CALL batch()")
    steps.sql(postgres, "CALL batch()", transaction=False)
    assert postgres.rows("SELECT n FROM t") == [(1,)]
