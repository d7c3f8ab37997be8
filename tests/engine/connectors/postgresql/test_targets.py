"""Targets that route their rows, and schemas that open new tables to a web API."""

from uuid import uuid4

import pytest

from apps.engine.job import UndoRetention

ROUTED = """
    CREATE TABLE t (id int); CREATE TABLE child () INHERITS (t);
    CREATE TABLE s AS SELECT generate_series(1, 3) AS id;
    CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO child SELECT new.* WHERE new.id < 3; RETURN NULL; END';
    CREATE TRIGGER route BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION route()
"""
SUPABASE = """
    DO 'BEGIN CREATE ROLE anon; EXCEPTION WHEN duplicate_object OR unique_violation THEN END';
    ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO anon
"""


@pytest.mark.parametrize("mode", ["append", "replace", "merge"])
def test_rows_that_a_trigger_routes_to_a_child_count_as_loaded(steps, postgres, mode):
    postgres.run(ROUTED)
    details = {"mode": mode, "key": ["id"] * (mode == "merge")}

    relayed = steps.copy(postgres, postgres, table="s", **details)
    parsed = steps.load("id,v\n-1,a\n0,b\n4,c\n", postgres, **details)

    assert [(counts.loaded, counts.skipped) for counts in (relayed, parsed)] == [(2, 1), (2, 1)]


def test_a_load_whose_rows_were_routed_is_not_offered_for_undo(steps, postgres):
    postgres.run(ROUTED)
    steps.prepare(keeping=UndoRetention("acme/", 1))

    assert steps.copy(postgres, postgres, table="s").loaded == 2
    assert "cannot be undone" in steps.log


@pytest.mark.parametrize("mode", ["append", "replace", "merge"])
def test_a_view_that_can_be_updated_takes_rows(steps, postgres, mode):
    postgres.run("CREATE TABLE base (id int, v text); CREATE VIEW t AS TABLE base")

    for value in "ab":
        assert (
            steps.load(f"id,v\n1,{value}\n", postgres, mode=mode, key=["id"] * (mode == "merge")).loaded == 1
        )

    assert postgres.rows("TABLE base") == [(1, "a")] * (mode == "append") + [(1, "b")]


def list_open(postgres, role):
    found = postgres.rows(
        "SELECT left(relname, 13) FROM pg_class "
        "WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' "
        f"AND has_table_privilege('{role}', oid, 'SELECT, INSERT, UPDATE, DELETE') ORDER BY 1"
    )
    return [name for (name,) in found]


def load_with_undo(steps, postgres, run):
    steps.prepare(keeping=UndoRetention("acme/", 5), run_id=run)
    steps.load("id,v\n1,a\n", postgres)


def test_own_tables_get_no_grant_for_a_web_api_and_a_new_target_is_reported(steps, postgres, guest):
    api = f"web_{uuid4().hex}"
    postgres.run(SUPABASE)
    postgres.run(f"CREATE ROLE {api}; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {api}, {guest.role}")

    load_with_undo(steps, postgres, 1)

    assert list_open(postgres, "anon") == list_open(postgres, api) == ["t"]
    assert list_open(postgres, guest.role) == ["t", "towpath_ledge", "towpath_undo", "towpath_undo_"]
    [warning] = steps.job.monitor.warnings
    postgres.run(warning.partition("run: ")[2])
    assert list_open(postgres, "anon") == list_open(postgres, api) == []


def test_own_tables_that_are_open_are_closed_by_the_next_write(steps, postgres):
    load_with_undo(steps, postgres, 1)
    postgres.run(f"{SUPABASE}; GRANT ALL ON ALL TABLES IN SCHEMA public TO anon")

    steps.sql(postgres, "SELECT 1")

    assert list_open(postgres, "anon") == ["t"]


def test_rows_kept_for_an_undo_are_no_more_open_than_their_table(steps, postgres, guest):
    postgres.run("CREATE TABLE t (id int, v text)")
    postgres.run(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {guest.role}")

    load_with_undo(steps, postgres, 1)

    assert list_open(postgres, guest.role) == ["towpath_ledge", "towpath_undo"]
    assert steps.job.monitor.warnings == []


def test_a_view_whose_rows_cannot_be_locked_is_merged_through_its_rules(steps, postgres):
    postgres.run(
        "CREATE TABLE b (id int, v text); INSERT INTO b VALUES (1, 'old'); CREATE TABLE notes (id int);"
        "CREATE VIEW t AS SELECT id, v FROM b LEFT JOIN notes USING (id);"
        "CREATE RULE adds AS ON INSERT TO t DO INSTEAD INSERT INTO b VALUES (new.id, new.v);"
        "CREATE RULE changes AS ON UPDATE TO t DO INSTEAD UPDATE b SET v = new.v WHERE id = old.id"
    )

    steps.load("id,v\n1,new\n2,new\n", postgres, mode="merge", key=["id"])

    assert postgres.rows("SELECT * FROM b ORDER BY id") == [(1, "new"), (2, "new")]
