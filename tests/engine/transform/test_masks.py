"""A masked column's own values reach neither the target nor anything that a run keeps."""

from dataclasses import replace
from hashlib import blake2b

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.errors import StepError
from apps.engine.job import Reload
from apps.engine.monitor import Monitor
from apps.engine.steps import copy, verify
from tests.engine.connectors.alchemy.test_sqlalchemy import DIALECTS
from tests.support.replicas import Mirror

KEY = b"k" * 32
EMAIL = "ada@example.com"


def digest(text, key=KEY):
    return blake2b(text.encode(), key=key, digest_size=16).hexdigest()


@pytest.fixture
def run(steps):
    def run(source, target, job=None, **options):
        spec = CopySpec.model_validate({"from": source, "to": target, **options})
        return steps.do(copy, spec, **{"mask_key": KEY} | (job or {}))

    return run


def table(store, name, **more):
    return {"connection": store.name, "table": name, **more}


def file(name):
    return {"connection": "inbox", "path": name}


@pytest.mark.parametrize("system", ["sqlite", "postgres", "maria", "duck"])
def test_values_are_hashed_or_emptied_and_a_key_still_merges(request, run, system):
    store = request.getfixturevalue(system)
    store.run("CREATE TABLE s (id int PRIMARY KEY, email text, born date NOT NULL, ref decimal(9,2))")
    store.run(f"INSERT INTO s VALUES (70, '{EMAIL}', '1815-12-10', 70), (8, NULL, '1791-12-26', 0.5)")
    mask = {"id": "hash", "EMAIL": "hash", "born": None, "ref": "hash"}

    for inserted in (2, 0):
        assert run(table(store, "s"), table(store, "t", mode="merge"), mask=mask)["inserted"] == inserted

    assert set(store.rows("SELECT * FROM t")) == {
        (digest("70"), digest(EMAIL), None, digest("70")),
        (digest("8"), None, None, digest("0.5")),
    }


def test_a_source_behind_sqlalchemy_is_masked_alike_and_a_test_run_shows_no_value(
    steps, run, make_store, postgres
):
    postgres.run(f"CREATE TABLE s (id int, email text); INSERT INTO s VALUES (70, '{EMAIL}')")
    source = make_store("other", url=postgres.url.replace("postgresql", DIALECTS["postgresql"], 1))
    target, mask = make_store("dw"), {"id": "hash", "email": "hash"}

    outputs = run(table(source, "s"), table(target, "t"), {"is_test_run": True}, mask=mask)
    assert (outputs["inserted"], target.has_table("t")) == (1, False)
    assert EMAIL not in steps.log + repr(outputs)

    run(table(source, "s"), table(target, "t"), mask=mask)
    assert target.rows("SELECT * FROM t") == [(digest("70"), digest(EMAIL))]


def test_masking_the_key_of_a_merge_later_does_not_double_its_rows(run, sqlite, postgres):
    postgres.run("CREATE TABLE t (email char(40) PRIMARY KEY)")
    sqlite.run(f"CREATE TABLE s (email text PRIMARY KEY); INSERT INTO s VALUES ('{EMAIL}')")
    ends = table(sqlite, "s"), table(postgres, "t", mode="merge")
    run(*ends)

    with pytest.raises(StepError, match="Use Truncate and Reset"):
        run(*ends, mask={"email": "hash"})

    postgres.run("DELETE FROM t")
    assert [run(*ends, mask={"email": "hash"})["inserted"] for _ in range(2)] == [1, 0]


def test_an_append_between_like_tables_is_masked_too(run, postgres):
    postgres.run(f"CREATE TABLE s AS SELECT '{EMAIL}' AS email; CREATE TABLE t (email text)")

    for key in (KEY, b"other"):
        run(table(postgres, "s"), table(postgres, "t"), {"mask_key": key}, mask={"email": "hash"})

    assert postgres.rows("SELECT * FROM t") == [(digest(EMAIL),), (digest(EMAIL, b"other"),)]


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({}, f"email,zip\n{digest('Ada@x.org')},{digest('01.50')}\n"),
        ({"rename": {"email": "mail"}}, f"mail,zip\n{digest('Ada@x.org')},"),
        ({"rename": {"email": "mail"}, "mask": {"mail": "hash"}}, f"mail,zip\n{digest('Ada@x.org')},"),
        ({"compute": {"email": "lower(email)"}}, f"email,zip\n{digest('ada@x.org')},"),
        ({"compute": {"host": "split_part(email, '@', 2)"}, "where": "email LIKE 'A%'"}, ",x.org\n"),
    ],
)
def test_masks_come_after_the_other_transforms(steps, run, options, written):
    (steps.inbox / "in.csv").write_text("email,zip\nAda@x.org,01.50\n")

    run(file("in.csv"), file("out.csv"), **{"mask": {"email": "hash", "zip": "hash"}} | options)

    assert written in (steps.inbox / "out.csv").read_text()


