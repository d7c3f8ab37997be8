from pathlib import Path

import pytest

from apps.engine.definition.alter import AlterSpec
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.sql import SqlSpec
from apps.engine.errors import StepError
from apps.engine.steps import alter, copy, sql


def dry_run_sql(steps, store, run, **options):
    return steps.do(sql, SqlSpec(connection=store.name, run=run, **options), is_test_run=True)


def test_a_test_run_of_a_first_load_leaves_not_even_a_ledger(steps, target):
    steps.prepare(is_test_run=True)
    assert steps.load("id\n1\n2\n", target).inserted == 2
    assert "rolled back" in steps.log
    assert "Committed" not in steps.log
    assert not Path(target.endpoint.path or "/none").exists()
    assert not target.has_table("t")
    assert not target.has_table("towpath_ledger")


def test_a_test_run_reports_rejects_and_leaves_the_watermark(steps, store, follow):
    store.run("CREATE TABLE t (id int CHECK (id < 3), at timestamp, v text)")
    feed = follow(store, store, tolerate=60)
    feed.add((1, "2024-01-01 00:00:00"))
    feed.run()
    feed.add((2, "2024-01-02 00:00:00"), (3, "2024-01-03 00:00:00"))

    counts = feed.run(is_test_run=True)

    assert (counts.loaded, len(steps.rejects), steps.result.marks, feed.ids) == (1, 1, (), [1])
    assert feed.run() == counts


def test_a_test_run_writes_no_file(steps):
    (steps.inbox / "in.csv").write_text("id\n1\n")
    route = {"from": {"connection": "inbox", "path": "in.csv"}}
    spec = CopySpec.model_validate(
        route | {"to": {"connection": "inbox", "path": "out/a.csv", "mode": "replace"}}
    )
    assert steps.do(copy, spec, is_test_run=True)["rows"] == 1
    assert [path.name for path in steps.inbox.rglob("*")] == ["in.csv"]


def test_sql_and_schema_changes_roll_back_and_deferred_constraints_are_checked(steps, target):
    target.run(
        "CREATE TABLE p (id int PRIMARY KEY); "
        "CREATE TABLE c (p int REFERENCES p DEFERRABLE INITIALLY DEFERRED)"
    )
    assert dry_run_sql(steps, target, "INSERT INTO c VALUES (1); INSERT INTO p VALUES (1)") == {"rows": 2}
    with pytest.raises(StepError, match="foreign key"):
        dry_run_sql(steps, target, "INSERT INTO c VALUES (1)")
    with pytest.raises(StepError, match="cannot be tested"):
        dry_run_sql(steps, target, "INSERT INTO p VALUES (1)", transaction=False)
    change = AlterSpec(connection=target.name, table="c", operation="rename", column="p", new_name="q")
    steps.do(alter, change, is_test_run=True)
    assert target.rows("SELECT p FROM c UNION ALL SELECT id FROM p") == []


def test_a_test_run_moves_no_sequence(steps, postgres):
    postgres.run("CREATE TABLE t (id serial, n int GENERATED ALWAYS AS IDENTITY, v text); CREATE SEQUENCE q")
    for text in ("v\na\nb\n", "id,v\n500,a\n"):
        steps.prepare(is_test_run=True)
        steps.load(text, postgres)
    dry_run_sql(steps, postgres, "INSERT INTO public.t (v) VALUES (nextval('q'))")
    assert postgres.rows("INSERT INTO t (v) VALUES (nextval('q')) RETURNING *") == [(1, 1, "1")]
