import pytest

from apps.engine.errors import StepError
from tests.support.replicas import Mirror


def test_inserts_updates_and_deletions_reach_the_copy(steps, source, target):
    source.run("CREATE TABLE orders (id integer PRIMARY KEY, note text)")
    source.run("INSERT INTO orders VALUES (1, 'a'), (2, 'b'), (3, 'c')")
    mirror = Mirror(steps, source, target)
    assert mirror.run() == {"orders": (3, 0, 0)}

    source.run("UPDATE orders SET note = 'B' WHERE id = 2")
    source.run("UPDATE orders SET id = 4 WHERE id = 3")

    assert mirror.run() == {"orders": (1, 1, 1)}
    assert list(target.rows("SELECT * FROM orders ORDER BY id")) == [(1, "a"), (2, "B"), (4, "c")]
    assert mirror.run() == {"orders": (0, 0, 0)}


def test_a_duckdb_schema_named_like_its_file_is_refused_with_the_cause(steps, sqlite, duck):
    sqlite.run("CREATE TABLE orders (id integer PRIMARY KEY)")

    with pytest.raises(StepError, match="named like its file"):
        Mirror(steps, sqlite, duck, writing={"schema": "Duck"}).run()
