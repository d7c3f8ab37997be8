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
