import json
from dataclasses import replace

import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.endpoints import parse_url
from apps.engine.programs.catalog import Programs
from apps.engine.steps import copy
from tests.support.taps import ScriptedTap


class Loader(ScriptedTap):
    """Copies the stream `users` into the table `t`. It has no discovery unless `options` say so."""

    def __init__(self, folder, steps, target):
        super().__init__(folder)
        self.steps, self.target = steps, target
        self.options, self.settings = {"catalog_option": ""}, {}

    def prepare(self, **details):
        secrets = {"settings": json.dumps(self.settings)}
        self.steps.endpoints["tap"] = replace(parse_url("tap", "singer://tap-crm"), secrets=secrets)
        return self.steps.prepare(
            programs=Programs(taps={"tap-crm": self.declare(**self.options)}), **details
        )

    def make_spec(self, *, reading=None, to=None, **options):
        source = {"connection": "tap", "stream": "users", **(reading or {})}
        target = {"connection": self.target.name, "table": "t", "mode": "merge", **(to or {})}
        return CopySpec.model_validate(
            {"from": source, "to": target, "incremental": {"state": True}, **options}
        )

    def load(self, *messages, log="", then=0, end="\n", **options):
        self.will_send(*messages, log=log, then=then, end=end)
        job = self.prepare()
        self.result, counts = copy.run(self.make_spec(**options), job), job.monitor.counts
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        return counts

    def rows(self, columns="id, name"):
        return self.target.rows(f"SELECT {columns} FROM t ORDER BY id")

    @property
    def bookmark(self):
        """The bookmark that the last call resumed from."""
        given = self.was_given("state")
        return given and given["bookmarks"]["users"]["replication_key_value"]


@pytest.fixture
def tap(tmp_path, steps, sqlite):
    return Loader(tmp_path / "tap", steps, sqlite)
