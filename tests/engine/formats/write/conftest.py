import pytest

from apps.engine.definition.copy import CopySpec
from apps.engine.steps import copy
from tests.engine.conftest import trust


@pytest.fixture
def outbox(request, steps, tmp_path):
    if (system := getattr(request, "param", "folder")) != "folder":
        folder, steps.endpoints["outbox"] = request.getfixturevalue(f"{system}_server").make_folder("outbox")
        return folder
    (tmp_path / "outbox").mkdir()
    steps.endpoints["outbox"] = trust("outbox", f"file://{tmp_path}/outbox")
    return tmp_path / "outbox"


@pytest.fixture
def export(steps, outbox):
    """Copy a source, or the text of a file in the inbox, to a file in the outbox."""

    def run(source, path, mode="append", *, name="in.csv", job=None, **options):
        if isinstance(source, str):
            (steps.inbox / name).write_text(source)
            source = {"connection": "inbox", "path": name}
        target = {"connection": "outbox", "path": path, "mode": mode}
        job = job or steps.prepare()
        copy.run(CopySpec.model_validate({"from": source, "to": target, **options}), job)
        counts = job.monitor.counts
        assert counts.received == counts.loaded + counts.skipped + counts.failed
        return counts

    return run
