"""An incremental workflow between two SQLite files."""

import pytest

from tests.support.cast import Warehouse, apply, connect

LOAD_ORDERS = """
    name: orders
    steps:
      - id: load
        copy:
          from: {connection: shop, table: orders}
          to: {connection: warehouse, table: orders, mode: append}
          incremental: {column: id}
"""
APPEND_ALL = LOAD_ORDERS.replace("incremental: {column: id}", "").replace("name: orders", "name: all")


class Shop(Warehouse):
    def sell(self, *ids):
        for one in ids:
            self.query(f"INSERT INTO orders VALUES ({one}, 'item {one}')")


@pytest.fixture
def shop(acme, tmp_path):
    shop = Shop(tmp_path / "shop.db")
    shop.query("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
    shop.sell(1, 2, 3)
    connect(acme, "shop", f"sqlite:///{shop.path}")
    return shop


@pytest.fixture
def orders(acme, shop, warehouse):
    return apply(acme, LOAD_ORDERS)


def list_loaded(warehouse):
    return [one for (one,) in warehouse.query("SELECT id FROM orders ORDER BY id")]
