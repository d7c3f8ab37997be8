"""Row-level security, on a source and on a target."""

import pytest

from apps.engine.connectors import connect
from apps.engine.definition.copy import SourceSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import UndoRetention
from apps.engine.steps import undo

SOURCES = """
    CREATE TABLE s AS SELECT generate_series(1, 100) AS id;
    CREATE TABLE shown AS TABLE s; CREATE TABLE shut AS TABLE s; CREATE TABLE capped AS TABLE s;
    CREATE TABLE whole (id int) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF whole DEFAULT;
    CREATE POLICY few ON s USING (id < 3);
    CREATE POLICY every ON shown USING (true);
    CREATE POLICY every ON capped USING (true); CREATE POLICY few ON capped AS RESTRICTIVE USING (id < 3);
    ALTER TABLE s ENABLE ROW LEVEL SECURITY; ALTER TABLE shown ENABLE ROW LEVEL SECURITY;
    ALTER TABLE shut ENABLE ROW LEVEL SECURITY; ALTER TABLE capped ENABLE ROW LEVEL SECURITY;
    ALTER TABLE part ENABLE ROW LEVEL SECURITY;
    CREATE VIEW by_admin AS TABLE s;
    CREATE FUNCTION listed() RETURNS SETOF s LANGUAGE plpgsql AS 'BEGIN RETURN QUERY TABLE s; END';
    GRANT SELECT ON ALL TABLES IN SCHEMA public TO PUBLIC
"""


def find_filtered(store, **reading):
    with connect(store.endpoint) as source:
        source.read(SourceSpec(connection=store.name, **reading), {})
        return source.filtered_tables


@pytest.fixture(params=["postgresql", "sqlalchemy+postgresql+psycopg"])
def reach(request, make_store):
    """A function that returns a connection to a store's database, through each connector in turn."""
    return lambda store: make_store(f"to_{store.name}", url=store.url.replace("postgresql", request.param, 1))


def test_a_read_names_the_tables_that_a_policy_filters(postgres, guest, reach):
    postgres.run(SOURCES)
    guest.run("CREATE VIEW by_guest AS TABLE s")
    postgres, guest = reach(postgres), reach(guest)
    expected = {
        "s": ["public.s"],
        "shown": [],
        "shut": ["public.shut"],
        "capped": ["public.capped"],
        "whole": [],
        "part": ["public.part"],
        "by_admin": [],
        "by_guest": ["public.s"],
    }

    assert {table: find_filtered(guest, table=table) for table in expected} == expected
    joined = "SELECT id FROM shown JOIN s USING (id) WHERE id NOT IN (TABLE shut)"
    assert find_filtered(guest, query=joined) == ["public.s", "public.shut"]
    assert find_filtered(postgres, table="s") == []
    assert find_filtered(postgres, table="by_guest") == ["public.s"]


def test_the_log_says_when_a_policy_filters_a_read(steps, postgres, guest, sqlite, reach):
    postgres.run(SOURCES)
    guest = reach(guest)

    for reading in ({"table": "s"}, {"query": "SELECT * FROM listed()"}):
        assert steps.copy(guest, sqlite, **reading).loaded == 2
        assert steps.log.count("Row-level security filters public.s") == 1
    assert steps.copy(guest, sqlite, table="by_admin").loaded == 100
    assert "Row-level" not in steps.log


@pytest.mark.parametrize("reading", [{"table": "s"}, {"query": "SELECT * FROM listed()"}], ids=str)
def test_a_new_policy_stops_a_replace_through_any_connector(steps, postgres, guest, sqlite, reach, reading):
    postgres.run(f"{SOURCES}; ALTER TABLE s DISABLE ROW LEVEL SECURITY")
    source = reach(guest)
    steps.copy(source, sqlite, mode="replace", **reading)
    postgres.run("ALTER TABLE s ENABLE ROW LEVEL SECURITY")

    with pytest.raises(StepError, match="allow_filtered"):
        steps.copy(source, sqlite, mode="replace", **reading)

    assert sqlite.rows("SELECT count(*) FROM t") == [(100,)]


@pytest.fixture
def secure(postgres, guest):
    """A function that makes the target `t`, with a row of the guest's and one of another's, and policies."""

    def make(*policies):
        postgres.run(
            "CREATE TABLE t (id int, v varchar(5), tags int[]);"
            "INSERT INTO t VALUES (1, 'old'), (99, 'other');"
            f"ALTER TABLE t ENABLE ROW LEVEL SECURITY; GRANT ALL ON t TO {guest.role};"
            + "".join(f"CREATE POLICY p{place} ON t {policy};" for place, policy in enumerate(policies))
        )
        return lambda: postgres.rows("SELECT id, v FROM t ORDER BY 1, 2")

    return make


@pytest.mark.parametrize("mode", ["append", "replace", "merge"])
@pytest.mark.parametrize("origin", ["file", "table"])
def test_a_target_with_a_policy_takes_the_rows_that_it_allows(steps, guest, secure, mode, origin):
    read = secure("USING (id < 10)")
    details = {"mode": mode, "key": ["id"] * (mode == "merge"), "options": {"max_error_percent": 50}}

    if origin == "file":
        counts = steps.load('id,v,tags\n1,"a\\""",[1]\n50,b,\n2,,\n', guest, **details)
    else:
        guest.run(r"""CREATE TABLE s (LIKE t); INSERT INTO s VALUES (1, 'a\"', '{1}'), (50, 'b', NULL)""")
        guest.run("INSERT INTO s VALUES (2)")
        counts = steps.copy(guest, guest, table="s", **details)

    assert read() == [(1, 'a\\"'), *[(1, "old")] * (mode == "append"), (2, None), (99, "other")]
    assert (counts.loaded, [reject.code for reject in steps.rejects]) == (2, ["row_security"])


