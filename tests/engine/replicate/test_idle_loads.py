from apps.engine.connectors.sql import ledger
from tests.support.replicas import Mirror


def test_the_ledger_keeps_the_loads_that_changed_rows_and_the_last_few(
    steps, make_store, target, monkeypatch
):
    monkeypatch.setattr(ledger, "PRUNE_EVERY", 8)
    source = make_store("shop", "sqlite")
    source.run("CREATE TABLE orders (id integer PRIMARY KEY)")
    source.run("INSERT INTO orders VALUES (1)")
    mirror = Mirror(steps, source, target)
    item = mirror.list_items()["orders"]

    for _ in range(8):
        mirror.run_table("orders", item=item, may_be_idle=True)

    kept = target.rows("SELECT stream, seq FROM towpath_ledger WHERE stream LIKE 'acme/%' ORDER BY seq")
    assert [seq for stream, seq in kept if "#sums" not in stream] == [1, 4, 5, 6, 7, 8]
