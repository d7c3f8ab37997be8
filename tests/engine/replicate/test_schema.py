"""Columns that come, go or are hidden, on every kind of target."""

import pytest

from apps.engine.connectors import connect
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError, Stopped
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job, UndoRetention
from apps.engine.load.plan import make_plan
from apps.engine.steps import undo
from apps.engine.transform.reader import TransformedReader
from tests.support.replicas import Mirror
from tests.support.schemas import Migrated, on_targets

KEY = "id integer PRIMARY KEY"


@on_targets("postgresql", "mysql")
def test_a_new_table_keeps_only_the_key_and_the_types(t):
    t.define(f"{KEY}, code varchar(3) NOT NULL DEFAULT 'x', twice int AS (id * 2), p int REFERENCES t (id)")
    t.source.run("INSERT INTO t (id) VALUES (1)")

    assert t.load() == []

    table = t.table
    assert list(table.key) == ["id"]
    assert [(one.nullable, one.length) for one in table.columns[1:]] == [(True, None)] * 3
    assert not (table.computed or table.defaulted - {"id"} or table.refers_to_itself)
    assert t.rows() == [(1, "x", 2, None)]


@on_targets("postgresql", "mysql", "duckdb")
def test_a_missing_schema_is_created(steps, sqlite, warehouse, tmp_path):
    schema = f"s_{abs(hash(tmp_path))}"
    Migrated(steps, sqlite, warehouse).define(KEY, "(1)").load({"schema": schema})
    assert list(warehouse.rows(f"SELECT * FROM {schema}.t")) == [(1,)]


@on_targets("sqlite")
def test_columns_are_added_lost_and_fed_again(t):
    t.define(f"{KEY}, a text", "(1, 'a')").load()
    t.target.run("ALTER TABLE t ADD COLUMN mine text")
    t.target.run("UPDATE t SET mine = 'm'")

    assert t.define(f'{KEY}, a text, "b ""c" text', "(1, 'a', 'b')").load() == [("column_added", 'b "c')]
    assert not t.monitor.warnings
    assert t.changes[0]["message"] in [message.text for message in t.monitor.messages]

    assert t.define(f'{KEY}, "b ""c" text', "(1, 'B'), (2, 'C')").load() == [("column_lost", "a")]
    assert t.monitor.warnings == [t.changes[0]["message"]]
    assert t.rows() == [(1, "a", "m", "B"), (2, None, None, "C")]
    assert t.is_settled()

    t.define(f'{KEY}, "B ""C" text, a text', "(1, 'B', 'x'), (2, 'C', 'y')")
    assert t.load() == [("column_renamed", 'b "c'), ("column_returned", "a")]
    assert t.rows() == [(1, "x", "m", "B"), (2, "y", None, "C")]

    t.target.run("ALTER TABLE t DROP COLUMN a")
    assert t.load() == [("column_added", "a")]
    assert t.rows("a") == [("x",), ("y",)]
    assert t.is_settled()


def test_a_renamed_column_is_lost_and_added_unless_the_advice_is_followed(steps, sqlite, make_store):
    t = Migrated(steps, sqlite, make_store("dw"))
    t.define(f"{KEY}, old text", "(1, 'a')").load()

    assert t.define(f"{KEY}, new text", "(1, 'b')").load() == [
        ("column_added", "new"),
        ("column_lost", "old"),
    ]
    assert "`tables: {t: {rename: {new: old}}}`" in t.changes[1]["message"]

    t.load(rename={"new": "old"})
    assert t.rows("old") == [("b",)]


@on_targets("sqlite", "postgresql")
def test_names_that_differ_in_case_need_a_rename_except_on_postgresql(steps, postgres, warehouse):
    t = Migrated(steps, postgres, warehouse)
    t.define(f"{KEY}, a text", "(1, 'a')").load()
    t.define(f'{KEY}, a text, "A" text', "(1, 'a', 'A')")
    options = {}
    if warehouse.system != "postgresql":
        assert "`tables: {t: {rename: {A: A_2}}}`" in t.fail("bad_column_name")
        options = {"rename": {"A": "A_2"}}

    t.load(**options)
    assert t.rows() == [(1, "a", "A")]
    assert t.define(f"{KEY}, a text", "(1, 'a')").load() == [("column_lost", "A_2" if options else "A")]
    assert t.rows() == [(1, "a", "A")]


