import shutil
from datetime import datetime
from decimal import Decimal

from apps.engine.steps import verify
from tests.support.replicas import Mirror

CHANGES = (
    """UPDATE "Track" SET "Name" = 'Renamed' WHERE "TrackId" <= 3""",
    'DELETE FROM "PlaylistTrack" WHERE "PlaylistId" = 17',
    'UPDATE "Genre" SET "GenreId" = 99 WHERE "GenreId" = 25',
    'ALTER TABLE "Customer" ADD COLUMN "Points" integer',
    'UPDATE "Customer" SET "Points" = 5 WHERE "CustomerId" <= 2',
)
TAMPERING = (
    'UPDATE "Invoice" SET "Total" = "Total" + 1 WHERE "InvoiceId" = 7',
    'DELETE FROM "Invoice" WHERE "InvoiceId" IN (8, 9)',
    """INSERT INTO "Artist" VALUES (9999, 'Nobody')""",
)


def read(store, table):
    def format_value(value):
        if isinstance(value, float | Decimal):
            return f"{value:.2f}"
        return str(value) if isinstance(value, datetime) else value

    return [list(map(format_value, row)) for row in store.rows(f'SELECT * FROM "{table}" ORDER BY 1, 2')]


def find_differences(mirror, tables):
    found, items = {}, mirror.list_items()
    for table in tables:
        mirror.run_table(table, verify, items[table])
        report = mirror.results[table].outputs["verification"]
        if not report["is_equal"]:
            found[table] = report["missing"], report["extra"], report["different"], list(report["columns"])
    return found


def test_chinook_is_replicated_changed_and_verified(steps, make_store, route, shared_data):
    source, target = route
    original = make_store("original")
    shutil.copyfile(shared_data / "chinook" / "Chinook_Sqlite.sqlite", original.endpoint.path)
    Mirror(steps, original, source).run()
    source.run("DROP TABLE towpath_ledger")
    mirror = Mirror(steps, source, target)

    tables = mirror.run()

    assert (len(tables), sum(inserted for inserted, _, _ in tables.values())) == (11, 15_607)
    assert all(read(target, table) == read(original, table) for table in tables)

    for sql in CHANGES:
        source.run(sql)

    assert {table: counts for table, counts in mirror.run().items() if any(counts)} == {
        "Customer": (0, 2, 0),
        "Genre": (1, 0, 1),
        "PlaylistTrack": (0, 0, 26),
        "Track": (0, 3, 0),
    }

    for sql in TAMPERING:
        target.run(sql)

    assert find_differences(mirror, tables) == {"Artist": (0, 1, 0, []), "Invoice": (2, 0, 1, ["Total"])}
    for table in ("Artist", "Invoice"):
        mirror.run_table(table, is_repair=True)
    assert find_differences(mirror, ["Artist", "Invoice"]) == {}
    assert all(read(target, table) == read(source, table) for table in tables)
