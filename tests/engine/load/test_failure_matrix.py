"""A copy that fails, is stopped or loses a connection part-way ends, and leaves nothing behind.

Every source meets PostgreSQL, and PostgreSQL meets every target, with transforms in every other case.
With TOWPATH_TEST_MATRIX=full, every source meets every target, with and without them.
"""

import os
import threading
from contextlib import ExitStack
from dataclasses import replace
from itertools import product

import pytest

from apps.engine import ledger
from apps.engine.definition.copy import CopySpec
from apps.engine.errors import CommitInDoubt, StepError, Stopped
from apps.engine.monitor import Counts
from apps.engine.steps import copy
from tests.engine.conftest import trust
from tests.faults.proxy import Proxy
from tests.support.waiting import wait_for
from tests.support.web import serve_pages

IS_FULL = os.environ.get("TOWPATH_TEST_MATRIX") == "full"
# 16 MB: more than the batches read ahead and the sockets hold together.
ROWS, PAD = 8_000, "p" * 2_000
# The column of each stage holds 1 before this row, and x from there on.
STAGES = {"early": 1, "middle": ROWS // 2, "last": ROWS}
DATABASES = ("postgresql", "mysql", "sqlite", "duckdb", "clickhouse")
STORES = ("folder", "s3", "sftp")
SOURCES, TARGETS = (*DATABASES, *STORES, "sqlalchemy", "web"), (*DATABASES, *STORES)
PAIRS = [pair for pair in product(SOURCES, TARGETS) if IS_FULL or "postgresql" in pair]
NUMBERS = {
    "postgresql": f"generate_series(1, {ROWS}) AS n",
    "mysql": f"(SELECT seq AS n FROM seq_1_to_{ROWS}) AS numbers",
    "sqlite": f"(WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c LIMIT {ROWS}) "
    "SELECT n FROM c)",
    "duckdb": f"generate_series(1, {ROWS}) AS numbers(n)",
    "clickhouse": f"(SELECT toInt64(number + 1) AS n FROM numbers({ROWS}))",
}
LIST_SESSIONS = {
    "postgresql": "SELECT query FROM pg_stat_activity WHERE datname = current_database() "
    "AND pid <> pg_backend_pid() AND backend_type = 'client backend'",
    "mysql": "SELECT info FROM information_schema.processlist WHERE db = database() "
    "AND id <> connection_id()",
}


class End:
    """One end of the copy. If it has a port, the copy reaches it through a proxy."""

    def __init__(self, name, kind, request, stack):
        steps, make_store = request.getfixturevalue("steps"), request.getfixturevalue("make_store")
        self.name, self.kind, self.database, self.folder = name, kind, None, None
        self.system = "postgresql" if kind == "sqlalchemy" else kind
        if kind == "clickhouse":
            self.database = request.getfixturevalue("house")
        elif kind == "duckdb":
            self.database = type(request.getfixturevalue("duck"))(name, f"duckdb:///{steps.inbox}/{name}.db")
        elif self.system in DATABASES:
            self.database = make_store(name, self.system)
        if kind == "sqlalchemy":
            endpoint = trust(
                name, self.database.url.replace("postgresql", "sqlalchemy+postgresql+psycopg", 1)
            )
        elif self.database:
            endpoint = replace(self.database.endpoint, name=name)
        elif kind == "web":
            self.service = stack.enter_context(serve_pages())
            endpoint = trust(name, self.service.url)
        elif kind == "folder":
            self.folder, endpoint = steps.inbox, trust(name, f"file://{steps.inbox}")
        else:
            self.folder, endpoint = request.getfixturevalue(f"{kind}_server").make_folder(name)
        self.proxy = endpoint.port and stack.enter_context(Proxy(f"tcp://127.0.0.1:{endpoint.port}"))
        port = int(self.proxy.url.rpartition(":")[2]) if self.proxy else endpoint.port
        steps.endpoints[name] = self.endpoint = replace(endpoint, port=port)
        self.engine = "ENGINE = MergeTree ORDER BY tuple()" if kind == "clickhouse" else ""

    def fill(self):
        """Fill the source with all the rows, and return how to read them."""
        if self.database:
            marks = ", ".join(f"CASE WHEN n < {row} THEN '1' ELSE 'x' END" for row in STAGES.values())
            self.create("s")
            self.database.run(f"INSERT INTO s SELECT n, '{PAD}', {marks} FROM {NUMBERS[self.system]}")
            return {"table": "s"}
        names = ["id", "pad", *(f"at_{stage}" for stage in STAGES)]
        rows = [
            [str(n), PAD, *("1" if n < row else "x" for row in STAGES.values())] for n in range(1, ROWS + 1)
        ]
        if self.folder:
            (self.folder / "s.csv").write_text("".join(",".join(row) + "\n" for row in [names, *rows]))
            return {"path": "s.csv"}
        self.service.answer = lambda query: [dict(zip(names, row, strict=True)) for row in rows]
        return {"path": "s", "http": {"one_page": True}}

    def create(self, table, **types):
        marks = ", ".join(f"at_{stage} {types.get(stage, 'text')}" for stage in STAGES)
        self.database.run(f"DROP TABLE IF EXISTS {table}")
        self.database.run(f"CREATE TABLE {table} (id int, pad text, {marks}) {self.engine}")

    def start_with_one_row(self, **types):
        if self.folder:
            (self.folder / "t.csv").write_text("id,pad,at_early,at_middle,at_last\n0,,1,1,1\n")
            return {"path": "t.csv"}
        self.create("t", **types)
        self.database.run("INSERT INTO t VALUES (0, '', '1', '1', '1')")
        return {"table": "t"}

    def count_rows(self):
        if self.folder:
            return (self.folder / "t.csv").read_bytes().count(b"\n") - 1
        return int(self.database.rows("SELECT count(*) FROM t")[0][0])

    def list_sessions(self):
        return self.database.rows(LIST_SESSIONS[self.system]) if self.system in LIST_SESSIONS else []


class Tripwire(Counts):
    """Calls `trip` once, on the step's own thread, when the copy has received that many rows."""

    def __init__(self, rows, trip):
        vars(self).update(_rows=rows, _trips=[trip])
        super().__init__()

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "received" and value >= self._rows and self._trips:
            self._trips.pop()()


def list_cases(source, target):
    faults = ["bad value", "stop"]
    faults += ["refused row"] if target.database and target.kind != "clickhouse" else []
    faults += [f"cut {end.name}" for end in (source, target) if end.proxy]
    modes = ["append", "replace", *["merge"] * ("refused row" in faults)]
    is_whole = IS_FULL or source.kind == target.kind
    for (row, fault), (column, stage) in product(enumerate(faults), enumerate(STAGES)):
        for transforms in (False, True) if is_whole else [(row + column) % 2 == 0]:
            yield fault, stage, modes[(row + column + transforms) % len(modes)], transforms


def attempt(steps, source, reading, target, fault, stage, mode, transforms):
    """Return the error that the copy ended with, if any."""
    types = {"bad value": "int", "refused row": f"text CHECK (at_{stage} <> 'x')"}
    writing = target.start_with_one_row(**{stage: types.get(fault, "text")})
    options = {"compute": {"id": "id::integer + 0"}, "where": "length(pad) > 0"} if transforms else {}
    if fault == "bad value" and target.folder:
        options["cast"] = {f"at_{stage}": "integer"}
    writing |= {"connection": "target", "mode": mode} | ({"key": "id"} if mode == "merge" else {})
    spec = CopySpec.model_validate({"from": {"connection": "source", **reading}, "to": writing, **options})
    job = steps.prepare()
    trips = {
        # As a heartbeat does it: from another thread.
        "stop": lambda: (thread := threading.Thread(target=job.monitor.stop)).start() or thread.join(),
        "cut source": lambda: source.proxy.cut(),
        "cut target": lambda: target.proxy.cut(),
    }
    if fault in trips:
        job.monitor.counts = Tripwire(STAGES[stage], trips[fault])
    try:
        copy.run(spec, job)
    except (StepError, Stopped, CommitInDoubt) as error:
        return error
    return None


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("reads", "writes"), PAIRS)
def test_a_broken_copy_ends_and_leaves_nothing_behind(request, steps, reads, writes):
    with ExitStack() as stack:
        source, target = End("source", reads, request, stack), End("target", writes, request, stack)
        reading = source.fill()
        target.start_with_one_row()
        threads = set(threading.enumerate())
        for fault, stage, mode, transforms in list_cases(source, target):
            print(fault, stage, mode, transforms)
            # While it is held, the error's frames keep alive whatever the step has not closed itself.
            error = attempt(steps, source, reading, target, fault, stage, mode, transforms)

            if fault.startswith("cut"):
                assert not steps.job.monitor.counts._trips, "The copy ended before the cut."
            if fault == "stop":
                assert isinstance(error, Stopped)
            elif not fault.startswith("cut"):
                assert error.code in ("too_many_errors", "check_violation")
                assert f"at_{stage}" in error.message or fault == "refused row"
            elif fault == "cut target" and writes in LIST_SESSIONS:
                assert error
            elif (fault, stage) == ("cut source", "early") and source.system in LIST_SESSIONS:
                assert error.code == "connection_failed"
            # A line that is still open keeps two of the proxy's threads alive.
            wait_for(lambda: set(threading.enumerate()) <= threads)
            wait_for(lambda: not source.list_sessions() and not target.list_sessions())
            is_done = ledger.settle(target.endpoint, steps.job.claim).outcome == "done"
            assert is_done == (error is None) or isinstance(error, CommitInDoubt)
            assert target.count_rows() == (ROWS + (mode != "replace") if is_done else 1)
            if source.database:
                # This needs every lock on the table.
                source.database.run(
                    "RENAME TABLE s TO r" if reads == "clickhouse" else "ALTER TABLE s RENAME TO r"
                )
                source.database.run(
                    "RENAME TABLE r TO s" if reads == "clickhouse" else "ALTER TABLE r RENAME TO s"
                )