@on_targets("mysql")
def test_excluding_or_masking_a_column_erases_its_earlier_values(t):
    t.define(f"{KEY}, card text, pin integer", "(1, '4111', 1234)").load()
    options = {"exclude": ["card"], "mask": {"pin": "hash"}}

    assert t.load(**options) == [
        ("column_cleared", "card"),
        ("column_cleared", "pin"),
        ("column_widened", "pin"),
    ]

    assert len(t.monitor.warnings) == 2
    assert t.rows("card, length(pin)") == [(None, 32)]
    assert t.is_settled(**options)


@on_targets("sqlite")
@pytest.mark.parametrize("history", ["keep", "mark", "days"])
def test_values_that_exist_nowhere_else_are_erased_only_by_hand(t, history):
    def on(day):
        return (
            {"writing": {"scope": {"day": f"2024-03-0{day}"}}} if history == "days" else {"deletes": history}
        )

    t.define(f"{KEY}, card text, pin text, tel text", "(1, '41', '12', '07'), (2, '55', '99', '08')").load(
        **on(1)
    )
    t.source.run("DELETE FROM t WHERE id = 2")
    options = {**on(2), "exclude": ["card"], "mask": {"pin": "hash", "tel": "hash"}}

    message = t.fail("mask_would_erase", **options)
    assert "set pin, tel to NULL in t." in message
    assert "{rename: {pin: pin_2, tel: tel_2}}" in message
    t.target.run("UPDATE t SET pin = NULL")
    options["rename"] = {"tel": "tel_2"}

    assert t.load(**options)[1:] == [("column_excluded", "card"), ("column_excluded", "tel")]
    assert t.target.rows("SELECT card, tel FROM t WHERE id = 2") == [("55", "08")]
    assert t.target.rows("SELECT id, length(pin), length(tel_2) FROM t WHERE pin NOT NULL") == [(1, 32, 32)]
    assert t.is_settled(**options)


@on_targets("sqlite")
def test_a_lost_column_keeps_its_values_when_an_excluded_one_takes_its_name(t):
    t.define(f"{KEY}, note text", "(1, 'old')").load()
    t.define(KEY, "(1)").load()

    assert t.define(f"{KEY}, note text", "(1, 'new')").load(exclude=["note"]) == [("column_excluded", "note")]

    assert t.rows() == [(1, "old")]
    assert t.is_settled(exclude=["note"])


@on_targets("postgresql")
def test_a_domain_that_takes_no_null_gives_way_to_its_base_type(t):
    t.target.run("CREATE DOMAIN label AS text NOT NULL; CREATE TABLE t (id bigint PRIMARY KEY, a label)")

    assert t.define(f"{KEY}, a text", "(1, NULL)").load() == [("column_nullable", "a")]

    assert t.is_settled()


def test_a_table_that_existed_loses_the_rules_that_would_refuse_rows(t):
    t.target.run(
        "CREATE TABLE t (id smallint PRIMARY KEY, a varchar(2) NOT NULL DEFAULT 'd', "
        "mine int NOT NULL, card text)"
    )
    t.target.run("INSERT INTO t VALUES (1, 'x', 7, '4111')")
    t.define(f"{KEY}, a text, card text", "(1, 'x', ''), (5000000000, 'longer', ''), (6, NULL, '')")

    if t.target.system == "mysql":
        assert "`allow_overwrite: true`" in t.fail("table_not_ours", exclude=["card"])
    changes = t.load(exclude=["card"], allow_overwrite=t.target.system == "mysql")

    assert {("column_nullable", "a"), ("column_nullable", "mine"), ("column_excluded", "card")} <= set(
        changes
    )
    assert t.rows() == [(1, "x", 7, "4111"), (5000000000, "longer", None, None), (6, None, None, None)]
    assert "a" in t.table.defaulted
    assert t.is_settled(exclude=["card"])