def test_a_mask_on_a_missing_column_loads_nothing(steps, run, sqlite):
    (steps.inbox / "in.csv").write_text(f"e_mail\n{EMAIL}\n")

    with pytest.raises(StepError, match="`mask` names the column email"):
        run(file("in.csv"), table(sqlite, "t"), mask={"email": "hash"})

    assert not sqlite.has_table("t")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": {"email": None}},
        {"cast": {"email": "integer"}},
        {"rename": {"email": "short"}},
        {"where": "email::integer > 0"},
        {"compute": {"n": "email::integer"}},
        {"compute": {"n": "email"}},
        {"compute": {"email": "trim(email)"}, "cast": {"email": "integer"}},
    ],
)
def test_no_reject_log_or_error_holds_the_value(steps, run, postgres, options):
    postgres.run("CREATE TABLE t (id int, n int CHECK (n > 0), email text UNIQUE, short varchar(3))")
    rows = f"1,x,{EMAIL}\n2,-1,{EMAIL}\n3,1,1,{EMAIL}\n4,1,{EMAIL}\n5,1,{EMAIL}\n"
    (steps.inbox / "in.csv").write_text(f"id,n,email\n{rows}")

    with pytest.raises(StepError, match="rejected") as failure:
        run(file("in.csv"), table(postgres, "t"), **{"mask": {"email": "hash"}} | options)

    assert steps.rejects
    assert EMAIL not in repr(steps.rejects) + steps.log + failure.value.message


def test_reloaded_rejects_are_hashed_once_and_the_ledger_holds_no_value(steps, run, sqlite):
    sqlite.run(f"""
        CREATE TABLE s (email text PRIMARY KEY, n int); INSERT INTO s VALUES ('{EMAIL}', -1), ('b', 2);
        CREATE TABLE t (email text, n int); CREATE TRIGGER positive BEFORE INSERT ON t WHEN new.n < 0
        BEGIN SELECT raise(ABORT, 'negative'); END
    """)
    ends = table(sqlite, "s"), table(sqlite, "t")
    options = {"mask": {"email": "hash"}, "max_error_percent": 50, "incremental": {"column": "n"}}
    run(*ends, **options)
    reload = Reload(steps.job.claim, steps.rejects.copy)
    sqlite.run("DROP TRIGGER positive")

    run(*ends, {"reload": reload}, **options)

    assert sqlite.rows("SELECT * FROM t ORDER BY n") == [(digest(EMAIL), -1), (digest("b"), 2)]
    assert EMAIL not in repr(sqlite.rows("SELECT * FROM towpath_ledger"))


def test_listed_deletions_find_rows_whose_key_is_hashed(run, sqlite):
    sqlite.run("""
        CREATE TABLE s (email text PRIMARY KEY, n int); INSERT INTO s VALUES ('a', 1), ('b', 2);
        CREATE TABLE gone (email text, n int)
    """)
    ends = table(sqlite, "s"), table(sqlite, "t", mode="merge")
    incremental = {"column": "n", "deletions": {"table": "gone", "column": "n"}}
    run(*ends, mask={"email": "hash"}, incremental=incremental)
    sqlite.run("DELETE FROM s WHERE email = 'a'; INSERT INTO gone VALUES ('a', 1)")

    run(*ends, mask={"email": "hash"}, incremental=incremental)

    assert sqlite.rows("SELECT email FROM t") == [(digest("b"),)]


@pytest.mark.parametrize("options", [{}, {"changes": "cursor", "cursor": "n"}])
def test_a_replica_with_a_hashed_key_follows_changes_and_verify_shows_no_value(
    steps, sqlite, make_store, options
):
    target = make_store("dw")
    sqlite.run(f"""
        CREATE TABLE s (email text PRIMARY KEY, name text, n int);
        INSERT INTO s VALUES ('{EMAIL}', 'Lovelace', 1), ('b', 'B', 2), ('c', 'C', 3)
    """)
    mirror = Mirror(
        steps, sqlite, target, tables={"s": {"mask": {"email": "hash", "name": "hash"}}}, **options
    )
    mirror.run(mask_key=KEY)
    sqlite.run("DELETE FROM s WHERE n = 2")
    assert mirror.run(mask_key=KEY) == {"s": (0, 0, 1)}
    target.run("UPDATE s SET name = 'tampered' WHERE n = 1")

    found = verify.run(
        mirror.spec.make_copy(mirror.list_items()["s"]), replace(mirror.jobs["s"], monitor=Monitor())
    )

    assert found.outputs["verification"]["different"] == 1
    assert len(found.outputs["verification"]["samples"]) == 1
    shown = repr([found, target.rows("SELECT state, counts FROM towpath_ledger")])
    assert EMAIL not in shown
    assert "Lovelace" not in shown
