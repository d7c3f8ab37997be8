"""Rows that the target is predicted to refuse, over several batches."""

import random
from uuid import uuid4

import pytest

from apps.engine.connectors.sql import precheck, row_batches

DEFERRED = "UNIQUE DEFERRABLE INITIALLY DEFERRED"
SUPERSEDE = """
    CREATE FUNCTION supersede() RETURNS trigger LANGUAGE plpgsql AS
        $$BEGIN DELETE FROM t WHERE id = NEW.id AND v = 'old'; RETURN NULL; END$$;
    CREATE TRIGGER supersede AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION supersede()
"""


@pytest.fixture(params=["postgresql", "sqlite", "mysql", "duckdb"])
def keyed(request, make_store):
    store = request.getfixturevalue("duck") if request.param == "duckdb" else make_store("dw", request.param)
    store.run("CREATE TABLE t (id int PRIMARY KEY, n int CHECK (n >= 0), code varchar(9) UNIQUE)")
    return store


def test_each_row_is_judged_as_if_all_came_one_by_one(steps, sqlite, keyed, monkeypatch):
    monkeypatch.setattr(row_batches, "BATCH_ROWS", 10)
    monkeypatch.setattr(row_batches, "FETCH_ROWS", 10)
    monkeypatch.setattr(precheck, "NEARBY_KEYS", 6)
    chance = random.Random(3)
    rows = [
        (
            at + chance.randint(0, 5),
            chance.randint(-1, 8),
            chance.choice([None, f"'\\{chance.randint(0, 40)}"]),
        )
        for at in [*range(0, 60, 2), *chance.sample(range(90), 20)]
    ]
    sqlite.run("CREATE TABLE s (id int, n int, code text)")
    with sqlite.connect() as connection:
        connection.executemany("INSERT INTO s VALUES (?, ?, ?)", rows)
    keyed.run("INSERT INTO t VALUES (3, 0, NULL), (30, 0, NULL), (41, 0, NULL)")
    held, refused = {key: (key, 0, None) for key in (3, 30, 41)}, []
    for line, row in enumerate(rows, 1):
        if row[0] in held or row[1] < 0 or (row[2] and any(row[2] == other[2] for other in held.values())):
            refused.append(line)
        else:
            held[row[0]] = row

    steps.copy(sqlite, keyed, table="s", options={"max_error_percent": 100})

    assert sorted(reject.line for reject in steps.rejects) == refused
    assert keyed.rows("SELECT * FROM t ORDER BY id") == sorted(held.values())


def test_a_row_that_was_wrongly_predicted_arrives_exact(steps, postgres):
    postgres.run(f"CREATE TABLE t (id int {DEFERRED}, v text CHECK (v <> 'bad'), raw bytea)")
    postgres.run(f"INSERT INTO t VALUES (1, 'old'); {SUPERSEDE}")

    counts = steps.load("id,v,raw\n1,it's \\n %s :é,\\x005c\n2,bad,\n", postgres, tolerate=50)

    assert (counts.inserted, counts.failed) == (1, 1)
    assert postgres.rows("SELECT * FROM t") == [(1, "it's \\n %s :é", b"\0\\")]


def test_a_merge_may_take_a_unique_value_that_an_earlier_row_gives_up(steps, postgres):
    postgres.run(
        "CREATE TABLE t (id int PRIMARY KEY, v text UNIQUE); INSERT INTO t VALUES (1, 'a'), (2, 'b')"
    )

    steps.load("id,v\n1,c\n3,a\n4,b\n", postgres, mode="merge", tolerate=50)

    assert postgres.rows("SELECT * FROM t ORDER BY id") == [(1, "c"), (2, "b"), (3, "a")]
    assert [(reject.line, reject.code) for reject in steps.rejects] == [(4, "unique_violation")]


def test_a_role_that_may_only_insert_still_sets_taken_keys_aside(steps, postgres, guest):
    postgres.run(f"CREATE TABLE t (id int PRIMARY KEY); GRANT INSERT ON t TO {guest.role}")

    steps.load("id\n1\n1\n2\n", guest, tolerate=50)

    assert postgres.rows("SELECT id FROM t") == [(1,), (2,)]


def test_a_doubtful_row_that_the_server_cannot_encode_takes_no_other_with_it(steps, postgres, make_store):
    name = f"latin_{uuid4().hex}"
    postgres.run(f"CREATE DATABASE {name} ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")
    latin = make_store("latin", url=f"{postgres.url.rpartition('/')[0]}/{name}")
    latin.run(f"CREATE TABLE t (id int {DEFERRED}, v text); INSERT INTO t VALUES (1, 'old'); {SUPERSEDE}")

    counts = steps.load("id,v\n1,é\n1,日本\n", latin, tolerate=50)

    assert (counts.inserted, counts.failed) == (1, 1)
    assert latin.rows("SELECT * FROM t") == [(1, "é")]


RENUMBER = {
    "postgresql": "CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN NEW.id = NEW.id + 10; "
    "RETURN NEW; END$$; CREATE TRIGGER f BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION f()",
    "mysql": "CREATE TRIGGER f BEFORE INSERT ON t FOR EACH ROW SET NEW.id = NEW.id + 10",
    "sqlite": "CREATE TRIGGER f BEFORE INSERT ON t BEGIN UPDATE t SET id = id + 10 WHERE id = NEW.id; END",
}


@pytest.mark.parametrize("system", RENUMBER)
def test_a_row_that_a_trigger_lets_in_keeps_its_turn(steps, make_store, system):
    store = make_store("dw", system)
    store.run("CREATE TABLE t (id int PRIMARY KEY, v varchar(9) UNIQUE); INSERT INTO t VALUES (1, 'old')")
    store.run(RENUMBER[system])

    steps.load("id,v\n2,a\n1,a\n", store, tolerate=50)

    assert [reject.line for reject in steps.rejects] == [3]


def test_a_search_for_taken_keys_never_reads_the_table_for_each_row(steps, sqlite, maria, monkeypatch):
    searches = []
    monkeypatch.setattr(precheck.Precheck, "select", lambda *given: searches.extend(given[-1]) or [])
    sqlite.run("CREATE TABLE t (v text); CREATE UNIQUE INDEX u ON t (v COLLATE NOCASE)")
    maria.run("CREATE TABLE t (v text UNIQUE)")

    for store in (sqlite, maria):
        assert steps.load("v\na\na\n", store, tolerate=50).failed == 1

    [search] = searches
    plan = sqlite.rows(f"EXPLAIN QUERY PLAN SELECT 1 FROM (SELECT 'a' AS v) s WHERE {search}")
    assert "INDEX u (v=?)" in str(plan)