ADDS, SEES = "FOR INSERT WITH CHECK (true)", "FOR SELECT USING (id < 10)"


@pytest.mark.parametrize(
    ("mode", "policies", "cause"),
    [
        ("replace", [ADDS, SEES], "may not delete"),
        ("replace", [ADDS], "hides rows that it adds"),
        ("merge", [ADDS, SEES], "does not let the connection's user update"),
        ("merge", [ADDS], "violates row-level security"),
    ],
)
def test_a_policy_never_leaves_old_or_duplicate_rows_unnoticed(steps, guest, secure, mode, policies, cause):
    read = secure(*policies)

    with pytest.raises(StepError) as caught:
        steps.load("id,v\n1,new\n", guest, mode=mode, key=["id"] * (mode == "merge"))

    assert cause in caught.value.message + "".join(reject.reason for reject in steps.rejects)
    assert read() == [(1, "old"), (99, "other")]


def test_a_user_who_may_only_insert_can_append(steps, guest, secure):
    read = secure(ADDS)

    assert steps.load("id,v\n2,new\n", guest).loaded == 1
    assert (2, "new") in read()


def load_undoably(steps, guest, text, **details):
    steps.prepare(keeping=UndoRetention("acme/", 3), run_id=1)
    return steps.load(text, guest, **details)


def undo_load(steps):
    return steps.do(undo, UndoSpec(connection="guest", prefix="acme/", run=1))


@pytest.mark.parametrize("mode", ["append", "replace", "merge"])
def test_a_load_under_a_policy_can_be_undone(steps, guest, secure, mode):
    read = secure("USING (id < 10)")
    load_undoably(steps, guest, "id,v\n1,new\n2,new\n", mode=mode, key=["id"] * (mode == "merge"))

    undo_load(steps)

    assert read() == [(1, "old"), (99, "other")]


def test_rows_that_their_user_cannot_see_are_appended_and_cannot_be_undone(steps, guest, secure):
    read = secure("FOR INSERT WITH CHECK (id < 50)", SEES)

    counts = load_undoably(steps, guest, "id,v\n2,seen\n20,shut\n60,bad\n", tolerate=50)

    assert (counts.loaded, [row for row, _ in read()]) == (2, [1, 2, 20, 99])
    with pytest.raises(StepError, match="hides some of its rows"):
        undo_load(steps)


@pytest.mark.parametrize("child", ["c", "t"])
def test_undo_does_not_cascade_into_rows_that_a_policy_hides(steps, postgres, guest, secure, child):
    read = secure("USING (id < 10)")
    postgres.run(
        f"ALTER TABLE t ADD PRIMARY KEY (id); CREATE TABLE c (id int); GRANT ALL ON c TO {guest.role};"
        "ALTER TABLE c ENABLE ROW LEVEL SECURITY;"
        f"ALTER TABLE {child} ADD parent int REFERENCES t ON DELETE CASCADE"
    )
    load_undoably(steps, guest, "id,v\n2,new\n")
    postgres.run(f"INSERT INTO {child} (id, parent) VALUES (50, 2)")

    with pytest.raises(StepError, match=f"Rows of public.{child} came to refer"):
        undo_load(steps)
    postgres.run(f"DELETE FROM {child} WHERE id = 50")
    undo_load(steps)

    assert read() == [(1, "old"), (99, "other")]


@pytest.mark.parametrize(
    ("mode", "view", "policies", "cause"),
    [
        ("replace", "WITH (security_invoker) AS TABLE t", [ADDS, SEES], "may not delete"),
        ("merge", "WITH (security_invoker) AS TABLE t", [ADDS, SEES], "does not let"),
        ("replace", "AS SELECT * FROM t WHERE v = 'old'", [], "would double"),
        ("merge", "AS SELECT * FROM t WHERE id = 99", [], "would add it again"),
    ],
)
def test_a_view_never_leaves_old_or_duplicate_rows_unnoticed(
    steps, postgres, guest, secure, mode, view, policies, cause
):
    read = secure(*policies)
    postgres.run(f"CREATE VIEW shown {view}; GRANT ALL ON shown TO {guest.role}")

    with pytest.raises(StepError, match=cause):
        steps.load("id,v\n1,new\n", guest, to="shown", mode=mode, key=["id"] * (mode == "merge"))

    assert read() == [(1, "old"), (99, "other")]


def test_a_value_that_only_the_server_can_read_rejects_its_row_under_a_policy(steps, postgres, guest, secure):
    secure("USING (true)")
    postgres.run("ALTER TABLE t ADD words tsvector")

    counts = steps.load("id,words\n2,a\n3,'secret\n", guest, tolerate=50)

    assert (counts.loaded, [reject.line for reject in steps.rejects]) == (1, [3])
    assert "secret" not in steps.log
