import psycopg
import pytest

from tests.support.cast import apply, connect

STREAM = """
    name: mirror
    steps:
      - id: shop
        replicate:
          from: {connection: shop}
          to: {connection: warehouse}
          changes: log
"""


@pytest.fixture
def shop(transactional_db, acme, make_postgres_database):
    """A session with the PostgreSQL database behind acme's connection `shop`."""
    url = make_postgres_database()
    with psycopg.connect(url, autocommit=True) as shop:
        shop.execute("CREATE TABLE customers (id integer PRIMARY KEY, email text)")
        shop.execute("INSERT INTO customers VALUES (1, 'ada@example.com'), (2, 'bo@example.com')")
        shop.execute("CREATE TABLE orders (id integer PRIMARY KEY, customer integer, total numeric(8, 2))")
        shop.execute("INSERT INTO orders VALUES (1, 1, 12.5), (2, 1, 30), (3, 2, 7.25)")
        connect(acme, "shop", url)
        yield shop


@pytest.fixture
def mirror(acme, shop, warehouse):
    return apply(acme, STREAM)
