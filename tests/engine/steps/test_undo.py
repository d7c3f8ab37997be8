from itertools import count

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from apps.engine.connectors import connect_database
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.undo import UndoSpec
from apps.engine.errors import StepError
from apps.engine.job import UndoRetention
from apps.engine.steps import copy, reset, undo


class Loads:
    """Runs of one workflow into the table `t`."""

    def __init__(self, steps, source, target):
        self.steps, self.source, self.target = steps, source, target
        self.runs, self.clock, self.prefix = count(1), count(1), "acme/"
        source.run("CREATE TABLE s (id int, v text, at int); CREATE TABLE gone (id int, at int)")

    def load(self, mode, rows, deleted=(), *, keep=9, run=None):
        at, run = next(self.clock), run or next(self.runs)
        script = ["DELETE FROM s"] * (mode == "replace")
        script += [f"DELETE FROM s WHERE id = {key}" for key in deleted]
        script += [
            f"INSERT INTO s VALUES ({key}, {'NULL' if v is None else repr(v)}, {at})" for key, v in rows
        ]
        script += [f"INSERT INTO gone VALUES ({key}, {at})" for key in deleted]
        self.source.run(";".join(script))
        spec = {
            "from": {"connection": "shop", "table": "s"},
            "to": {"connection": "warehouse", "table": "t", "mode": mode, "key": ["id"] * (mode == "merge")},
            "allow_empty": True,
            "exclude": ["at"],
        }
        if mode != "replace":
            deletions = (
                {"deletions": {"table": "gone", "column": "at", "key": ["id"]}} if mode == "merge" else {}
            )
            spec["incremental"] = {"column": "at", **deletions}
        job = self.steps.prepare(run_id=run, keeping=keep and UndoRetention(self.prefix, keep))
        object.__setattr__(job, "stream", self.prefix + mode)
        copy.run(CopySpec.model_validate(spec), job)
        return run

    def undo(self, run, **options):
        spec = UndoSpec(connection="warehouse", prefix=self.prefix, run=run, **options)
        return self.steps.do(undo, spec)["tables"]

    def refuse(self, run):
        before = self.snapshot()
        with pytest.raises(StepError) as caught:
            self.undo(run)
        assert self.snapshot() == before
        return caught.value.code

    def snapshot(self):
        with connect_database(self.target.endpoint) as database:
            ledger = database.open_ledger()
            # The parts of a state stay after an undo, but nothing refers to them.
            names = [name for name in ledger.list_streams(self.prefix) if " #" not in name]
            states = {name: ledger.read_latest(name).state for name in names}
            rows = database.query("SELECT * FROM t")
        return sorted(map(repr, rows)), {name: state for name, state in states.items() if state}

    @property
    def kept(self):
        with connect_database(self.target.endpoint) as database:
            return sum(table.name.startswith("towpath_undo_") for table in database.list_tables())


@pytest.fixture(params=["sqlite", "postgresql"])
def loads(request, steps, make_store):
    return Loads(steps, make_store("shop"), make_store("warehouse", request.param))


KEYS = st.integers(1, 4)
ROWS = st.lists(st.tuples(KEYS, st.sampled_from(["a", "A", "", None])), max_size=4)
LOADS = st.tuples(st.sampled_from(["append", "merge", "replace"]), ROWS, st.lists(KEYS, max_size=2))


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(sequence=st.lists(LOADS, min_size=2, max_size=5), is_keyed=st.booleans())
def test_as_many_undos_restore_the_table_and_the_watermarks(loads, sequence, is_keyed):
    loads.prefix = f"acme/{next(loads.runs)}/"
    loads.source.run("DELETE FROM s; DELETE FROM gone")
    loads.target.run(
        f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int {'PRIMARY KEY' * is_keyed}, v text, own float);"
        "INSERT INTO t VALUES (1, 'a', 0.30000000000000004), (2, 'a', NULL)"
    )
    history = []
    for load in sequence:
        before = loads.snapshot()
        try:
            history.append((loads.load(*load), before))
        except StepError as error:
            assert error.code == "key_not_unique" or (is_keyed and load[0] != "merge"), error
            assert loads.snapshot() == before
    for run, before in reversed(history):
        loads.undo(run)
        assert loads.snapshot() == before


def test_a_merge_with_deletions_is_counted_and_undone_in_place(loads):
    loads.target.run("CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE c (id int REFERENCES t)")
    loads.load("merge", [(1, "a"), (2, "b")])
    loads.target.run("INSERT INTO c VALUES (1)")
    before = loads.snapshot()
    run = loads.load("merge", [(1, "x"), (3, "c"), (4, "d")], [2])
    after = loads.snapshot()

    [counts] = loads.undo(run, only_check=True)
    assert (counts["deleted"], counts["updated"], counts["inserted"], loads.snapshot()) == (2, 1, 1, after)
    loads.undo(run)
    assert (loads.snapshot(), loads.refuse(run)) == (before, "not_kept")


def test_only_the_runs_own_copies_of_a_repeated_row_go(loads):
    first = loads.load("append", [(1, "a")])
    second = loads.load("append", [(1, "a"), (1, "a")])
    loads.load("append", [(1, "a")], run=second)

    assert loads.refuse(first) == "later_load"
    loads.undo(second)
    assert loads.target.rows("SELECT * FROM t") == [(1, "a")]
    loads.target.run("ALTER TABLE t ADD note text")
    loads.undo(first)
    assert loads.snapshot() == ([], {})


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ("UPDATE t SET v = 'C' WHERE id = 3", "rows_changed"),
        ("DELETE FROM t WHERE id = 1", "rows_changed"),
        ("INSERT INTO t VALUES (2, 'again')", "rows_changed"),
        ("ALTER TABLE t ADD note text; UPDATE t SET note = 'mine'", "rows_changed"),
        ("ALTER TABLE t RENAME v TO w", "columns_changed"),
        ("CREATE TABLE c (id int REFERENCES t ON DELETE CASCADE); INSERT INTO c VALUES (3)", "rows_changed"),
        ("CREATE TABLE c (id int REFERENCES t); INSERT INTO c VALUES (3)", "not_undoable"),
    ],
)
def test_what_has_changed_since_is_never_lost(loads, change, code):
    loads.load("merge", [(1, "a"), (2, "b")])
    run = loads.load("merge", [(1, "x"), (3, "c")], [2])
    loads.target.run(change)

    assert loads.refuse(run) == code


def test_deletions_that_cascaded_cannot_be_undone(loads):
    loads.load("merge", [(1, "a")])
    loads.target.run("CREATE TABLE c (id int REFERENCES t ON DELETE CASCADE); INSERT INTO c VALUES (1)")

    assert loads.refuse(loads.load("merge", [], [1])) == "not_undoable"


def test_what_is_kept_is_bounded(loads):
    loads.load("append", [(1, "a")], keep=0)
    assert not loads.target.has_table("towpath_undo")

    runs = [loads.load("append", [(key, "a")], keep=2) for key in (2, 3, 4)]
    assert (loads.kept, loads.refuse(runs[0])) == (2, "not_kept")

    loads.steps.do(reset, ResetSpec(connection="warehouse", prefix="acme/"))
    assert (loads.kept, loads.refuse(runs[2])) == (0, "not_kept")
