"""Tenants that load one table keep out of each other's rows."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from apps.engine.connectors.sql.ledger import LedgerTable
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import UndoRetention
from apps.engine.load import key_owners
from apps.engine.monitor import Monitor
from apps.engine.steps import copy, reset, undo


@pytest.fixture
def load(steps, sqlite):
    sqlite.run("CREATE TABLE s (id int PRIMARY KEY, v text, at int); CREATE TABLE gone (id int, at int)")

    def run(tenant, target, rows, *, options=None, job=None, **to):
        sqlite.run("DELETE FROM s")
        for number, text in rows.items():
            sqlite.run(f"INSERT INTO s VALUES ({number}, '{text}', {number})")
        origin, destination = {"connection": "lite", "table": "s"}, {"connection": target.name, "table": "t"}
        spec = CopySpec.model_validate({"from": origin, "to": destination | to, **(options or {})})
        attempt = replace(steps.prepare(**job or {}), stream=f"{tenant}/orders/load")
        copy.run(spec, attempt)
        return attempt.monitor.counts

    return run


def read(target):
    return [tuple(row) for row in target.rows("SELECT customer, id, v FROM t ORDER BY customer, id")]


def marked(tenant, **more):
    return {"constants": {"customer": tenant, **more}}


@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_a_load_that_would_destroy_another_tenants_rows_is_refused(load, target, mode):
    load("acme", target, {1: "a", 2: "b"}, mode=mode, options=marked("acme"))

    with pytest.raises(StepError, match=r"`scope: \{customer: \$\(tenant\)\}`.*primary key") as refusal:
        load("globex", target, {1: "x"}, mode=mode, options=marked("globex"))
    load("acme", target, {1: "a", 2: "c"}, mode=mode, options=marked("acme"))

    assert "acme" not in refusal.value.message
    assert read(target) == [("acme", 1, "a"), ("acme", 2, "c")]


def test_a_merge_is_refused_only_once_keys_meet(load, target):
    for day, (tenant, rows) in enumerate([("acme", {1: "a"}), ("globex", {2: "x"}), ("acme", {1: "b"})]):
        load(tenant, target, rows, mode="merge", options=marked(tenant, day=str(day)))

    with pytest.raises(StepError, match="overwrite rows that another tenant"):
        load("globex", target, {1: "y", 2: "z"}, mode="merge", options=marked("globex", day="2"))

    assert read(target) == [("acme", 1, "b"), ("globex", 2, "x")]


@pytest.mark.parametrize("options", [{}, {"constants": {"system": "shop"}}])
@pytest.mark.parametrize("mode", ["replace", "merge"])
def test_tenants_whose_rows_look_alike_are_kept_apart_too(load, postgres, mode, options):
    load("acme", postgres, {1: "a"}, mode=mode, options=options)

    with pytest.raises(StepError, match="needs the column customer"):
        load("globex", postgres, {1: "x"}, mode=mode, options=options)

    assert postgres.rows("SELECT v FROM t") == [("a",)]


@pytest.mark.parametrize("to", [{"mode": "append"}, {"mode": "merge", "key": ["customer", "id"]}])
def test_appends_and_keys_with_the_constant_share_a_table(load, target, to):
    for tenant in ("acme", "globex"):
        load(tenant, target, {1: tenant}, options=marked(tenant), **to)
    load("acme", target, {2: "b"}, options=marked("acme"), **to)

    assert read(target) == [("acme", 1, "acme"), ("acme", 2, "b"), ("globex", 1, "globex")]


def test_a_table_that_was_emptied_passes_to_another_tenant(load, postgres):
    load("acme", postgres, {1: "a"}, mode="replace")
    postgres.run("DELETE FROM t")

    for text in "xy":
        load("globex", postgres, {1: text}, mode="replace")

    assert postgres.rows("SELECT v FROM t") == [("y",)]


def test_loads_that_only_the_portal_knows_of_count(load, postgres):
    postgres.run(
        "CREATE TABLE t (customer text, id int, v text, at int); INSERT INTO t VALUES ('acme', 1, 'a')"
    )
    job = {"find_loaders": lambda known: {"acme": datetime.now(UTC)} if "acme" not in known else {}}

    with pytest.raises(StepError, match="another tenant"):
        load("globex", postgres, {1: "x"}, mode="replace", options=marked("globex"), job=job)
    load("globex", postgres, {1: "x"}, mode="replace", scope={"customer": "globex"}, job=job)

    assert read(postgres) == [("acme", 1, "a"), ("globex", 1, "x")]


def share(load, target, mode):
    for tenant, rows in [("acme", {1: "a", 2: "b"}), ("o'glo\\bex", {1: "x"}), ("acme", {1: "c"})]:
        counts = load(tenant, target, rows, mode=mode, scope={"customer": tenant})
    return counts


def test_a_scope_confines_a_replace(load, target):
    assert share(load, target, "replace").deleted == 2
    assert read(target) == [("acme", 1, "c"), ("o'glo\\bex", 1, "x")]


@pytest.mark.parametrize("system", ["duck", "house"])
def test_a_scope_confines_a_replace_in_a_column_store(load, request, system):
    target = request.getfixturevalue(system)

    share(load, target, "replace")
    with pytest.raises(StepError, match="another tenant"):
        load("initech", target, {1: "i"}, mode="replace", options=marked("initech"))

    assert read(target) == [("acme", 1, "c"), ("o'glo\\bex", 1, "x")]


def test_a_scope_joins_the_key_of_a_merge(load, target):
    share(load, target, "merge")

    assert read(target) == [("acme", 1, "c"), ("acme", 2, "b"), ("o'glo\\bex", 1, "x")]


def test_a_scope_of_days_makes_a_days_load_repeatable_and_is_no_tenants_own(load, target):
    for day, text in [("2024-03-01", "a"), ("2024-03-02", "b"), ("2024-03-01", "c")]:
        load("acme", target, {1: text}, mode="replace", scope={"day": day}, options={"cast": {"day": "date"}})

    with pytest.raises(StepError, match="another tenant"):
        load("globex", target, {1: "x"}, mode="replace", scope={"day": "2024-03-02"})

    assert target.rows("SELECT v FROM t ORDER BY day") == [("c",), ("b",)]


def test_deletions_stay_in_their_scope(load, sqlite, target):
    options = {"incremental": {"column": "at", "deletions": {"table": "gone", "column": "at"}}}
    for tenant in ("acme", "globex"):
        load(tenant, target, {1: "a", 2: "b"}, mode="merge", scope={"customer": tenant}, options=options)
    sqlite.run("INSERT INTO gone VALUES (1, 5)")

    load("acme", target, {2: "b"}, mode="merge", scope={"customer": "acme"}, options=options)

    assert read(target) == [("acme", 2, "b"), ("globex", 1, "a"), ("globex", 2, "b")]


def test_deletions_of_another_tenants_keys_are_refused(load, sqlite, postgres):
    options = {"incremental": {"column": "at", "deletions": {"table": "gone", "column": "at"}}}
    load("acme", postgres, {1: "a"}, mode="merge", options=options | marked("acme"))
    sqlite.run("INSERT INTO gone VALUES (1, 5)")

    with pytest.raises(StepError, match="delete rows that another tenant"):
        load("globex", postgres, {2: "x"}, mode="merge", options=options | marked("globex"))


def test_a_scope_needs_its_column_and_a_key_that_has_room_for_it(load, postgres):
    postgres.run("CREATE TABLE t (id int PRIMARY KEY, v text, at int); INSERT INTO t VALUES (1, 'a')")

    for new in ("report", "add"):
        with pytest.raises(StepError, match="`scope` names the column customer"):
            load("acme", postgres, {2: "x"}, mode="replace", scope={"customer": "acme"}, new_columns=new)
    postgres.run("ALTER TABLE t ADD customer text DEFAULT 'globex'")
    with pytest.raises(StepError, match="Add customer to the primary key"):
        load("acme", postgres, {1: "x"}, mode="replace", scope={"customer": "acme"})


def test_truncate_empties_only_the_scope(steps, load, target):
    share(load, target, "merge")
    whole = ResetSpec(connection=target.name, prefix="acme/orders/", truncate=("t",))
    scoped = whole.model_copy(update={"scopes": {"t": ({"customer": "acme"},)}})

    with pytest.raises(StepError, match="another tenant"):
        steps.do(reset, whole)
    counted = reset.count_rows(target.endpoint, ["t"], Monitor(), scoped.scopes)
    steps.do(reset, scoped)

    assert counted == {"t": 2}
    assert read(target) == [("o'glo\\bex", 1, "x")]


@pytest.mark.parametrize("system", ["postgres", "make_store"])
def test_undo_of_a_replace_looks_only_at_its_scope(steps, load, request, system):
    target = request.getfixturevalue(system)
    target = target("warehouse") if callable(target) else target
    for run, (tenant, text) in enumerate([("acme", "a"), ("acme", "b"), ("globex", "x")]):
        job = {"run_id": run, "keeping": UndoRetention(f"{tenant}/orders/", 2)}
        load(tenant, target, {1: text}, mode="replace", scope={"customer": tenant}, job=job)

    steps.do(undo, UndoSpec(connection=target.name, prefix="acme/orders/", run=1, loads=1))

    assert read(target) == [("acme", 1, "a"), ("globex", 1, "x")]


def test_a_table_that_another_tenant_created_again_does_not_pass_for_the_old_one(steps, load, postgres):
    follows = {"incremental": {"column": "at"}}
    load("acme", postgres, {1: "a"}, mode="merge", options=follows | marked("acme"))
    postgres.run("DROP TABLE t")

    def run(tenant):
        load(tenant, postgres, {1: "a"}, mode="merge", scope={"customer": tenant}, options=follows)

    run("globex")
    with pytest.raises(StepError, match=r"was dropped.*Reset the workflow"):
        run("acme")
    steps.do(reset, ResetSpec(connection="pg", prefix="acme/orders/"))
    for tenant in ("acme", "globex", "acme"):
        run(tenant)

    assert read(postgres) == [("acme", 1, "a"), ("globex", 1, "a")]


@pytest.mark.parametrize("customers", [("acme", "globex"), ("17", "18")])
def test_a_tenants_earlier_rows_stay_its_own_when_it_gains_a_constant(load, postgres, customers):
    to = {"mode": "merge", "key": ["customer", "id"], "new_columns": "add"}
    for tenant, customer in zip(("acme", "globex"), customers, strict=True):
        load(tenant, postgres, {1: "a"}, options=marked(customer), **to)

    load("acme", postgres, {1: "b"}, options=marked(customers[0], version="2", day="2024-03-01"), **to)

    assert [row[2] for row in read(postgres)] == ["b", "a"]


@pytest.mark.parametrize(
    ("theirs", "ours", "scope"),
    [
        ({"compute": {"day": "'2024-03-01'"}}, {}, {"day": "2024-03-01"}),
        ({"compute": {"system": "'shop'"}}, {"constants": {"system": "shop"}}, {}),
    ],
)
def test_a_value_that_the_other_tenants_rows_may_have_too_allows_no_replace(
    load, postgres, theirs, ours, scope
):
    load("acme", postgres, {1: "a"}, options=theirs)

    with pytest.raises(StepError, match=r"another tenant.*scope: \{customer"):
        load("globex", postgres, {2: "x"}, mode="replace", scope=scope, options=ours)


def test_a_day_that_both_have_loaded_allows_no_replace(load, postgres):
    for tenant in ("acme", "globex"):
        load(tenant, postgres, {1: tenant}, options={"constants": {"day": "2024-03-01"}})

    with pytest.raises(StepError, match=r"another tenant.*scope: \{customer"):
        load("acme", postgres, {1: "a"}, mode="replace", options={"constants": {"day": "2024-03-02"}})


@pytest.mark.parametrize(("tenant", "key"), [("acme", 2), ("acme", 5), ("globex", 1), ("globex", 3)])
def test_unmarked_tenants_merge_their_own_keys_and_no_others(load, sqlite, monkeypatch, tenant, key):
    monkeypatch.setattr(key_owners, "PART_KEYS", 2)
    monkeypatch.setattr(key_owners, "PAGE_ROWS", 2)
    load("acme", sqlite, {1: "a"}, mode="merge")
    load("globex", sqlite, {2: "x"}, mode="merge")
    for text in "bc":
        load("acme", sqlite, {3: text}, mode="merge")
        load("globex", sqlite, {2: text, 4: text, 5: text}, mode="merge")

    with pytest.raises(StepError, match=r"overwrite rows that another tenant.*scope"):
        load(tenant, sqlite, {key: "wrong"}, mode="merge")

    assert load("acme", sqlite, {1: "c"}, mode="merge").updated == 1
    assert sqlite.rows("SELECT v FROM t") == [("c",)] * 5


@pytest.mark.parametrize("system", ["postgres", "maria", "duck"])
def test_a_key_belongs_to_the_tenant_that_last_inserted_it(load, request, system):
    target = request.getfixturevalue(system)
    load("acme", target, {1: "a"}, mode="merge")
    load("globex", target, {2: "x", 3: "x"}, mode="merge")
    target.run("DELETE FROM t WHERE id = 2")
    for text in "ab":
        load("acme", target, {2: text}, mode="merge")

    with pytest.raises(StepError, match="another tenant"):
        load("globex", target, {2: "y"}, mode="merge")


def test_unmarked_tenants_delete_only_their_own_keys(load, sqlite, postgres):
    options = {"incremental": {"column": "at", "deletions": {"table": "gone", "column": "at"}}}
    load("acme", postgres, {1: "a"}, mode="merge", options=options)
    load("globex", postgres, {2: "x", 3: "x"}, mode="merge", options=options)
    sqlite.run("INSERT INTO gone VALUES (2, 5)")

    with pytest.raises(StepError, match="delete rows that another tenant"):
        load("acme", postgres, {1: "a"}, mode="merge", options=options)
    assert load("globex", postgres, {3: "x"}, mode="merge", options=options).deleted == 1


def test_a_key_that_was_loaded_before_any_record_goes_to_the_first_tenant_that_sends_it(load, sqlite):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, v text, at int)")
    sqlite.run("INSERT INTO t VALUES (1, 'a', 1), (2, 'x', 2)")
    loaders = dict.fromkeys(("acme", "globex"), datetime.now(UTC))
    job = {"find_loaders": lambda known: {name: at for name, at in loaders.items() if name not in known}}
    load("acme", sqlite, {1: "a"}, mode="merge", job=job)

    assert load("globex", sqlite, {2: "y"}, mode="merge", job=job).updated == 1
    with pytest.raises(StepError, match="another tenant"):
        load("globex", sqlite, {1: "y"}, mode="merge", job=job)


def test_a_tenant_may_merge_into_the_rows_that_it_appended(load, sqlite):
    load("acme", sqlite, {1: "a"}, mode="merge")
    load("globex", sqlite, {2: "x"}, mode="merge")
    load("globex", sqlite, {3: "x"})

    assert load("globex", sqlite, {3: "y"}, mode="merge").updated == 1


def test_a_scope_of_days_keeps_no_merge_out_of_another_tenants_day(load, sqlite):
    for tenant, day in [("acme", "2024-03-01"), ("globex", "2024-03-02")]:
        load(tenant, sqlite, {1: tenant}, mode="merge", scope={"day": day})

    with pytest.raises(StepError, match="another tenant"):
        load("acme", sqlite, {1: "a"}, mode="merge", scope={"day": "2024-03-02"})


def test_a_day_that_the_ledger_does_not_list_may_still_hold_another_tenants_rows(load, sqlite):
    load("acme", sqlite, {1: "a"}, options=marked("acme", day="2024-03-05"))
    sqlite.run("INSERT INTO t (id, customer, day) VALUES (2, 'acme', '2024-03-01')")

    with pytest.raises(StepError, match="another tenant"):
        load(
            "globex", sqlite, {3: "x"}, mode="replace", scope={"day": "2024-03-01"}, options=marked("globex")
        )


def test_a_copy_reads_its_state_and_the_tables_history_in_one_statement(load, postgres, monkeypatch):
    load("acme", postgres, {1: "a"}, mode="merge")
    sent, query = [], LedgerTable._query
    monkeypatch.setattr(
        LedgerTable, "_query", lambda *args, **named: sent.append(named) or query(*args, **named)
    )

    load("acme", postgres, {1: "b"}, mode="merge")

    assert [len(streams) for streams in sent if "#sums" not in streams["stream0"]] == [2]


def test_a_key_keeps_its_tenant_in_any_letter_case_that_the_target_ignores(load, sqlite):
    sqlite.run("CREATE TABLE t (id int, v text COLLATE NOCASE PRIMARY KEY, at int)")
    load("acme", sqlite, {1: "a"}, mode="merge")
    load("globex", sqlite, {2: "x"}, mode="merge")

    with pytest.raises(StepError, match="another tenant"):
        load("acme", sqlite, {3: "X"}, mode="merge")

    assert load("globex", sqlite, {4: "X"}, mode="merge").updated == 1