def test_a_load_that_fails_leaves_its_changes_for_the_next_to_report(t):
    t.define(f"{KEY}, n integer, gone text", "(1, 5, 'g')").load()
    before = t.types
    t.define(f"{KEY}, n text, new text", "(1, 'five', 'n')")

    def stop():
        raise Stopped

    with pytest.raises(Stopped):
        t.load(job={"prepare_commit": stop})
    if t.target.system == "mysql":
        assert t.types == before | {"n": "longtext"}
    else:
        t.load(job={"is_test_run": True})
        assert (t.types, t.rows()) == (before, [(1, 5, "g")])

    assert t.load() == [("column_added", "new"), ("column_lost", "gone"), ("column_widened", "n")]
    assert t.rows() == [(1, "five", "g", "n")]
    assert t.is_settled()


@on_targets("postgresql")
def test_tenants_share_a_table_while_their_sources_differ(t, steps, make_store):
    late = Migrated(steps, make_store("late"), t.target)
    ours, theirs = ({"scope": {"customer": name}} for name in ("acme", "bolt"))
    t.define(f"{KEY}, n integer, old text", "(1, 1, 'a')").load(ours)
    late.define(f"{KEY}, n integer, old text", "(1, 2, 'b')").load(theirs)
    migrated = "id integer, line integer, n text, PRIMARY KEY (id, line)"

    t.define(f"{KEY}, line integer, n text", "(1, 1, 'x')").load(ours)
    assert t.define(migrated, "(1, 1, 'x'), (1, 2, 'y')").load(ours) == [("key_changed", "")]
    assert late.is_settled(writing=theirs)
    assert t.is_settled(writing=ours)
    assert t.rows("customer, line, n, old") == [
        ("acme", 1, "x", "a"),
        ("acme", 2, "y", None),
        ("bolt", None, "2", "b"),
    ]

    late.define(f"{KEY}, line integer, n text", "(1, 1, 'z')")
    assert late.load(theirs) == [("column_added", "line"), ("column_lost", "old")]
    late.define(migrated, "(1, 1, 'z')").load(theirs, exclude=["n"])
    assert list(t.table.key) == ["customer", "id", "line"]
    assert t.rows("customer, n") == [("acme", "x"), ("acme", "y"), ("bolt", None)]


@on_targets("postgresql")
def test_undo_takes_back_the_rows_and_leaves_the_columns(steps, t):
    def load(run, **options):
        t.load(job={"keeping": UndoRetention("acme/", 9), "run_id": run}, **options)

    def take_back(run):
        steps.do(undo, UndoSpec(connection="dw", prefix="acme/", run=run))

    t.define(f"{KEY}, n integer", "(1, 1)")
    load(1)
    t.define(f"{KEY}, n text, new text", "(1, 'one', 'n')")
    load(2)
    take_back(2)
    assert t.rows() == [(1, "1", None)]
    with pytest.raises(StepError, match=r"n of .*t has been dropped, renamed or retyped"):
        take_back(1)

    load(3)
    assert t.rows() == [(1, "one", "n")]
    load(4, exclude=["new"])
    with pytest.raises(StepError, match="It erased the earlier values of new"):
        take_back(4)


def test_the_outputs_of_very_many_changes_stay_small(steps, sqlite, make_store):
    t = Migrated(steps, sqlite, make_store("dw"))
    t.define(KEY).load()

    t.define(KEY + "".join(f", {'c' * 200}{place} text" for place in range(150))).load()

    assert len(repr(t.changes)) < 50_000
    assert f"The log lists {151 - len(t.changes)} more changes" in t.changes[-1]["message"]


@on_targets("sqlite")
def test_a_preview_lists_the_changes_and_makes_none(t, steps):
    t.define(f"{KEY}, n integer, gone text", "(1, 5, 'g')").load()
    before = t.types
    t.define(f"{KEY}, n text, new text", "(1, 'five', 'n')")
    mirror, job = Mirror(steps, t.source, t.target), Job(steps.endpoints)
    spec = mirror.spec.make_copy(mirror.list_items()["t"])

    with connect(t.source.endpoint) as source, connect(t.target.endpoint, job.monitor) as target:
        stream = Stream(target, target.open_ledger(), spec, "")
        reader = TransformedReader(source.read(spec.source, {}), spec, job)
        plan = make_plan(reader, target, spec, stream.fed, stream.history, preview=True)

    assert (plan.names, t.types, list(job.monitor.messages)) == (["id", "n"], before, [])
    assert [(change.kind, change.column) for change in plan.changes] == t.load() != []
