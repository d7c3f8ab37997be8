"""Two PostgreSQL servers compare digests of their keys, and send only the rows that may differ."""

import pytest

from apps.engine.connectors.postgresql import key_digests
from apps.engine.errors import StepError
from apps.engine.incremental.keys import KeyComparison
from tests.support.replicas import Mirror

ROWS = 4_000
# The key's columns, and their values in row `n`.
KEYS = {
    "ranges": ('"a :b" int', "n - 2000"),
    "far apart": ("a bigint", "n::bigint << 40"),
    "text": ("a text", "'é' || n"),
    "two columns": (
        "a timestamp, b uuid",
        "timestamp '2020-01-01' + n % 7 * interval '1d', md5(n::text)::uuid",
    ),
}


@pytest.fixture
def unread(monkeypatch):
    """How many rows each comparison of keys left unread."""
    monkeypatch.setattr(key_digests, "MIN_ROWS", 100)
    found, compare = [], KeyComparison.compare
    monkeypatch.setattr(KeyComparison, "compare", lambda self: (compare(self), found.append(self.unread))[0])
    return found


def replicate(steps, source, target, key, writing=None, **options):
    columns, values = KEYS[key]
    names = ", ".join(column.rpartition(" ")[0] for column in columns.split(", "))
    source.run(
        f"CREATE TABLE t ({columns}, n int, at timestamptz, PRIMARY KEY ({names})); INSERT INTO t "
        f"SELECT {values}, n, timestamptz '2024-01-01' + n * interval '1h' FROM generate_series(1, {ROWS}) n"
    )
    mirror = Mirror(steps, source, target, None, writing, changes="cursor", cursor=["at"], **options)
    mirror.run()
    target.run(f"ANALYZE t; ALTER DATABASE {target.endpoint.database} SET TimeZone = 'Asia/Kathmandu'")
    return mirror


@pytest.mark.parametrize("key", KEYS)
def test_only_the_buckets_that_differ_are_read(steps, postgres, make_store, unread, key):
    target = make_store("copy", "postgresql")
    mirror = replicate(steps, postgres, target, key)
    postgres.run("DELETE FROM t WHERE n IN (1, 2000); UPDATE t SET at = NULL WHERE n = 700")
    postgres.run("UPDATE t SET at = at - interval '1 microsecond' WHERE n = 900")
    target.run("UPDATE t SET at = now() WHERE n = 3000")

    assert mirror.run() == {"t": (0, 3, 2)}
    assert mirror.run() == {"t": (0, 0, 0)}
    assert ROWS * 0.9 < unread[0] < unread[1] == ROWS - 2


def test_marked_rows_and_other_scopes_are_left_out(steps, postgres, make_store, unread):
    target = make_store("copy", "postgresql")
    mirror = replicate(steps, postgres, target, "ranges", {"scope": {"shop": "it's :x"}}, deletes="mark")
    target.run("""INSERT INTO t ("a :b", shop) VALUES (1, 'other'), (9999, 'other')""")
    postgres.run("DELETE FROM t WHERE n IN (1, 2001)")

    assert mirror.run() == {"t": (0, 0, 2)}
    assert mirror.run() == {"t": (0, 0, 0)}
    assert unread[1] == ROWS - 2


def test_the_guard_counts_the_rows_that_were_not_read(steps, postgres, make_store, unread):
    mirror = replicate(steps, postgres, make_store("copy", "postgresql"), "ranges", max_delete_percent=10)
    postgres.run("DELETE FROM t WHERE n <= 300")
    assert mirror.run() == {"t": (0, 0, 300)}
    postgres.run("DELETE FROM t WHERE n <= 800")

    with pytest.raises(StepError, match="max_delete_percent"):
        mirror.run()
    assert min(unread) > ROWS / 2
