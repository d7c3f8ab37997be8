import pytest

from apps.engine.definition.sql import SqlSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.steps import sql


def test_statements_run_with_bound_parameters_and_are_counted(steps, target):
    steps.prepare(parameters={"name": "x'); DROP TABLE t; --", "id": 2})

    counts = steps.sql(
        target,
        """CREATE TABLE t (id int, v text); -- don't; COMMIT
        INSERT INTO t VALUES (1, '5%; :name'), (:id, :name), (3, 'c');
        WITH one AS (SELECT 1) UPDATE t SET id = id + 10 WHERE v LIKE '5%';
        SELECT * FROM t; DELETE FROM t WHERE id = 3 RETURNING id""",
    )

    assert target.rows("SELECT * FROM t ORDER BY 1") == [(2, "x'); DROP TABLE t; --"), (11, "5%; :name")]
    assert (counts.inserted, counts.updated, counts.deleted) == (3, 1, 1)


def test_a_failing_statement_rolls_back_the_others(steps, target):
    with pytest.raises(StepError, match=r"statement on line 2.*nowhere"):
        steps.sql(
            target, "CREATE TABLE t (id int); INSERT INTO t VALUES (1);\nINSERT INTO nowhere VALUES (1)"
        )

    assert not target.has_table("t")
    assert steps.job.monitor.counts.loaded == 0


@pytest.mark.parametrize("statement", ["commit", "/* x */ END", "ROLLBACK", "VACUUM"])
def test_sql_that_needs_no_transaction_is_refused(steps, target, statement):
    with pytest.raises(StepError, match="transaction: false"):
        steps.sql(target, f"CREATE TABLE t (id int); {statement}")

    assert not target.has_table("t")


def test_sql_can_run_outside_a_transaction(steps, target):
    steps.sql(target, "BEGIN; CREATE TABLE t (id int); COMMIT; VACUUM", transaction=False)

    assert target.has_table("t")


def test_postgresql_bodies_and_casts_are_left_alone(steps, postgres):
    steps.prepare(parameters={"int": "7"})

    steps.sql(
        postgres,
        """CREATE FUNCTION f() RETURNS int LANGUAGE sql BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END;
        DO $x$ BEGIN CREATE TABLE t (id int); END $x$; INSERT INTO t VALUES (:int::int + f())""",
    )

    assert postgres.rows("TABLE t") == [(8,)]
    with pytest.raises(StepError, match="transaction: false"):
        steps.sql(postgres, "DO $$ BEGIN COMMIT; END $$")


def test_an_error_quotes_no_row(steps, postgres):
    postgres.run("CREATE TABLE t AS SELECT 'secret' AS v")

    with pytest.raises(StepError, match="invalid input syntax for type integer") as caught:
        steps.sql(postgres, "SELECT v::int FROM t")

    assert "secret" not in caught.value.message


@pytest.mark.parametrize(
    "statement",
    ["ATTACH '{}' AS o", "ATTACH '' || '{}' AS o", "VACUUM INTO '{}'", "PRAGMA writable_schema = 1"],
)
def test_sqlite_opens_no_other_file(steps, sqlite, tmp_path, statement):
    with pytest.raises(StepError, match="not allowed"):
        steps.sql(sqlite, statement.format(tmp_path / "other.db"), transaction=False)

    assert not (tmp_path / "other.db").exists()


def test_sqlite_limits_the_size_of_a_value(steps, sqlite):
    with pytest.raises(StepError, match="too big"):
        steps.sql(sqlite, "SELECT randomblob(900000000)")


def test_every_name_of_a_table_shares_one_lock(steps, postgres, make_store):
    make_store("again", url=postgres.url.replace("127.0.0.1", "localhost"))
    make_store("other", "postgresql")

    def keys(connection, *tables):
        spec = SqlSpec(connection=connection, run="SELECT 1", writes=tables)
        return [table.key for table in sql.find_tables(spec, Job(steps.endpoints))]

    [before] = keys("pg", "Orders")
    postgres.run("CREATE TABLE orders (id int)")

    assert keys("again", "orders", "public.ORDERS") == [before]
    assert before not in keys("pg", "lines", "sales.orders") + keys("other", "orders")


def test_a_sqlite_file_is_one_lock(steps, sqlite):
    found = [
        sql.find_tables(SqlSpec(connection="lite", run="SELECT 1", writes=writes), Job(steps.endpoints))
        for writes in ((), ("a", "b"))
    ]

    assert found[0][0].key == found[1][0].key
    assert found[0][0].identity != found[1][0].identity
    assert len(found[0]) == 1
