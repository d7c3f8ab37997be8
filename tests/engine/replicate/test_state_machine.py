"""Random changes, tampering, failures and resets, checked through the databases' own drivers."""

import os
from collections import Counter
from contextlib import suppress
from itertools import count, product

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from apps.engine import ledger
from apps.engine.cdc import open_log
from apps.engine.cdc.positions import choose_options
from apps.engine.connectors import connect_database
from apps.engine.connectors.postgresql import reader
from apps.engine.definition.reset import ResetSpec
from apps.engine.errors import Stopped
from apps.engine.steps import reset, verify
from tests.support.cdc import LogMirror
from tests.support.failures import StoppingMonitor, losing_the_answer
from tests.support.replicas import Mirror, staying_connected

# For a longer search, multiply the examples: TOWPATH_TEST_EXAMPLES=30.
FACTOR = int(os.environ.get("TOWPATH_TEST_EXAMPLES", "1"))
ROUTES = [
    ("sqlite", "sqlite", "compare", 6),
    ("sqlite", "duckdb", "cursor", 1),
    ("postgresql", "postgresql", "compare", 2),
    ("postgresql", "postgresql", "cursor", 2),
    ("duckdb", "mysql", "compare", 1),
    ("mysql", "sqlite", "cursor", 2),
    ("postgresql", "sqlite", "log", 2),
    ("mysql", "postgresql", "log", 2),
    *(
        (origin, destination, "log", 1)
        for origin, destination in product(("postgresql", "mysql"), ("postgresql", "mysql", "duckdb"))
        if FACTOR > 1 and (origin, destination) != ("mysql", "postgresql")
    ),
]
RETYPE = {
    "postgresql": "ALTER TABLE {} ALTER COLUMN n TYPE {}",
    "duckdb": "ALTER TABLE {} ALTER COLUMN n TYPE {}",
    "mysql": "ALTER TABLE {} MODIFY n {}",
}
# Each type of the column `n`, with a value that the type before it cannot hold.
WIDENINGS = [("smallint", "7"), ("bigint", str(2**40)), ("varchar(30)", "'wide'")]

ids, places = st.integers(1, 5), st.integers(0, 2)
texts = st.sampled_from(["NULL", "''", "'a'", "'A'", "'a '", "'é''\"'"])


def read(store, table, columns):
    rows = store.rows(f"SELECT {', '.join(columns)} FROM {table}") if store.has_table(table) else []
    return Counter(tuple(value if value is None else str(value) for value in row) for row in rows)


def count_differences(source, target, *, has_key):
    """Return how many rows are missing, extra and different. The key is a row's first value."""
    lacking, surplus = source - target, target - source
    different = len({row[0] for row in lacking} & {row[0] for row in surplus}) if has_key else 0
    return lacking.total() - different, surplus.total() - different, different


class Table:
    def __init__(self, name, *, has_key):
        self.name, self.has_key = name, has_key
        self.columns, self.width = ["id", "note", "n", "seen"], 0
        self.is_changed, self.is_reshaped, self.is_tampered = True, True, False
        self.needs_repair = False  # a log does not show what was done to the copy


