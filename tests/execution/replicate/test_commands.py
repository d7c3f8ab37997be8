"""What `towpath run` and `towpath verify` print about replicated tables and deletions."""

from apps.ops.cli.progress import Progress
from tests.support.cast import Warehouse, apply, connect
from tests.support.running import run_now
from tests.support.verification import verify


def test_tables_of_one_name_are_told_apart_and_all_reported_after_a_repair(
    acme, shop, warehouse, tmp_path, portal_command
):
    connect(acme, "spare", f"sqlite:///{Warehouse(tmp_path / 'spare.db').path}")
    text = """
        name: twice
        steps:
          - {id: one, replicate: {from: {connection: shop}, to: {connection: warehouse}}}
          - {id: two, replicate: {from: {connection: shop, tables: [orders]}, to: {connection: spare}}}
    """
    run_now(apply(acme, text))
    warehouse.query("DELETE FROM orders WHERE id = 3")
    shop.query("DROP TABLE customers")

    printed = portal_command.run("verify", "twice", "--tenant", "acme", "--repair").stdout

    rows = [line.split() for line in printed.splitlines() if line.startswith("orders")]
    assert rows == [["orders", f"({step}[orders])", "3", "0", "0", "0"] for step in ("one", "two")]
    assert "Skipped one[customers]: The source has lost this table." in printed
    assert "one: Warning (2 tables, " in printed


def test_a_run_prints_each_problem_once_and_counts_what_a_merge_deletes(acme, shop, warehouse, capsys):
    text = """
        name: mirror
        steps:
          - id: merge
            copy:
              from: {connection: shop, table: orders}
              to: {connection: warehouse, table: merged, mode: merge, key: [id]}
              deletes: remove
          - id: lost
            replicate: {from: {connection: shop, tables: [customers]}, to: {connection: warehouse}}
          - id: taken
            replicate: {from: {connection: shop, tables: [orders]}, to: {connection: warehouse}}
    """
    warehouse.query("CREATE TABLE orders (id integer PRIMARY KEY, customer integer, total real)")
    warehouse.query("INSERT INTO orders VALUES (9, 1, 1)")
    workflow = apply(acme, text)
    run_now(workflow)
    shop.query("DELETE FROM orders WHERE id = 3")
    shop.query("ALTER TABLE customers DROP COLUMN email")

    Progress(stderr=False).show(run_now(workflow))

    printed = capsys.readouterr().out
    assert "merge: Success (2 received, 0 loaded, 2 skipped, 1 deleted" in printed
    assert printed.count("has lost the column email") == 1
    assert printed.count("holds rows that this step has not loaded") == 1


def test_verify_says_that_a_missing_table_is_new_at_the_source(mirror, shop, warehouse):
    run_now(mirror)
    shop.query("CREATE TABLE refunds AS SELECT 1 AS id")
    warehouse.query("DROP TABLE orders")

    found = verify(mirror).verifications.differing()

    is_new = {one.table: "is new at the source" in " ".join(one.notes) for one in found}
    assert is_new == {"refunds": True, "orders": False}
