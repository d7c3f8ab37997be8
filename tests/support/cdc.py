"""Runs a replicate step with `changes: log` in the engine, as the portal would."""

import re

from apps.engine.cdc.joining import plan_items
from apps.engine.job import Job
from apps.engine.steps import log
from tests.support.replicas import Mirror

STREAM = "acme/mirror/shop"
COMPARING = re.compile(r"Comparing all rows of (?:\w+\.)?(.+?), since (.+)\.")


class LogMirror(Mirror):
    """`job` and `result` are those of the last node that applied the log."""

    def __init__(self, steps, source, target, reading=None, writing=None, **options):
        super().__init__(steps, source, target, reading, writing, **{"changes": "log", **options})

    def plan(self, items=None):
        """Return the items of the tables that load alone, and then that of the log."""
        items = items or list(self.list_items().values())
        return plan_items(self.spec, items, Job(self.endpoints, stream=STREAM))

    def apply_log(self, item, take_locks=lambda tables: None, **details):
        self.job = Job(self.endpoints, stream=STREAM, keep_rejects=self.rejects.extend, **details)
        self.result = log.run(self.spec, item["tables"], self.job, take_locks)
        return self.result.outputs["tables"]

    @property
    def compared(self):
        """Why the last node compared all rows of a table, by the table's name."""
        lines = (COMPARING.fullmatch(message.text) for message in self.job.monitor.messages)
        return {found[1]: found[2] for found in lines if found}

    def run(self, **details):
        """Return what was inserted, updated and deleted in each table that changed."""
        *alone, last = self.plan()
        loads = [(item, vars(self.run_table(_name(item), item=item, **details))) for item in alone]
        loads += [(report["item"], report["counts"]) for report in self.apply_log(last, **details)]
        found = {}
        for item, counts in loads:
            before = found.get(_name(item), (0, 0, 0))
            added = (counts["inserted"], counts["updated"], counts["deleted"])
            found[_name(item)] = tuple(map(sum, zip(before, added, strict=True)))
        return {name: counts for name, counts in found.items() if any(counts)}


def _name(item):
    return item["table"].rpartition(".")[2]
