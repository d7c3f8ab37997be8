import pytest

from apps.engine.definition.alter import AlterSpec
from apps.engine.errors import StepError
from apps.engine.steps import alter


@pytest.fixture
def change(steps):
    def run(store, operation, column, **details):
        steps.do(
            alter, AlterSpec(connection=store.name, table="t", operation=operation, column=column, **details)
        )

    return run


def test_columns_are_added_renamed_retyped_and_dropped(change, target):
    target.run(
        "CREATE TABLE t (id int PRIMARY KEY, a text, b text); "
        "INSERT INTO t VALUES (1, '12', 'x'), (2, NULL, 'y')"
    )
    odd = 'it\'s "odd"; --'
    change(target, "add", "c", type="decimal(12,2)")
    change(target, "rename", "A", new_name=odd)
    change(target, "retype", odd, type="integer")
    change(target, "drop", "b")
    assert target.rows("SELECT * FROM t ORDER BY id") == [(1, 12, None), (2, None, None)]
    with pytest.raises(StepError, match="already has"):
        change(target, "add", "C", type="text")
    with pytest.raises(StepError, match="has no column b"):
        change(target, "drop", "b")
    with pytest.raises(StepError, match="its key"):
        change(target, "drop", "id")


def test_a_column_loses_not_null_and_keeps_all_else(change, target):
    target.run(
        "CREATE TABLE t (id int PRIMARY KEY, a varchar(9) NOT NULL DEFAULT 'NOT NULL', b int NOT NULL); "
        "CREATE UNIQUE INDEX by_a ON t (a); INSERT INTO t VALUES (1, 'x', 1)"
    )
    for _ in range(2):
        change(target, "drop_not_null", "A")

    target.run("INSERT INTO t VALUES (2, NULL, 2); INSERT INTO t (id, b) VALUES (3, 3)")
    assert target.rows("SELECT a FROM t ORDER BY id") == [("x",), (None,), ("NOT NULL",)]
    for refused in ("4, 'y', NULL", "4, 'x', 4"):
        with pytest.raises(Exception, match=r"(?i)null|unique|duplicate"):
            target.run(f"INSERT INTO t VALUES ({refused})")
    with pytest.raises(StepError, match="in the key"):
        change(target, "drop_not_null", "id")


@pytest.mark.parametrize(
    ("old", "value", "new"),
    [
        ("numeric(6,3)", "1.255", "decimal(6,2)"),
        ("float8", "1.5", "integer"),
        ("bigint", "9007199254740993", "float"),
        ("text", "'private'", "text(3)"),
        ("text", "'01569'", "integer"),
        ("timestamp", "'2024-03-10 02:30:00'", "date"),
    ],
)
def test_retyping_refuses_to_change_a_value(change, target, old, value, new):
    target.run(f"CREATE TABLE t (v {old}); INSERT INTO t VALUES (NULL), ({value})")
    before = target.rows("SELECT v FROM t")
    with pytest.raises(StepError, match="does not fit") as failure:
        change(target, "retype", "v", type=new)
    assert value.strip("'") not in failure.value.message
    assert target.rows("SELECT v FROM t") == before


@pytest.mark.parametrize(
    ("old", "value", "new", "text"),
    [
        ("float8", "0.30000000000000004", "text", "0.30000000000000004"),
        ("numeric(6,2)", "7.00", "integer", "7"),
        ("boolean", "true", "integer", "1"),
        ("timestamp", "'2024-03-10 00:00:00'", "date", "2024-03-10"),
        ("text", "'12345678901234567890.12'", "decimal(30,2)", "12345678901234567890.12"),
    ],
)
def test_retyping_keeps_values_exact(change, target, old, value, new, text):
    target.run(f"CREATE TABLE t (v {old}); INSERT INTO t VALUES ({value})")
    change(target, "retype", "v", type=new)
    as_text = "char" if target.system == "mysql" else "text"
    assert target.rows(f"SELECT CAST(v AS {as_text}) FROM t") == [(text,)]


