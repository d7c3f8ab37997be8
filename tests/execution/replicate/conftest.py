import signal

import pytest
from click.testing import CliRunner

from apps.ops.cli import main
from tests.support.cast import Warehouse, apply, connect

MIRROR = """
    name: mirror
    steps:
      - id: shop
        replicate:
          from: {connection: shop}
          to: {connection: warehouse}
"""
ORDERS = MIRROR.replace("connection: shop", "connection: shop, tables: [orders]")


@pytest.fixture
def shop(transactional_db, acme, tmp_path):
    """The database behind acme's connection `shop`, with three orders of two customers."""
    shop = Warehouse(tmp_path / "shop.db")
    shop.query("CREATE TABLE customers (id integer PRIMARY KEY, email text)")
    shop.query("INSERT INTO customers VALUES (1, 'ada@example.com'), (2, 'bo@example.com')")
    shop.query("CREATE TABLE orders (id integer PRIMARY KEY, customer integer, total real)")
    shop.query("INSERT INTO orders VALUES (1, 1, 12.5), (2, 1, 30), (3, 2, 7.25)")
    connect(acme, "shop", f"sqlite:///{shop.path}")
    return shop


@pytest.fixture
def mirror(acme, shop, warehouse):
    return apply(acme, MIRROR)


@pytest.fixture
def command(monkeypatch):
    """Return a function that runs a command in acme, without the seconds that starting a process takes."""
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)

    def run(line, expect=0):
        result = CliRunner().invoke(main, f"{line} --tenant acme", catch_exceptions=False)
        assert result.exit_code == expect, result.output
        return result.stdout

    return run
