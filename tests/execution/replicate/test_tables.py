from tests.execution.replicate.test_verify import verify
from tests.support.cast import apply, connect
from tests.support.running import run_now


def test_each_table_gets_a_node_and_a_new_table_is_found(mirror, shop, warehouse):
    assert run_now(mirror).loaded == 5
    shop.query("CREATE TABLE refunds AS SELECT * FROM orders WHERE id = 3")
    shop.query("DELETE FROM orders WHERE id = 3")

    run = run_now(mirror)

    assert run.status == "success"
    nodes = run.nodes.filter(kind="copy").values_list("label", "loaded", "deleted")
    assert list(nodes) == [("customers", 0, 0), ("orders", 0, 1), ("refunds", 1, 0)]
    assert warehouse.query("SELECT * FROM refunds") == [(3, 2, 7.25)]


def replicate(step="shop", reading="", writing=""):
    ends = f"from: {{connection: shop, {reading}}}, to: {{connection: warehouse, {writing}}}"
    return f"\n  - {{id: {step}, replicate: {{{ends}}}}}"


def test_a_wildcard_that_matches_nothing_warns_and_a_missing_table_fails_alone(acme, shop, warehouse):
    run = run_now(apply(acme, "name: mirror\nsteps:" + replicate(reading="tables: [orders, 'old_*']")))
    assert (run.status, run.warning) == ("warning", "shop: No table in connection shop matches old_*.")

    run = run_now(apply(acme, "name: mirror\nsteps:" + replicate(reading="tables: [customers, refunds]")))
    assert (run.status, run.loaded) == ("failed", 2)
    assert "There is no table refunds" in run.error


def test_two_steps_that_would_write_one_table_load_only_the_others(acme, shop, warehouse):
    steps = replicate("all") + replicate("some", "tables: 'o*'")

    run = run_now(apply(acme, f"name: mirror\nsteps:{steps}"))

    assert (run.status, run.error_code, run.loaded) == ("failed", "table_refused", 2)


def test_tenants_share_tables_by_scope(acme, globex, shop, warehouse):
    connect(globex, "shop", f"sqlite:///{shop.path}")
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    source = "name: mirror\nsteps:" + replicate(writing="prefix: all_, scope: {tenant: '{{ run.tenant }}'}")
    ours = apply(acme, source)
    assert [run_now(one).loaded for one in (ours, apply(globex, source))] == [5, 5]
    shop.query("DELETE FROM orders WHERE id = 3")

    assert run_now(ours).deleted == 1
    assert warehouse.query("SELECT tenant, count(*) FROM all_orders GROUP BY 1") == [
        ("acme", 2),
        ("globex", 3),
    ]


def list_changes(run):
    outputs = run.nodes.values_list("outputs", flat=True)
    return [(one["kind"], one["table"]) for found in outputs for one in found.get("schema_changes", ())]


def test_a_table_that_has_gone_warns_once_and_fails_no_verify(mirror, shop, warehouse):
    run_now(mirror)
    shop.query("DROP TABLE orders")

    run = run_now(mirror)

    assert (run.status, list_changes(run)) == ("warning", [("table_gone", "orders")])
    assert [run_now(mirror).status for _ in range(2)] == ["no_work", "no_work"]
    assert verify(mirror).status == "success"
    assert warehouse.query("SELECT count(*) FROM orders") == [(3,)]


def test_a_table_that_failed_in_the_first_load_is_not_new(mirror, warehouse):
    warehouse.query("CREATE TABLE orders AS SELECT 9 AS id, 1 AS customer, 0.5 AS total")
    assert run_now(mirror).error_code == "table_not_ours"
    warehouse.query("DROP TABLE orders")

    run = run_now(mirror)

    assert (run.loaded, list_changes(run)) == (3, [])


def test_the_tenants_variable_is_filled_in_a_definition_that_comes_from_no_file(acme, shop, warehouse):
    target = "{connection: warehouse, prefix: $(tenant)_, scope: {owner: $(tenant)}}"
    steps = f"[{{id: shop, replicate: {{from: {{connection: shop}}, to: {target}}}}}]"

    run_now(apply(acme, f"name: mirror\nsteps: {steps}"))

    assert warehouse.query("SELECT DISTINCT owner FROM acme_orders") == [("acme",)]
