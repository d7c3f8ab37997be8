"""Primary keys that are added, dropped or changed at the source."""

import pytest

from tests.support.schemas import Migrated, on_targets

CHANGED = ("key_changed", "")


def test_a_key_is_added_changed_and_dropped(t):
    t.define("id int, code text", "(1, 'a'), (1, 'a'), (2, 'A')").load()

    assert t.define("id int PRIMARY KEY, code text", "(1, 'a'), (2, 'A')").load() == [CHANGED]
    assert t.rows() == [(1, "a"), (2, "A")]
    assert t.is_settled()
    assert list(t.table.key) == ["id"]

    assert t.define("id int, code text PRIMARY KEY", "(1, 'a'), (1, 'A'), (NULL, 'b')").load() == [CHANGED]
    assert (t.counts.inserted, t.counts.updated, list(t.table.key)) == (1, 1, ["code"])

    assert t.define("id int, code text", "(1, 'a'), (1, 'a'), (NULL, NULL)").load()[-1] == CHANGED
    assert t.rows() == [(1, "a"), (1, "a"), (None, None)]
    assert not t.table.key
    assert t.is_settled()


@on_targets("postgresql")
def test_a_key_on_a_new_column_replaces_the_rows(t):
    t.define("id integer PRIMARY KEY, v text", ", ".join(f"({n}, 'v')" for n in range(150))).load()

    t.define("v text, code text PRIMARY KEY", ", ".join(f"('v', 'c{n}')" for n in range(150)))
    assert t.load() == [("column_added", "code"), ("column_lost", "id"), CHANGED]

    assert t.rows("count(*), count(DISTINCT code)") == [(150, 150)]
    assert t.is_settled()
    assert list(t.table.key) == ["code"]


@on_targets("sqlite", "mysql")
def test_a_renamed_key_keeps_its_rows(t):
    t.define("old text, id integer PRIMARY KEY, v text", "('o', 1, 'a'), ('p', 2, 'b')").load(deletes="keep")

    t.define("t_id integer PRIMARY KEY, v text", "(1, 'A'), (3, 'c')").load(deletes="keep")

    assert t.rows() == [("o", 1, "A", 1), ("p", 2, "b", 2), (None, None, "c", 3)]
    assert list(t.table.key) == ["t_id"]


@on_targets("mysql")
def test_a_key_changes_its_type(t):
    # On MySQL the scope's column then has to share the key's length.
    writing = {"scope": {"customer": "acme"}}
    t.define("id integer PRIMARY KEY, v text", "(1, 'a'), (2, 'b')").load(writing)

    assert t.define("id text PRIMARY KEY, v text", "('1', 'a'), ('x', 'X'), ('X', 'x')").load(writing) == [
        ("column_widened", "id")
    ]

    assert t.rows("id, v") == [("1", "a"), ("X", "x"), ("x", "X")]
    assert (t.counts.inserted, t.counts.deleted, list(t.table.key)) == (2, 1, ["customer", "id"])
    assert t.is_settled(writing=writing)


@on_targets("sqlite")
def test_rows_with_values_of_their_own_are_not_replaced(t):
    t.define("id integer PRIMARY KEY, old text", "(1, 'a')").load()
    t.define("id integer, code text PRIMARY KEY", "(1, 'x')")

    message = t.fail("key_changed")

    assert "would lose their values in old" in message
    assert "`tables: {t: {key: [id]}}`" in message
    assert t.rows() == [(1, "a")]
    t.load(key=["id"])
    assert t.load() == [CHANGED]
    assert (t.rows(), list(t.table.key)) == ([(1, "a", "x")], ["code"])


@pytest.mark.parametrize("deletes", ["keep", "mark"])
def test_kept_rows_are_not_doubled(steps, sqlite, make_store, deletes):
    t = Migrated(steps, sqlite, make_store("dw"))
    t.define("id integer PRIMARY KEY", "(1)").load(deletes=deletes)
    t.define("code text PRIMARY KEY", "('x')")

    assert "use Truncate and Reset" in t.fail("key_changed", deletes=deletes)

    t.target.run("DELETE FROM t")
    t.load(deletes=deletes)
    assert t.rows("code") == [("x",)]


@on_targets("postgresql")
def test_masking_the_key_leaves_no_clear_value(t):
    t.define("email text PRIMARY KEY, n int", "('a@example.org', 1)").load()

    t.load(mask={"email": "hash"})

    assert t.rows("length(email), n") == [(32, 1)]
    assert t.is_settled(mask={"email": "hash"})
    assert list(t.table.key) == ["email"]


@on_targets("sqlite")
def test_a_key_that_is_masked_under_a_new_name_does_not_get_the_clear_values(t):
    t.define("email text PRIMARY KEY", "('a@example.org')").load(deletes="keep")

    t.fail("key_changed", deletes="keep", mask={"email": "hash"}, rename={"email": "who"})


@on_targets("sqlite")
def test_a_new_key_leaves_the_snapshots_of_earlier_days_alone(t):
    t.define("id integer PRIMARY KEY, old text", "(1, 'a')").load({"scope": {"day": "2024-03-01"}})

    t.define("code text PRIMARY KEY", "('x')").load({"scope": {"day": "2024-03-02"}})

    assert t.rows() == [(1, "a", "2024-03-01", None), (None, None, "2024-03-02", "x")]
    assert t.is_settled(writing={"scope": {"day": "2024-03-02"}})


def test_a_number_that_becomes_text_doubles_no_kept_row(steps, postgres, maria):
    t = Migrated(steps, postgres, maria)
    t.define("id int, n numeric", "(1, 1.5)").load(deletes="keep")
    t.define("id int, n numeric", "(1, 1.5), (2, 1e40)")

    t.fail("key_changed", deletes="keep", key=["n"])
    t.load(deletes="keep")

    assert t.rows() == [(1, "1.5"), (2, str(10**40))]


def test_a_key_that_someone_gave_the_target_stays(steps, sqlite, postgres):
    t = Migrated(steps, sqlite, postgres)
    postgres.run("CREATE TABLE t (sk serial PRIMARY KEY, id bigint)")

    assert t.define("id integer PRIMARY KEY", "(7)").load() == []

    assert (t.rows(), list(t.table.key)) == ([(1, 7)], ["sk"])
    assert t.is_settled()


@on_targets("sqlite")
def test_a_scope_is_added_as_the_advice_says(t):
    writing = {"scope": {"customer": "acme"}}
    t.define("id integer PRIMARY KEY", "(1)").load()
    assert "Add the column, and fill it" in t.fail("missing_column", writing=writing)

    t.target.run("ALTER TABLE t ADD COLUMN customer text")
    t.target.run("UPDATE t SET customer = 'acme'")

    assert t.load(writing) == [CHANGED]
    assert (t.rows(), list(t.table.key)) == ([(1, "acme")], ["customer", "id"])


@on_targets("sqlite")
def test_masking_a_column_does_not_double_the_kept_rows_of_a_table_with_no_key(t):
    t.define("n integer, email text", "(1, 'a@example.org')").load(deletes="mark")

    t.fail("mask_would_erase", deletes="mark", mask={"email": "hash"})
    t.target.run("UPDATE t SET email = NULL")

    t.load(deletes="mark", mask={"email": "hash"})

    assert t.rows("n, length(email), _deleted_at") == [(1, 32, None)]
