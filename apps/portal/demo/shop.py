"""A generated shop: its database, and the files that its suppliers send."""

import csv
import random
import shutil
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path

GOODS = [
    "Mooring rope",
    "Windlass",
    "Fender",
    "Bilge pump",
    "Tiller pin",
    "Boat hook",
    "Tunnel lamp",
    "Cleat",
]
GRADES = ["basic", "standard", "brass", "heavy duty", "stainless"]
SKUS = {f"TP-{100 + n}": f"{good}, {grade}" for n, (good, grade) in enumerate(product(GOODS, GRADES))}
REGIONS = ["north", "south", "east", "west"]
CUSTOMERS = 400
SCHEMA = """
    CREATE TABLE customers (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL, region TEXT NOT NULL, postcode TEXT NOT NULL
    );
    CREATE TABLE orders (
        id INTEGER PRIMARY KEY,
        customer_id INTEGER NOT NULL REFERENCES customers,
        sku TEXT NOT NULL,
        quantity INTEGER NOT NULL,
        status TEXT NOT NULL,
        ordered_at TIMESTAMP NOT NULL,
        updated_at TIMESTAMP NOT NULL
    );
    CREATE TABLE products (sku TEXT PRIMARY KEY, name TEXT NOT NULL);
    CREATE TABLE bookings (id INTEGER PRIMARY KEY, customer_id INTEGER NOT NULL, nights INTEGER NOT NULL);
    CREATE TABLE import_tmp (line TEXT);
"""
MIGRATION = """
    ALTER TABLE bookings ADD COLUMN needs_power INTEGER;
    UPDATE bookings SET needs_power = nights > 3;
    CREATE TABLE reviews (booking_id INTEGER PRIMARY KEY, stars INTEGER NOT NULL);
    INSERT INTO reviews SELECT id, 3 + id % 3 FROM bookings WHERE id % 4 = 0;
"""


class Shop:
    def __init__(self, folder: Path) -> None:
        self.database = folder / "shop.db"
        self.warehouse = folder / "warehouse.db"
        self.planning = folder / "planning.db"
        self.replica = folder / "replica.db"
        self.inbox = folder / "inbox"
        self.random = random.Random(folder.name)

    def open(self, *, orders: int) -> None:
        shutil.rmtree(self.inbox.parent, ignore_errors=True)  # left by an installation that was interrupted
        self.inbox.mkdir(parents=True)
        customers = [
            (n, f"Berth {n}", self.random.choice(REGIONS), f"{self.random.randrange(100_000):05}")
            for n in range(1, CUSTOMERS + 1)
        ]
        with closing(sqlite3.connect(self.database)) as database, database:
            database.executescript(SCHEMA)
            database.executemany("INSERT INTO customers VALUES (?, ?, ?, ?)", customers)
            database.executemany("INSERT INTO products VALUES (?, ?)", SKUS.items())
        self.trade(orders=orders, days=60)
        prices = [(sku, name, f"{self.random.randrange(250, 9000) / 100:.2f}") for sku, name in SKUS.items()]
        self.drop_file("prices.csv", [("sku", "name", "price"), *prices])
        self.count_stock()

    def trade(self, *, orders: int, days: float = 0) -> None:
        """Ship some open orders, and take new ones, spread over the last days."""
        now = datetime.now(UTC).replace(tzinfo=None)
        times = sorted(str(now - timedelta(days=self.random.random() * days)) for _ in range(orders))
        skus = list(SKUS)
        rows = [
            (self.random.randint(1, CUSTOMERS), self.random.choice(skus), self.random.randint(1, 6), at, at)
            for at in times
        ]
        with closing(sqlite3.connect(self.database)) as database, database:
            database.execute(
                "UPDATE orders SET status = 'shipped', updated_at = ? "
                "WHERE id IN (SELECT id FROM orders WHERE status = 'open' ORDER BY id LIMIT ?)",
                [str(now), orders // 2],
            )
            database.executemany("INSERT INTO orders VALUES (NULL, ?, ?, ?, 'open', ?, ?)", rows)

    def take_bookings(self) -> None:
        """Delete some bookings of moorings, extend others, and take new ones."""
        rows = [(self.random.randint(1, CUSTOMERS), self.random.randint(1, 7)) for _ in range(120)]
        with closing(sqlite3.connect(self.database)) as database, database:
            database.execute("DELETE FROM bookings WHERE nights = 1")
            database.execute("UPDATE bookings SET nights = nights + 1 WHERE id % 10 = 0")
            database.executemany("INSERT INTO bookings (customer_id, nights) VALUES (?, ?)", rows)

    def migrate(self) -> None:
        """Add a column and a table, as a new release of the shop's software would."""
        with closing(sqlite3.connect(self.database)) as database:
            database.executescript(MIGRATION)

    def edit_replica(self) -> None:
        """Change the replica by hand, so that Verify has differences to find."""
        with closing(sqlite3.connect(self.replica)) as database, database:
            database.execute("UPDATE customers SET postcode = 'unknown' WHERE id IN (12, 345)")
            database.execute("DELETE FROM products WHERE sku = 'TP-107'")

    def count_stock(self, *, typo: bool = False) -> None:
        """Write the stock file as a spreadsheet with a European locale saves it."""
        rows = [[sku, self.random.choice(REGIONS), str(self.random.randrange(200))] for sku in SKUS]
        if typo:
            rows[16][2] = "12 boxes"
        self.drop_file("stock.csv", [["Stock count"], [], ["SKU", "Depot", "On hand"], *rows], separator=";")

    def send_deliveries(self, day: int) -> None:
        """Write a carrier's daily file. Each file after the first has one malformed row."""
        rows = [
            [
                f"D{day}-{n:03}",
                f"{13 + day}.03.2026",
                f"{self.random.randrange(5, 900) / 10}".replace(".", ","),
            ]
            for n in range(60)
        ]
        if day:
            rows[self.random.randrange(10, 60)][1] = "31.02.2026"
        self.drop_file(f"deliveries-{day}.csv", [["Parcel", "Delivered", "Weight"], *rows], separator=";")

    def send_rates(self) -> None:
        self.drop_file("rates.csv", [("currency", "rate"), ("EUR", "1.17"), ("USD", "1.29")])

    def drop_file(self, name: str, rows: Iterable[Sequence[object]], separator: str = ",") -> None:
        with (self.inbox / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows(rows)
