from contextlib import suppress

import pytest

from apps.engine import guard
from apps.engine.connectors import connect
from apps.engine.errors import StepError

ACTIONS = {
    "read": lambda store: store.open("in/a.csv").read(),
    "look": lambda store: store.stat("in/a.csv"),
    "put": lambda store: store.put_if_absent("in/new.csv", b"new"),
    "take": lambda store: store.move_if_absent("in/a.csv", "taken.csv"),
    "replace": lambda store: store.move("b.csv", "in/a.csv"),
    "remove": lambda store: store.remove("in/a.csv"),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_a_link_swapped_in_after_the_check_leads_nowhere(steps, outbox, tmp_path, monkeypatch, action):
    for folder in (outbox / "in", outside := tmp_path / "outside"):
        folder.mkdir()
        (folder / "a.csv").write_text("private")
    (outbox / "b.csv").write_text("ours")
    check = guard.resolve_inside

    def check_then_swap(endpoint, name):
        path = check(endpoint, name)
        if name.startswith("in/"):
            (outbox / "in").rename(outbox / "gone")
            (outbox / "in").symlink_to(outside)
        return path

    monkeypatch.setattr(guard, "resolve_inside", check_then_swap)
    with connect(steps.endpoints["outbox"]) as store, suppress(OSError, StepError):
        assert ACTIONS[action](store) is None

    assert (outbox / "in").is_symlink()
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"a.csv": "private"}
