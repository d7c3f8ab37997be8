"""Running a replicate step in the engine alone, one table after another."""

import json
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.errors import StepError
from apps.engine.job import Job
from apps.engine.replicate.tables import list_tables
from apps.engine.steps import copy


@contextmanager
def staying_connected(store):
    """Make a store reuse one connection, since opening one costs more than most queries."""
    with store.connect() as connection, patch.object(store, "connect", lambda: nullcontext(connection)):
        if store.system == "postgresql":
            connection.prepare_threshold = None  # a prepared query fails once its columns change
        yield


class Mirror:
    """A replicate step between two stores of tests/engine/conftest.py. `jobs` and `results` are by table."""

    def __init__(self, steps, source, target, reading=None, writing=None, **options):
        self.endpoints, self.jobs, self.results, self.rejects = steps.endpoints, {}, {}, []
        self.spec = ReplicateSpec.model_validate(
            {
                "from": {"connection": source.name, **(reading or {})},
                "to": {"connection": target.name, **(writing or {})},
                **options,
            }
        )

    def list_items(self):
        """The loop's items, by the table's name without its schema."""
        items = list_tables(self.spec, Job(self.endpoints, stream="acme/mirror/shop"))
        return {item["table"].rpartition(".")[2]: item for item in items}

    def run_table(self, name, module=copy, item=None, **details):
        item = item or self.list_items()[name]
        if refusal := item.get("refusal"):
            raise StepError("table_refused", refusal)
        stream = f"acme/mirror/shop[{json.dumps(item['table'])}]"
        job = self.jobs[name] = Job(
            self.endpoints, stream=stream, keep_rejects=self.rejects.extend, **details
        )
        self.results[name] = module.run(self.spec.make_copy(item), job)
        counts = job.monitor.counts
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        return counts

    def run(self, **details):
        """Load every table, and return what was inserted, updated and deleted in each."""
        found = {name: self.run_table(name, item=item, **details) for name, item in self.list_items().items()}
        return {name: (one.inserted, one.updated, one.deleted) for name, one in found.items()}
