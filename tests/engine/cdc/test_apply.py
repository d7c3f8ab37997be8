import pytest

from tests.support.cdc import LogMirror


@pytest.mark.parametrize("system", ["postgresql", "sqlite", "mysql", "duckdb"])
def test_a_run_reads_only_the_rows_that_changed(steps, postgres, make_store, duck, system):
    target = duck if system == "duckdb" else make_store("dw", system)
    for name in ("a", "b"):
        postgres.run(f"CREATE TABLE {name} (id int PRIMARY KEY, v text)")
        postgres.run(f"INSERT INTO {name} SELECT n, 'x' FROM generate_series(1, 200) n")
    mirror = LogMirror(steps, postgres, target)
    assert mirror.run() == {"a": (200, 0, 0), "b": (200, 0, 0)}

    postgres.run("UPDATE a SET v = 'y' WHERE id = 1; UPDATE b SET id = 900 WHERE id = 2")

    assert mirror.run() == {"a": (0, 1, 0), "b": (1, 0, 1)}
    assert mirror.job.monitor.counts.received == 2
    assert target.rows("SELECT id FROM b WHERE id IN (2, 900)") == [(900,)]
    assert mirror.run() == {}
