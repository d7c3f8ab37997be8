"""Loading and verifying one table `t` in the engine alone."""

from apps.engine.definition.copy import CopySpec
from apps.engine.job import Job
from apps.engine.steps import copy, verify
from apps.engine.verify.report import PROBLEMS
from tests.support.replicas import Mirror


class Verified:
    """A copy of table `t` in one of the modes merge, replace or replicate. `found` is the last report."""

    def __init__(self, steps, source, target, mode="replicate", reading=None, writing=None, **options):
        self.steps, self.source, self.target, self.spec = steps, source, target, None
        if mode == "replicate":
            self.mirror = Mirror(steps, source, target, reading, writing, **options)
        else:
            origin = {"connection": source.name, **(reading or {"table": "t"})}
            destination = {"connection": target.name, "table": "t", "mode": mode, **(writing or {})}
            self.spec = CopySpec.model_validate({"from": origin, "to": destination, **options})

    def _run(self, module, **details):
        if self.spec:
            self.job = Job(self.steps.endpoints, **{"stream": "acme/orders/t", **details})
            return module.run(self.spec, self.job)
        self.mirror.run_table("t", module, **details)
        self.job = self.mirror.jobs["t"]
        return self.mirror.results["t"]

    def load(self, **details):
        self._run(copy, **details)
        return self

    def verify(self, **details):
        """Return the counts that are not zero."""
        self.found = self._run(verify, **details).outputs["verification"]
        return {problem: self.found[problem] for problem in PROBLEMS if self.found[problem]}

    @property
    def notes(self):
        return " ".join(self.found["notes"])

    def list_keys(self, problem):
        samples = self.found["samples"]
        return sorted(int(one["key"]["id"]) for one in samples if one["problem"] == problem)


def fill(store, rows, definition="id int PRIMARY KEY, v text, n int"):
    values = ", ".join(f"({row}, 'v{row}', {row})" for row in range(1, rows + 1))
    store.run(f"CREATE TABLE t ({definition}); INSERT INTO t VALUES {values}")
