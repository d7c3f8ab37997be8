from apps.engine.steps import verify
from tests.support.replicas import Mirror


def test_tampering_is_counted(steps, sqlite, target):
    sqlite.run("CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    mirror = Mirror(steps, sqlite, target)
    mirror.run()
    target.run("UPDATE t SET v = 'x' WHERE id = 1")

    mirror.run_table("t", verify)

    found = mirror.results["t"].outputs["verification"]
    assert (found["rows"], found["different"], found["is_equal"]) == (2, 1, False)