@pytest.mark.parametrize(("origin", "destination", "changes", "examples"), ROUTES)
def test_a_replica_equals_its_source_and_verify_finds_the_tampering(
    steps, make_store, duck, monkeypatch, origin, destination, changes, examples
):
    monkeypatch.setattr(reader, "MOMENT_SECONDS", 0)
    source = duck if origin == "duckdb" else make_store("shop", origin)
    target = duck if destination == "duckdb" else make_store("warehouse", destination)
    follows_cursor = changes == "cursor"
    options = {"changes": changes, **({"cursor": "seen"} if follows_cursor else {})}
    mirror = (LogMirror if changes == "log" else Mirror)(steps, source, target, **options)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            for store in (source, target):
                for name in ("t0", "t1", "t2", "towpath_ledger"):
                    store.run(f"DROP TABLE IF EXISTS {name}")
            self.tables, self.clock, self.numbers = [], count(10_000, 700), count()
            self.add_table(has_key=True)
            self.add_table(has_key=False)
            self.run()

        def choose(self, place):
            return self.tables[place % len(self.tables)]

        def change(self, table, *statements, reshapes=False):
            for sql in statements:
                source.run(sql.format(t=table.name, now=next(self.clock)))
            table.is_changed = True
            table.is_reshaped |= reshapes

        @precondition(lambda self: len(self.tables) < 3)
        @rule(has_key=st.booleans())
        def add_table(self, has_key):
            self.tables.append(table := Table(f"t{len(self.tables)}", has_key=has_key))
            key = "PRIMARY KEY" if has_key else ""
            self.change(
                table,
                f"CREATE TABLE {{t}} (id int {key}, note varchar(9), n smallint, seen bigint)",
                "INSERT INTO {t} VALUES (1, 'a', 1, {now}), (2, NULL, 2, {now}), (3, '', 3, {now})",
            )
            table.item = mirror.list_items()[table.name]

        @rule(place=places, key=ids, note=texts, is_late=st.booleans())
        def insert(self, place, key, note, is_late):
            table = self.choose(place)
            if not (table.has_key and source.rows(f"SELECT 1 FROM {table.name} WHERE id = {key}")):
                # A late row may take the key of one that has just gone, which only a cursor would show.
                is_late &= not (follows_cursor and table.is_changed) and not table.is_tampered
                values = f"({key}, {note}, {1 if is_late else '{now}'})"
                rows = values if table.has_key else f"{values}, {values}"
                self.change(table, f"INSERT INTO {{t}} (id, note, seen) VALUES {rows}")

        @rule(place=places, key=ids, note=texts)
        def update(self, place, key, note):
            cursor = ", seen = {now}" if follows_cursor else ""
            self.change(self.choose(place), f"UPDATE {{t}} SET note = {note}{cursor} WHERE id = {key}")

        @rule(place=places, key=ids)
        def change_key(self, place, key):
            self.change(
                self.choose(place), f"UPDATE {{t}} SET id = {100 + next(self.numbers)} WHERE id = {key}"
            )

        @rule(place=places, key=st.none() | ids)
        def delete(self, place, key):
            self.change(self.choose(place), f"DELETE FROM {{t}} WHERE id = {key or 'id'}")

        @rule(place=places)
        def add_column(self, place):
            table = self.choose(place)
            table.columns.append(name := f"c{next(self.numbers)}")
            adding = f"ALTER TABLE {{t}} ADD COLUMN {name} int"
            self.change(table, adding, f"UPDATE {{t}} SET {name} = id * 2", reshapes=True)

        @rule(place=places)
        def drop_column(self, place):
            table = self.choose(place)
            if len(table.columns) > 4:
                self.change(table, f"ALTER TABLE {{t}} DROP COLUMN {table.columns.pop()}", reshapes=True)

        @rule(place=places)
        def widen(self, place):
            table = self.choose(place)
            if table.width + 1 < len(WIDENINGS):
                table.width += 1
                native, value = WIDENINGS[table.width]
                retyping = [RETYPE[origin].format(table.name, native)] if origin in RETYPE else []
                self.change(table, *retyping, f"UPDATE {{t}} SET n = {value}, seen = {{now}}", reshapes=True)

        @rule(place=places, key=ids, how=st.sampled_from(["update", "delete", "insert", "empty", "drop"]))
        def tamper(self, place, key, how):
            table = self.choose(place)
            statements = {
                "update": f"UPDATE {table.name} SET note = 'tampered' WHERE id = {key}",
                "delete": f"DELETE FROM {table.name} WHERE id = {key}",
                "insert": f"INSERT INTO {table.name} (id) VALUES ({-1 - next(self.numbers)})",
                "empty": f"DELETE FROM {table.name}",
                "drop": f"DROP TABLE {table.name}",
            }
            if target.has_table(table.name):
                target.run(statements[how])
                table.is_tampered = True
                table.needs_repair = how not in ("empty", "drop") or table.needs_repair

        def load(self, table, **details):
            # Between full comparisons, a cursor does not see a value that was changed in the target.
            mirror.run_table(
                table.name, item=table.item, is_repair=follows_cursor and table.is_tampered, **details
            )

        def check_loaded(self, table):
            assert read(target, table.name, table.columns) == read(source, table.name, table.columns)
            table.is_changed = table.is_reshaped = table.is_tampered = table.needs_repair = False

        @rule()
        def run(self):
            for table in self.tables:
                is_idle = not (table.is_changed or table.is_tampered)
                self.load(table)
                self.check_loaded(table)
                counts = mirror.jobs[table.name].monitor.counts
                assert not (is_idle and (counts.loaded or counts.deleted))

        @rule(place=places, checks=st.integers(0, 60))
        def stop(self, place, checks):
            table = self.choose(place)
            before = read(target, table.name, ["id", "note"])
            with suppress(Stopped):
                self.load(table, monitor=StoppingMonitor(checks))
                self.check_loaded(table)
                return
            assert ledger.settle(target.endpoint, mirror.jobs[table.name].claim).outcome == "fenced"
            assert read(target, table.name, ["id", "note"]) == before

        @rule(place=places, committed=st.booleans())
        def lose_the_commits_answer(self, place, committed):
            table = self.choose(place)
            before = read(target, table.name, ["id", "note"])
            with losing_the_answer(target, committed=committed):
                self.load(table)
            outcome = ledger.settle(target.endpoint, mirror.jobs[table.name].claim).outcome
            assert outcome == ("done" if committed else "fenced")
            if committed:
                self.check_loaded(table)
            else:
                assert read(target, table.name, ["id", "note"]) == before

        @rule(truncates=st.booleans())
        def reset(self, truncates):
            names = [table.name for table in self.tables if truncates]
            steps.do(reset, ResetSpec(connection=target.name, prefix="acme/mirror/", truncate=names))
            for table in self.tables:
                table.is_changed = table.is_reshaped = True

        @rule(place=places)
        def verify(self, place):
            table = self.choose(place)
            if table.is_reshaped:
                self.load(table)
                self.check_loaded(table)
            before = read(target, table.name, table.columns)
            wanted = read(source, table.name, table.columns)

            mirror.run_table(table.name, verify, table.item)

            report = mirror.results[table.name].outputs["verification"]
            found = report["missing"], report["extra"], report["different"]
            assert read(target, table.name, table.columns) == before
            assert report["rows"] == wanted.total()
            if target.has_table(table.name):
                assert report["is_equal"] == (before == wanted)
            if not table.is_changed:
                assert found == count_differences(wanted, before, has_key=table.has_key)
            elif not table.is_tampered and not follows_cursor:
                assert found == (0, 0, 0)

        def teardown(self):
            for place in range(len(self.tables)):
                self.verify(place)
            self.run()

    class LogMachine(Machine):
        """All tables load in one transaction, which brings them to the source or changes nothing."""

        def read_copies(self):
            return [read(target, table.name, ["id", "note"]) for table in self.tables]

        def join(self):
            """Run the nodes that come before the log's, and return its item."""
            *alone, last = mirror.plan([table.item for table in self.tables])
            for item in alone:
                mirror.run_table(item["target"], item=item)
            damaged = {table.name for table in self.tables if table.needs_repair}
            return {"tables": [item | {"repair": item["target"] in damaged} for item in last["tables"]]}

        def check_all(self):
            for table in self.tables:
                self.check_loaded(table)

        def load(self, table):
            self.run()

        @rule()
        def run(self):
            idle = {table.name for table in self.tables if not (table.is_changed or table.is_tampered)}
            for report in mirror.apply_log(self.join()):
                counts = report["counts"]
                assert not (report["item"]["target"] in idle and (counts["loaded"] or counts["deleted"]))
            self.check_all()

        @precondition(lambda self: not any(table.is_tampered for table in self.tables))
        @rule()
        def poll(self):
            is_keyed_change = any(table.has_key and self.differs(table) for table in self.tables)
            mirror.apply_log(self.join(), is_stream=True)
            # With nothing else to do, a poll may leave a table without a key to a later one.
            for table in self.tables:
                if table.has_key or (is_keyed_change and mirror.result.marks):
                    assert not self.differs(table)
                table.is_reshaped |= table.is_changed

        def differs(self, table):
            return read(target, table.name, ["id", "note"]) != read(source, table.name, ["id", "note"])

        @rule(place=places)
        def truncate(self, place):
            refill = "INSERT INTO {t} (id, note) VALUES (2, 'again')"
            self.change(self.choose(place), "TRUNCATE TABLE {t}", refill)

        @precondition(lambda self: not all(table.is_reshaped for table in self.tables))
        @rule()
        def lose_the_position(self):
            if origin == "mysql":
                source.run("FLUSH BINARY LOGS")
                source.run(f"PURGE BINARY LOGS TO '{source.rows('SHOW MASTER STATUS')[0][0]}'")
            with connect_database(source.endpoint) as ours, connect_database(target.endpoint) as theirs:
                open_log(ours, choose_options(mirror.spec, mirror.job, ours, theirs)).release()
            for table in self.tables:
                table.is_reshaped = True

        @rule(checks=st.integers(0, 400))
        def stop(self, checks):
            item, before = self.join(), self.read_copies()
            with suppress(Stopped):
                mirror.apply_log(item, monitor=StoppingMonitor(checks))
                self.check_all()
                return
            assert ledger.settle(target.endpoint, mirror.job.claim).outcome == "fenced"
            assert self.read_copies() == before

        @rule(committed=st.booleans())
        def lose_the_commits_answer(self, committed):
            item, before = self.join(), self.read_copies()
            with losing_the_answer(target, committed=committed):
                mirror.apply_log(item)
            outcome = ledger.settle(target.endpoint, mirror.job.claim).outcome
            assert outcome == ("done" if committed else "fenced")
            if committed:
                self.check_all()
            else:
                assert self.read_copies() == before

    # Shrinking a failure against real databases takes longer than the test's time limit.
    limits = settings(max_examples=examples * FACTOR, stateful_step_count=25, phases=[Phase.generate])
    with staying_connected(source), staying_connected(target):
        run_state_machine_as_test(LogMachine if changes == "log" else Machine, settings=limits)
