"""Row-level security, on a source and on a target."""

from apps.engine.connectors import connect
from apps.engine.definition.copy import SourceSpec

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


def test_a_read_names_the_tables_that_a_policy_filters(postgres, guest):
    postgres.run(SOURCES)
    guest.run("CREATE VIEW by_guest AS TABLE s")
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


def test_the_log_says_when_a_policy_filters_a_read(steps, postgres, guest, sqlite):
    postgres.run(SOURCES)

    for reading in ({"table": "s"}, {"query": "SELECT * FROM listed()"}):
        assert steps.copy(guest, sqlite, **reading).loaded == 2
        assert steps.log.count("Row-level security filters public.s") == 1
    assert steps.copy(guest, sqlite, table="by_admin").loaded == 100
    assert "Row-level" not in steps.log
