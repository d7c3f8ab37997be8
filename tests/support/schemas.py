"""Changing the schema of a replicated table, `t`, and looking at what became of its copy."""

import pytest

from apps.engine.connectors import connect_database
from apps.engine.connectors.tables import TableName
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from tests.support.replicas import Mirror


def on_targets(*systems):
    """Run a test with only these systems as its `warehouse`."""
    return pytest.mark.parametrize("warehouse", systems, indirect=True)


class Migrated:
    """The table `t` of a source, and its copy in a target."""

    def __init__(self, steps, source, target):
        self.steps, self.source, self.target = steps, source, target

    def define(self, columns, values=""):
        """Make the source's table anew, which every system can do, whatever the change."""
        self.source.run("DROP TABLE IF EXISTS t")
        self.source.run(f"CREATE TABLE t ({columns})")
        if values:
            self.source.run(f"INSERT INTO t VALUES {values}")
        return self

    def load(self, writing=None, job=None, **options):
        """Load the table with these options of its own, and return its changes as (kind, column)."""
        mirror = Mirror(
            self.steps, self.source, self.target, {"tables": ["t"]}, writing, tables={"t": options}
        )
        # Listing has tests of its own, and would cost two more connections for each load.
        item = {"table": "t", "target": ".".join(filter(None, [mirror.spec.target.schema_, "t"]))}
        self.counts = mirror.run_table("t", item=item, **{"mask_key": b"k" * 32, **(job or {})})
        self.monitor = mirror.jobs["t"].monitor
        self.changes = mirror.results["t"].outputs.get("schema_changes", [])
        return [(change["kind"], change["column"]) for change in self.changes]

    def fail(self, code, **options):
        with pytest.raises(StepError) as raised:
            self.load(**options)
        assert raised.value.code == code, raised.value.message
        return raised.value.message

    def is_settled(self, **options):
        """Whether another load finds nothing to report or to write."""
        return not (
            self.load(**options) or self.counts.loaded or self.counts.deleted or self.monitor.warnings
        )

    def rows(self, columns="*"):
        return sorted(map(tuple, self.target.rows(f"SELECT {columns} FROM t")), key=repr)

    @property
    def table(self):
        with connect_database(self.target.endpoint, Monitor()) as database:
            return database.inspect(database.locate(TableName("", "t").text))

    @property
    def types(self):
        return {column.name: column.native_type for column in self.table.columns}
