import pytest

from apps.engine.compare.differences import Differences
from apps.engine.compare.target_rows import begin_comparing
from apps.engine.connectors import connect, connect_database
from apps.engine.definition.copy import CopySpec, Replica
from apps.engine.incremental.stream import Stream
from apps.engine.job import Job
from apps.engine.load.plan import make_plan
from apps.engine.steps import copy
from apps.engine.transform.reader import TransformedReader


class Sync:
    """A copy of table `s` to table `t` that compares them. It is a replica unless `plain` is set."""

    def __init__(self, steps, source, target, reading=None, writing=None, *, plain=False, **options):
        self.steps, self.source, self.target, self.plain = steps, source, target, plain
        self.definition = {
            "from": {"connection": getattr(source, "name", source), **(reading or {"table": "s"})},
            "to": {"connection": target.name, "table": "t", "mode": "merge", **(writing or {})},
            "deletes": "remove",
            **options,
        }

    def make_spec(self, **options):
        spec = CopySpec.model_validate(self.definition | options)
        return spec if self.plain else spec.as_replica(Replica(may_overwrite=True))

    def run(self, details=None, **options):
        """Return how many rows were inserted, updated and deleted."""
        self.steps.prepare(**(details or {}))
        counts = self.counts = self.steps._run(copy, self.make_spec(**options))
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        assert counts.loaded == counts.inserted + counts.updated
        return counts.inserted, counts.updated, counts.deleted

    def report(self):
        """Return how many rows are missing, different, extra and rejected. Also set `pairs`."""
        spec, job = self.make_spec().with_scope_columns(), Job(self.steps.endpoints, stream="acme/orders")
        with (
            connect_database(self.target.endpoint, job.monitor) as target,
            connect(self.steps.endpoints[spec.source.connection], job.monitor) as source,
        ):
            begin_comparing(target)
            stream = Stream(target, target.open_ledger(), spec, job.stream)
            reader = TransformedReader(source.read(spec.source, {}), spec, job)
            plan = make_plan(reader, target, spec, stream.fed, stream.history)
            with Differences(target, plan, for_report=True) as found:
                found.compare(reader)
                self.pairs = [
                    pair
                    for ours, theirs in found.read_pairs()
                    for pair in zip(ours.data.to_pylist(), theirs.to_pylist(), strict=True)
                ]
                return found.missing, found.different, found.extra, found.rejected

    def list_rows(self, columns="*", where="1 = 1"):
        return sorted(map(tuple, self.target.rows(f"SELECT {columns} FROM t WHERE {where}")), key=repr)


@pytest.fixture
def sync(steps):
    return lambda *stores, **options: Sync(steps, *stores, **options)


@pytest.fixture
def duck(duck):
    """Keep the file open, since opening and closing it takes longer than a small load."""
    with duck.connect():
        yield duck


@pytest.fixture(params=["sqlite", "postgres", "maria", "duck"])
def warehouse(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def shop(make_store):
    return make_store("shop", "sqlite")
