"""What others have built on a replica survives a change of its types."""

import re
from uuid import uuid4

import pytest

from tests.support.replicas import Mirror
from tests.support.schemas import Migrated, on_targets
from tests.support.waiting import wait_for

BUILT = """
    CREATE SCHEMA "My: marts";
    CREATE VIEW base WITH (security_barrier) AS SELECT id, n, (ARRAY[id])[1:id] AS part FROM t WHERE id > 0
        WITH CHECK OPTION;
    CREATE MATERIALIZED VIEW "My: marts".sums WITH (fillfactor = 70) AS
        SELECT id, sum(n) AS "N" FROM base GROUP BY id;
    CREATE MATERIALIZED VIEW unfilled AS SELECT n FROM t WITH NO DATA;
    CREATE VIEW top AS SELECT t.n, s."N" FROM t JOIN "My: marts".sums s USING (id);
    CREATE VIEW untouched AS SELECT id FROM t;
    CREATE UNIQUE INDEX sums_id ON "My: marts".sums (id);
    CREATE INDEX t_n ON t (n);
    CREATE FUNCTION ignore() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TRIGGER ignoring INSTEAD OF INSERT ON top FOR EACH ROW EXECUTE FUNCTION ignore();
    CREATE RULE staying AS ON DELETE TO top DO INSTEAD NOTHING;
    ALTER VIEW base ALTER n SET DEFAULT 3;
    COMMENT ON VIEW base IS 'it''s 100%';
    COMMENT ON COLUMN "My: marts".sums."N" IS 'a sum';
    COMMENT ON MATERIALIZED VIEW unfilled IS 'later';
    COMMENT ON INDEX "My: marts".sums_id IS 'unique';
    COMMENT ON TRIGGER ignoring ON top IS 'ignores';
    GRANT SELECT ON t TO {owner}, {reader};
    GRANT SELECT, UPDATE ON base TO {reader} WITH GRANT OPTION;
    GRANT SELECT ("N") ON top TO {reader};
    GRANT SELECT ON unfilled TO PUBLIC;
    ALTER VIEW base OWNER TO {owner};
    REVOKE TRUNCATE ON base FROM {owner};
    ALTER DEFAULT PRIVILEGES GRANT DELETE ON TABLES TO {reader};
"""
DESCRIBE = """
    SELECT relname, relowner,
        ARRAY(SELECT unnest(coalesce(relacl, acldefault('r', relowner)))::text ORDER BY 1),
        reloptions, relispopulated, obj_description(oid), pg_get_viewdef(oid),
        ARRAY(SELECT (attname, attacl, atthasdef, col_description(attrelid, attnum))::text FROM pg_attribute
              WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        ARRAY(SELECT (pg_get_triggerdef(oid), obj_description(oid))::text FROM pg_trigger
              WHERE tgrelid = c.oid),
        ARRAY(SELECT rulename::text FROM pg_rewrite WHERE ev_class = c.oid ORDER BY 1)
    FROM pg_class c WHERE relnamespace::regnamespace::text IN ('public', '"My: marts"') ORDER BY 1
"""


@pytest.fixture
def pg(steps, postgres, make_store):
    made = Migrated(steps, postgres, make_store("dw", "postgresql"))
    made.define("id int PRIMARY KEY, n int", "(1, 5)").load()
    return made


def test_postgresql_views_are_made_again_as_they_were(pg):
    roles = {name: f"{name}_{uuid4().hex}" for name in ("owner", "reader")}
    pg.target.run("CREATE ROLE {owner}; CREATE ROLE {reader};".format(**roles) + BUILT.format(**roles))
    before, untouched = pg.target.rows(DESCRIBE), pg.target.rows("SELECT 'untouched'::regclass::oid")

    pg.define("id int PRIMARY KEY, n bigint", "(1, 5000000000)")
    assert pg.load() == [("column_widened", "n")]

    assert pg.target.rows(DESCRIBE) == before
    assert pg.target.rows("SELECT 'untouched'::regclass::oid") == untouched
    assert pg.target.rows("SELECT * FROM top") == [(5000000000, 5000000000)]


def test_a_view_that_cannot_take_the_new_type_fails_the_table_and_stays(pg):
    pg.target.run("CREATE VIEW total AS SELECT sum(n) FROM t")
    pg.define("id int PRIMARY KEY, n text", "(1, 'five')")

    message = pg.fail("schema_change_failed")

    assert "The view public.total uses the column, and cannot be made again" in message
    assert "`tables: {t: {rename: {n: n_2}}}`" in message
    pg.load(rename={"n": "n_2"})
    assert (pg.rows(), pg.target.rows("TABLE total")) == ([(1, 5, "five")], [(5,)])