def test_retyping_on_sqlite_keeps_all_that_depends_on_the_table(change, sqlite):
    sqlite.run("""
        CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT,
            /* a, b */ v VARCHAR (9) NOT NULL, w AS (v || '!'));
        CREATE UNIQUE INDEX one ON t (v);
        CREATE TABLE child (id REFERENCES t ON DELETE CASCADE);
        CREATE TRIGGER born AFTER INSERT ON t BEGIN INSERT INTO child VALUES (new.id); END;
        CREATE VIEW seen AS SELECT * FROM t;
        INSERT INTO t VALUES (1, '5'), (9, '6'); DELETE FROM t WHERE id = 9;
    """)
    change(sqlite, "retype", "v", type="integer")
    sqlite.run("INSERT INTO t (v) VALUES (7); INSERT OR IGNORE INTO t (v) VALUES (5), (NULL)")
    assert sqlite.rows("SELECT * FROM seen") == [(1, 5, "5!"), (10, 7, "7!")]
    change(sqlite, "drop_not_null", "v")
    sqlite.run("INSERT INTO t (v) VALUES (NULL)")
    assert sqlite.rows("SELECT id FROM child") == [(1,), (9,), (10,), (13,)]


def test_a_copy_stops_at_a_renamed_column_and_warns_of_a_dropped_one(steps, change, target):
    steps.load("id,v\n1,a\n", target)
    change(target, "rename", "v", new_name="w")
    with pytest.raises(StepError, match=r"rename: \{v: w\}"):
        steps.load("id,v\n2,b\n", target, mode="replace")
    steps.load("id,v\n2,b\n", target, options={"rename": {"v": "w"}})
    assert target.rows("SELECT w FROM t ORDER BY id") == [("a",), ("b",)]

    change(target, "drop", "w")
    assert steps.load("id,v\n3,c\n", target, options={"rename": {"v": "w"}}).loaded == 1
    assert "no such column: w" in steps.job.monitor.warnings[0]


def test_retyping_on_mysql_keeps_the_rest_of_the_column(change, maria):
    maria.run("CREATE TABLE t (v int unsigned NOT NULL DEFAULT 7 COMMENT 'a, b', f float)")
    maria.run("INSERT INTO t VALUES (1, 1.2345678)")
    change(maria, "retype", "v", type="decimal(12,2)")
    assert " decimal(12,2) NOT NULL DEFAULT 7.00 COMMENT 'a, b'," in maria.rows("SHOW CREATE TABLE t")[0][1]
    maria.run("ALTER TABLE t ADD at timestamp NOT NULL DEFAULT now(), ADD n int AUTO_INCREMENT UNIQUE")
    change(maria, "drop_not_null", "at")
    with pytest.raises(StepError, match="keeps n of"):
        change(maria, "drop_not_null", "n")
    # The server would keep six digits.
    with pytest.raises(StepError, match="another value"):
        change(maria, "retype", "f", type="text")


def test_columns_of_clickhouse_are_changed_but_not_retyped(change, house):
    house.run(
        "CREATE TABLE t (id Int32, a LowCardinality(String) DEFAULT 'd', b String) "
        "ENGINE = MergeTree ORDER BY id"
    )
    house.run("INSERT INTO t VALUES (1, 'a', 'b')")
    change(house, "add", "c", type="integer")
    change(house, "rename", "a", new_name="z")
    change(house, "drop", "b")
    assert house.rows("SELECT z, * FROM t") == [("a", 1, "a", None)]
    change(house, "drop_not_null", "z")
    house.run("INSERT INTO t (id) VALUES (2)")
    house.run("INSERT INTO t (id, z) VALUES (3, NULL)")
    assert house.rows("SELECT z FROM t ORDER BY id") == [("a",), ("d",), (None,)]
    with pytest.raises(StepError, match="wraps values"):
        change(house, "retype", "z", type="integer")
