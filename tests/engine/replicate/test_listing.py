"""Which tables a replicate step takes, and what it calls their copies."""

import pytest

from apps.engine.connectors.tables import quote
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.replicate.tables import list_tables
from tests.engine.connectors.alchemy.test_sqlalchemy import DIALECTS
from tests.support.replicas import Mirror

ODD_NAMES = ["a.b", "two words", 'say "hi"', "star*", "[x]", "{{ y }}", "$(z)", "Mixed", "é > f"]


def create(store, *names):
    store.run(
        "; ".join(
            f"CREATE TABLE {one} (id bigint PRIMARY KEY); INSERT INTO {one} VALUES (1)" for one in names
        )
    )


def list_refusals(items):
    return {item["table"]: item["refusal"] for item in items if "refusal" in item}


@pytest.fixture
def warehouse(make_store):
    return make_store("warehouse", "sqlite")


@pytest.fixture
def choose(steps, warehouse):
    """A function that returns the source's names of the tables that a step takes."""

    def choose(source, *tables, target=warehouse, to=None, options=None, leaving=()):
        reading = {"tables": tables or ["*"], "except": leaving}
        spec = Mirror(steps, source, target, reading, to, **(options or {})).spec
        return [item["table"] for item in list_tables(spec, steps.prepare())]

    return choose


@pytest.mark.parametrize("system", ["sqlite", "postgres", "maria", "duck", "house", *DIALECTS])
def test_a_wildcard_takes_tables_and_a_view_must_be_named(request, steps, make_store, warehouse, system):
    if system in DIALECTS:
        store = make_store("behind", system)
        source = make_store("other", url=store.url.replace(system, DIALECTS[system], 1))
    else:
        store = source = request.getfixturevalue(system)
    engine = "ENGINE = MergeTree ORDER BY id" if system == "house" else ""
    for name in ("orders", "orders_tmp", "towpath_ledger", "towpath_notes"):
        store.run(f"CREATE TABLE {name} (id int) {engine}")
    store.run("INSERT INTO orders VALUES (1)")
    store.run("CREATE VIEW recent AS SELECT * FROM orders")

    mirror = Mirror(steps, source, warehouse, {"except": "*_TMP"})
    assert list(mirror.list_items()) == ["orders", "towpath_notes"]
    mirror = Mirror(steps, source, warehouse, {"tables": ["ORDER?", "Recent"]})
    items = mirror.list_items()
    assert list(items) == ["orders", "recent"]
    assert mirror.run_table("recent", item=items["recent"]).inserted == 1


def test_postgresql_partitions_views_and_system_tables(choose, postgres):
    postgres.run("""
        CREATE TABLE events (id int) PARTITION BY RANGE (id);
        CREATE TABLE events_1 PARTITION OF events FOR VALUES FROM (0) TO (9);
        CREATE MATERIALIZED VIEW totals AS SELECT 1 AS n;
        CREATE FOREIGN DATA WRAPPER w; CREATE SERVER s FOREIGN DATA WRAPPER w;
        CREATE FOREIGN TABLE remote (id int) SERVER s;
        CREATE TABLE addon (id int); ALTER EXTENSION plpgsql ADD TABLE addon
    """)

    assert choose(postgres, "*.*") == ["public.events"]
    assert choose(postgres, "totals", "remote", "events_1") == [
        f"public.{name}" for name in ("events_1", "remote", "totals")
    ]
    with pytest.raises(StepError, match="belongs to the database itself"):
        choose(postgres, "pg_catalog.pg_class")


def test_sqlite_shadow_tables_are_left_out(steps, choose, sqlite):
    sqlite.run("CREATE TABLE a (id integer PRIMARY KEY AUTOINCREMENT); CREATE VIRTUAL TABLE f USING fts5(x)")

    assert choose(sqlite) == ["a"]
    assert "must be named: f." in steps.log
    assert choose(sqlite, "main.*", "f") == ["a", "f"]


def test_a_name_without_a_schema_is_the_connections_own_but_except_applies_everywhere(choose, postgres):
    postgres.run("CREATE SCHEMA sales")
    create(postgres, "a", "sales.b", "sales.b_tmp")

    assert choose(postgres) == ["public.a"]
    assert choose(postgres, "Sales.*", leaving=["*_tmp"], options={"tables": {"b": {}}}) == ["sales.b"]


def test_odd_names_are_copied_and_can_be_named(steps, choose, postgres, warehouse):
    create(postgres, *map(quote, [*ODD_NAMES, "stars"]))

    assert len(Mirror(steps, postgres, warehouse, {"tables": list(map(quote, ODD_NAMES))}).run()) == len(
        ODD_NAMES
    )
    for name in ODD_NAMES:
        assert warehouse.rows(f"SELECT id FROM {quote(name)}") == [(1,)]
    assert len(choose(postgres, "[x]")) == 1


def test_a_table_that_may_not_be_read_fails_alone(steps, postgres, guest, warehouse):
    create(postgres, "open", "secret")
    postgres.run(f"GRANT SELECT ON open TO {guest.role}")
    mirror = Mirror(steps, guest, warehouse)

    assert mirror.run_table("open").loaded == 1
    with pytest.raises(StepError, match="permission denied"):
        mirror.run_table("secret")