def test_a_view_is_not_made_again_without_its_security_label(pg):
    # No label provider comes with the server, so the label cannot be set again, and the table must fail.
    pg.target.run(
        "CREATE VIEW v AS TABLE t;"
        "INSERT INTO pg_seclabel VALUES ('v'::regclass, 'pg_class'::regclass, 2, 'anon', 'MASKED')"
    )
    pg.define("id int PRIMARY KEY, n bigint")

    assert "security label" in pg.fail("schema_change_failed")


def test_a_view_of_another_role_needs_that_role(steps, sqlite, postgres, guest):
    t, dbt = Migrated(steps, sqlite, guest), f"dbt_{uuid4().hex}"
    t.define("id integer PRIMARY KEY, n integer", "(1, 5)").load()
    postgres.run(
        f"CREATE ROLE {dbt}; CREATE SCHEMA marts AUTHORIZATION {dbt}; GRANT SELECT ON t TO {dbt};"
        f"SET ROLE {dbt}; CREATE MATERIALIZED VIEW marts.v AS SELECT n FROM t"
    )
    t.define("id integer PRIMARY KEY, n text", "(1, 'five')")

    postgres.run(re.search("run `(.*?)`", t.fail("schema_change_failed"))[1])

    assert t.load() == [("column_widened", "n")]
    assert postgres.rows("SELECT matviewowner, (TABLE marts.v) FROM pg_matviews") == [(dbt, "five")]


def test_two_tables_of_one_view_are_widened_at_once(pg, steps, background):
    pg.source.run("CREATE TABLE u (id int PRIMARY KEY, n int)")
    mirror = Mirror(steps, pg.source, pg.target)
    mirror.run()
    pg.target.run("CREATE VIEW v AS SELECT t.n, u.n AS m FROM t JOIN u USING (id)")
    pg.source.run("ALTER TABLE t ALTER n TYPE bigint; ALTER TABLE u ALTER n TYPE bigint")

    with pg.target.connect() as blocker:
        # Both loads get as far as they can before either may drop the view.
        blocker.execute("BEGIN; SELECT 'v'::regclass; COMMENT ON VIEW v IS 'held'")
        loads = [background(mirror.run_table, name) for name in ("t", "u")]
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        wait_for(lambda: pg.target.rows(waiting) == [(2,)])
        blocker.execute("ROLLBACK")
    for load in loads:
        load.result()

    types = "SELECT data_type FROM information_schema.columns WHERE table_name = 'v'"
    assert pg.target.rows(types) == [("bigint",), ("bigint",)]


@on_targets("sqlite", "mysql", "duckdb")
def test_indexes_and_views_survive_on_the_other_targets(t):
    t.define("id integer PRIMARY KEY, n integer, m integer", "(1, 5, 6)").load()
    t.target.run("CREATE UNIQUE INDEX t_m ON t (m)")
    t.target.run("CREATE VIEW v AS SELECT id, n FROM t")
    t.target.run("CREATE VIEW w AS SELECT * FROM v")

    t.define("id text PRIMARY KEY, n text, m integer", "('1', 'five', 6)").load()

    assert list(t.target.rows("SELECT * FROM w")) == [("1", "five")]
    with pytest.raises(Exception, match=r"(?i)unique|duplicate"):
        t.target.run("INSERT INTO t VALUES ('2', '', 6)")


def test_duckdb_keeps_comments_defaults_and_checks(steps, sqlite, duck):
    duck.run(
        "CREATE TABLE t (id int PRIMARY KEY, n decimal(4, 1) NOT NULL, "
        "m int DEFAULT 7 CHECK (m IS NOT NULL));"
        "COMMENT ON TABLE t IS 'it''s'; COMMENT ON COLUMN t.n IS 'a :n'"
    )
    t = Migrated(steps, sqlite, duck)

    t.define("id integer PRIMARY KEY, n text", "(1, NULL)").load()

    assert t.rows() == [(1, None, 7)]
    comments = "SELECT comment FROM duckdb_{}() WHERE table_name = 't' AND comment IS NOT NULL"
    assert [duck.rows(comments.format(kind)) for kind in ("tables", "columns")] == [[("it's",)], [("a :n",)]]
    with pytest.raises(Exception, match="CHECK"):
        duck.run("UPDATE t SET m = NULL")


@pytest.mark.parametrize("rule", ["NO ACTION", "CASCADE"])
def test_sqlite_keeps_the_rows_that_refer_to_the_table(steps, sqlite, make_store, rule):
    t = Migrated(steps, sqlite, make_store("dw"))
    t.define("id integer PRIMARY KEY, n integer", "(1, 5)").load()
    t.target.run(f"CREATE TABLE child (id REFERENCES t ON DELETE {rule}); INSERT INTO child VALUES (1)")
    t.define("id integer PRIMARY KEY, n text", "(1, 'five')")

    if rule == "CASCADE":
        assert "would delete or change rows of child" in t.fail("schema_change_failed")
        t.load(rename={"n": "n_2"})
    else:
        t.load()

    assert t.target.rows("SELECT * FROM child JOIN t USING (id)")[0][-1] == "five"
