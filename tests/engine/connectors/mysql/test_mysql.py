"""What MySQL commits implicitly, and how Towpath connects to it."""

from dataclasses import replace

import pytest

from apps.engine import ledger
from apps.engine.columns import Column
from apps.engine.connectors import check_connection, connect_database
from apps.engine.connectors.mysql.dialect import MYSQL
from apps.engine.connectors.sql.statements import split
from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import Access
from apps.engine.errors import StepError
from apps.engine.steps import copy


def test_a_failed_load_drops_its_new_table_or_column(steps, maria):
    with pytest.raises(StepError, match="rejected"):
        steps.load("id,v\n1,a\n1,b\n", maria, key="id")
    assert not maria.has_table("t")

    maria.run("CREATE TABLE t (id int, w text); INSERT INTO t VALUES (7, 'w')")
    to = {"connection": "maria", "table": "t", "mode": "replace", "new_columns": "add"}
    spec = CopySpec.model_validate({"from": {"connection": "inbox", "path": "in.csv"}, "to": to})
    (steps.inbox / "in.csv").write_text("id,v\n1,a\nx,b\n")
    with pytest.raises(StepError, match="rejected"):
        steps.do(copy, spec)
    assert maria.rows("SELECT * FROM t") == [(7, "w")]

    (steps.inbox / "in.csv").write_text("id,v\n1,a\n")
    steps.do(copy, spec)
    assert maria.rows("SELECT * FROM t") == [(1, None, "a")]


def test_recovery_ends_a_frozen_writer_and_drops_its_table(steps, maria):
    with (
        pytest.raises(StepError) as caught,
        connect_database(maria.endpoint) as database,
        ledger.writing(database, steps.job),
    ):
        database.create_table(database.locate("t"), [Column("v")], [])
        database.execute("INSERT INTO t VALUES ('a')")
        outcome, left = ledger.settle(maria.endpoint, steps.job.claim).outcome, maria.has_table("t")
        database.execute("INSERT INTO t VALUES ('b')")

    assert (outcome, left, caught.value.transient) == ("fenced", False, True)


def test_a_table_that_cannot_roll_back_is_refused(steps, maria):
    maria.run("CREATE TABLE t (id int, v text) ENGINE = MyISAM; INSERT INTO t VALUES (1, 'a')")

    with pytest.raises(StepError, match="MyISAM"):
        steps.load("id,v\n2,b\n", maria, mode="replace")
    with pytest.raises(StepError, match="MyISAM"):
        steps.sql(maria, "DELETE FROM t", writes=["t"])

    assert maria.rows("SELECT * FROM t") == [(1, "a")]
    with pytest.raises(StepError, match="cannot roll back, such as MyISAM's, stay"):
        steps.sql(maria, "DELETE FROM t; DELETE FROM nowhere")


def test_a_table_that_refers_to_itself_can_be_replaced(steps, maria):
    maria.run("CREATE TABLE t (id int PRIMARY KEY, boss int REFERENCES t)")

    for _ in range(2):
        counts = steps.load("id,boss\n1,\n2,1\n", maria, mode="replace")

    assert (counts.deleted, counts.loaded) == (2, 2)


def test_sql_is_bound_counted_and_one_transaction(steps, maria):
    maria.run("CREATE TABLE t (id int, v text)")
    steps.prepare(parameters={"v": "x\\'); --"})

    counts = steps.sql(
        maria,
        """INSERT INTO t VALUES (1, :v), (2, "it\\"s; :v"); # don't
        SELECT count(*) AS n FROM `t`""",
    )
    assert (counts.inserted, steps.result.outputs["n"]) == (2, 2)
    with pytest.raises(StepError, match="nowhere"):
        steps.sql(maria, "DELETE FROM t; DELETE FROM nowhere")
    for statement in ("TRUNCATE t", "DROP TABLE t", "/*!50000 DROP TABLE t */", "SET autocommit = 1"):
        with pytest.raises(StepError, match="transaction: false"):
            steps.sql(maria, f"DELETE FROM t; {statement}")

    assert maria.rows("SELECT v FROM t") == [("x\\'); --",), ('it"s; :v',)]


def test_a_procedure_that_commits_is_not_taken_for_rolled_back(steps, maria):
    body = "BEGIN IF true THEN BEGIN SELECT 1; END; END IF; COMMIT; END"
    assert len(split(f"CREATE PROCEDURE p() {body}; SELECT 1", MYSQL)) == 2
    steps.sql(maria, f"CREATE PROCEDURE p() {body}", transaction=False)

    with pytest.raises(StepError, match="committed the step's transaction"):
        steps.sql(maria, "CALL p()")

    assert ledger.settle(maria.endpoint, steps.job.claim).outcome == "open"


def test_the_workers_files_cannot_be_loaded(steps, maria, tmp_path):
    (tmp_path / "own.txt").write_text("private\n")
    maria.run("CREATE TABLE t (v text)")

    with pytest.raises(StepError):
        steps.sql(maria, f"LOAD DATA LOCAL INFILE '{tmp_path}/own.txt' INTO TABLE t", transaction=False)

    assert maria.rows("SELECT * FROM t") == []


def test_it_connects_through_the_guard_and_verifies_tls(maria, mysql_server):
    endpoint, authority = maria.endpoint, {"ca_certificate": mysql_server.certificate}
    assert check_connection(replace(endpoint, options=authority)).startswith("MariaDB")

    for change, cause in [
        ({"access": Access()}, "private address"),
        ({"options": {"sslmode": "verify-full"}}, "certificate"),
        ({"options": authority, "host": "localhost"}, "certificate"),
        ({"secrets": {"password": "wrong-one"}}, "password"),
        ({"username": ""}, "no user"),
    ]:
        with pytest.raises(StepError, match=cause) as caught:
            check_connection(replace(endpoint, **change))
        assert not caught.value.transient