def test_a_mysql_user_that_sees_only_some_tables_is_warned(steps, choose, maria, make_store):
    create(maria, "seen", "unseen")
    user = maria.endpoint.database[-20:]
    maria.run(
        f"CREATE USER '{user}'@'127.0.0.1' IDENTIFIED BY 'x'; GRANT SELECT ON seen TO '{user}'@'127.0.0.1'"
    )
    guest = make_store("guest", "mysql", url=f"mysql://{user}:x@{maria.url.partition('@')[2]}")

    assert len(choose(guest)) == 1
    assert "sees only some tables" in steps.job.monitor.warnings[0]
    assert (len(choose(maria)), steps.job.monitor.warnings) == (2, [])


def test_what_matches_nothing_is_never_silent(steps, choose, sqlite, warehouse):
    create(sqlite, "customer")

    with pytest.raises(StepError, match=r"No table in connection lite matches x\*"):
        choose(sqlite, "x*")
    with pytest.raises(StepError, match="Did you mean `customer`"):
        choose(sqlite, options={"tables": {"custommer": {"exclude": "card"}}})
    with pytest.raises(StepError, match=r"Both `customer` and `c\*`"):
        Mirror(steps, sqlite, warehouse, tables={"customer": {}, "c*": {}}).run_table("customer")
    with pytest.raises(StepError, match="There is no table orders"):
        Mirror(steps, sqlite, warehouse, {"tables": ["customer", "orders"]}).run_table("orders")
    assert choose(sqlite, "*", "x*") == ["customer"]
    assert steps.job.monitor.warnings == ["No table in connection lite matches x*."]


def test_two_tables_with_one_target_name_fail_alone_unless_one_was_there_first(steps, postgres, warehouse):
    def find_refused(**options):
        return list_refusals(list_tables(Mirror(steps, postgres, warehouse, every, **options).spec, job))

    every, job = {"tables": "*.*"}, Job(steps.endpoints, stream="acme/mirror/shop")
    create(postgres, "orders")
    Mirror(steps, postgres, warehouse).run()
    postgres.run("CREATE SCHEMA sales")
    create(postgres, '"Orders"', "items", "sales.items", "other")

    refused = find_refused()

    assert list(refused) == ["public.Orders", "public.items", "sales.items"]
    assert "Both public.orders and public.Orders would be copied to Orders" in refused["public.Orders"]
    assert not find_refused(tables={"Orders": {"table": "a"}, "orders": {}, "sales.items": {"table": "b"}})


def test_two_steps_may_share_a_name_only_in_different_scopes(steps, sqlite, duck, warehouse):
    create(sqlite, "orders")
    create(duck, "Orders")

    def list_both(ours, theirs):
        other = {"east": Mirror(steps, duck, warehouse, writing=theirs).spec}
        spec = Mirror(steps, sqlite, warehouse, writing=ours).spec
        [item] = list_tables(spec, Job(steps.endpoints), other)
        return item.get("refusal")

    assert "Orders of the step `east` and orders" in list_both({}, {})
    assert not list_both({}, {"prefix": "east_"})
    assert not list_both({"scope": {"shop": "west"}}, {"scope": {"shop": "east"}})


@pytest.mark.parametrize("system", ["sqlite", "postgres", "maria", "duck"])
def test_a_step_within_one_database_reads_none_of_its_copies(request, steps, choose, system):
    store = request.getfixturevalue(system)
    create(store, "orders")

    with pytest.raises(StepError, match="would overwrite the source table"):
        choose(store, target=store, options={"tables": {"orders": {"table": "Orders"}}})
    with pytest.raises(StepError, match=r'Add `except: \["copy_\*"\]`'):
        choose(store, target=store, to={"prefix": "copy_"})
    mirror = Mirror(steps, store, store, {"except": "copy_*"}, {"prefix": "copy_"})
    assert (mirror.run(), list(mirror.list_items())) == ({"orders": (1, 0, 0)}, ["orders"])


def test_too_many_tables_are_refused(choose, sqlite):
    # Creating them one by one takes quadratic time.
    sqlite.run("""
        CREATE TABLE t (id int); PRAGMA writable_schema = ON;
        WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)
        INSERT INTO sqlite_master
        SELECT 'table', 'u' || i, 'u' || i, 2, 'CREATE TABLE u' || i || ' (id int)' FROM n
    """)

    with pytest.raises(StepError, match="10,001 tables"):
        choose(sqlite)


def test_a_copy_may_have_a_schema_of_its_own(steps, postgres):
    postgres.run("CREATE SCHEMA sales; CREATE SCHEMA east; CREATE SCHEMA west")
    create(postgres, "orders", "sales.orders")
    reading, options = {"tables": ["orders", "sales.*"]}, {"sales.orders": {"table": "west.orders"}}

    spec = Mirror(steps, postgres, postgres, reading, {"schema": "east"}, tables=options).spec

    assert [item["target"] for item in list_tables(spec, steps.prepare())] == ["east.orders", "west.orders"]


def test_a_scope_overwrites_no_column_of_the_source(steps, sqlite, warehouse):
    sqlite.run("CREATE TABLE orders (id int PRIMARY KEY, Customer int); INSERT INTO orders VALUES (1, 7)")
    scope = {"scope": {"customer": "acme"}}

    with pytest.raises(StepError, match="has a column Customer of its own"):
        Mirror(steps, sqlite, warehouse, writing=scope).run()
    Mirror(
        steps, sqlite, warehouse, writing=scope, tables={"orders": {"rename": {"customer": "buyer"}}}
    ).run()
    assert warehouse.rows("SELECT buyer, customer FROM orders") == [(7, "acme")]
