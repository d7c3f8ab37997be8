"""Tables that come and go, and tables that were in the target before their step."""

import pytest

from apps.engine.errors import StepError
from tests.engine.replicate.test_listing import create, list_refusals
from tests.support.replicas import Mirror


@pytest.fixture
def shop(make_store):
    store = make_store("shop", "sqlite")
    create(store, "a", "b")
    return store


def list_changes(mirror):
    mirror.results.clear()
    mirror.run()
    changes = (one for result in mirror.results.values() for one in result.outputs.get("schema_changes", ()))
    return [(change["kind"], change["table"]) for change in changes]


def test_a_table_that_comes_or_goes_is_reported_once(steps, shop, sqlite):
    mirror = Mirror(steps, shop, sqlite)
    assert list_changes(mirror) == []
    shop.run("ALTER TABLE b RENAME TO c")

    assert list_changes(mirror) == [("table_added", "c"), ("table_gone", "b")]
    assert "b has gone" in mirror.jobs["b"].monitor.warnings[0]
    assert list_changes(mirror) == []
    assert (mirror.results["b"].outputs, mirror.jobs["b"].monitor.warnings) == ({"gone": True}, [])
    assert sqlite.rows("SELECT * FROM b") == [(1,)]

    shop.run("CREATE TABLE b (id bigint PRIMARY KEY); INSERT INTO b VALUES (2)")
    assert list_changes(mirror) == [("table_added", "b")]
    assert sqlite.rows("SELECT * FROM b") == [(2,)]


@pytest.mark.parametrize("system", ["postgres", "maria", "duck"])
def test_the_only_table_may_go_too(request, steps, shop, system):
    mirror = Mirror(steps, shop, request.getfixturevalue(system), {"tables": "a"})
    mirror.run()
    shop.run("DROP TABLE a")

    assert list_changes(mirror) == [("table_gone", "a")]


def test_a_table_is_not_gone_once_the_step_or_the_target_has_let_it_go(steps, shop, sqlite):
    mirror = Mirror(steps, shop, sqlite)
    mirror.run()
    assert list(Mirror(steps, shop, sqlite, {"tables": "a"}).list_items()) == ["a"]
    shop.run("DROP TABLE b")

    assert Mirror(steps, shop, sqlite, {"tables": ["a", "b"]}).list_items()["b"]["gone"]
    assert list(Mirror(steps, shop, sqlite, {"except": "b"}).list_items()) == ["a"]
    sqlite.run("DROP TABLE b")
    assert list(mirror.list_items()) == ["a"]


def test_a_masked_table_is_not_loaded_unmasked_under_a_new_name(steps, shop, sqlite):
    options = {"b": {"mask": {"id": "hash"}}}
    mirror = Mirror(steps, shop, sqlite, tables=options)
    mirror.run(mask_key=b"key")
    shop.run("ALTER TABLE b RENAME TO c")

    refused = list_refusals(mirror.list_items().values())
    assert list(refused) == ["c"]
    assert "c is new, and may be the same table" in refused["c"]
    shop.run("DROP TABLE c")
    assert mirror.list_items()["b"]["gone"]

    # The warning offers two ways to stop listing the table. Neither may stop the step.
    assert Mirror(steps, shop, sqlite, {"except": "b"}, tables=options).run() == {"a": (0, 0, 0)}
    sqlite.run("DROP TABLE b")
    assert mirror.run() == {"a": (0, 0, 0)}


def test_a_missing_table_with_a_mask_stops_no_table_that_is_named(steps, shop, sqlite):
    mirror = Mirror(steps, shop, sqlite, {"tables": ["a", "c"]}, tables={"c": {"mask": {"id": "hash"}}})

    assert list(list_refusals(mirror.list_items().values())) == ["c"]


@pytest.mark.parametrize("system", ["sqlite", "maria"])
def test_a_first_load_changes_no_row_that_was_there_unless_it_may(request, steps, shop, system):
    target = request.getfixturevalue(system)
    create(target, "a", "b")
    target.run("INSERT INTO b VALUES (7)")
    mirror = Mirror(steps, shop, target)

    assert mirror.run_table("a").skipped == 1
    with pytest.raises(StepError, match="allow_overwrite: true"):
        mirror.run_table("b")
    assert list(target.rows("SELECT count(*) FROM b")) == [(2,)]
    assert Mirror(steps, shop, target, tables={"b": {"allow_overwrite": True}}).run_table("b").deleted == 1


def test_no_row_of_an_inheriting_table_is_copied_twice(steps, postgres, sqlite):
    postgres.run("""
        CREATE TABLE cities (name text); INSERT INTO cities VALUES ('Lyon');
        CREATE TABLE capitals (country text) INHERITS (cities); INSERT INTO capitals VALUES ('Paris', 'FR')
    """)

    assert Mirror(steps, postgres, sqlite).run() == {"capitals": (1, 0, 0), "cities": (1, 0, 0)}
    assert Mirror(steps, postgres, sqlite, {"tables": "cities"}).run() == {"cities": (1, 0, 0)}
    assert sorted(sqlite.rows("SELECT * FROM cities")) == [("Lyon",), ("Paris",)]


@pytest.mark.parametrize("options", [{}, {"changes": "cursor", "cursor": "n"}])
def test_each_value_of_a_scope_gets_all_rows_and_can_be_loaded_again(steps, make_store, sqlite, options):
    shop = make_store("shop", "sqlite")
    shop.run("CREATE TABLE a (id int PRIMARY KEY, n int); INSERT INTO a VALUES (1, 1), (2, 90000), (3, 2)")

    def load(day):
        return Mirror(steps, shop, sqlite, writing={"scope": {"day": day}}, **options).run()["a"]

    assert [load(day) for day in ("2024-03-01", "2024-03-02", "2024-03-01")] == [
        (3, 0, 0),
        (3, 0, 0),
        (0, 0, 0),
    ]
    shop.run("DELETE FROM a WHERE id = 3")
    assert load("2024-03-02") == (0, 0, 1)
    assert sqlite.rows("SELECT day, count(*) FROM a GROUP BY 1") == [("2024-03-01", 3), ("2024-03-02", 2)]


def test_a_table_that_became_a_view_is_gone_but_a_view_that_is_left_out_is_not(steps, shop, sqlite):
    shop.run("CREATE VIEW v AS SELECT * FROM a")
    Mirror(steps, shop, sqlite, {"tables": ["*", "v"]}).run()
    shop.run("DROP TABLE b; CREATE VIEW b AS SELECT * FROM a")

    assert list_changes(Mirror(steps, shop, sqlite)) == [("table_gone", "b")]


def test_a_name_that_the_target_would_cut_fails_alone(steps, shop, postgres):
    create(shop, *(f"{'x' * 63}{end}" for end in "12"))

    refusals = [item.get("refusal", "") for item in Mirror(steps, shop, postgres).list_items().values()]

    assert ["longer than PostgreSQL's 63 bytes" in one for one in refusals] == [False, False, True, True]
