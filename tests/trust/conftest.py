"""An editor who tries things, and what they must never come to see."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest

from apps.connections.services import add_allowance, add_connection
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import client_for
from tests.support.running import work_off

SECRET = "hush-4f9a"


@pytest.fixture
def server(transactional_db, acme, globex, editor, tmp_path, settings):
    """A disk with the portal's files, globex's, and `ours`, which acme may use and has as a connection."""
    disk = SimpleNamespace(root=tmp_path, secret=SECRET)
    for name in "private", "theirs", "ours":
        setattr(disk, name, tmp_path / name)
        (tmp_path / name).mkdir()
    for folder in disk.private, disk.theirs:
        for name in "keys.csv", f"{SECRET}.csv":
            (folder / name).write_text(f"key\n{SECRET}\n")
        with closing(sqlite3.connect(folder / "data.db")) as database:
            database.execute(f"CREATE TABLE keys AS SELECT '{SECRET}' AS key")
    settings.TOWPATH_PRIVATE_PATHS = [*settings.TOWPATH_PRIVATE_PATHS, disk.private]
    connect(globex, "theirs", f"file://{disk.theirs}")
    add_allowance(member=command_line_member(acme), kind="folder", value=str(disk.ours))
    add_connection(member=editor, name="ours", url=f"file://{disk.ours}")
    add_connection(member=editor, name="db", url=f"sqlite:///{disk.ours}/own.db")
    return disk


@pytest.fixture
def attempt(server, editor):
    """Save and run steps as the editor, and check all that they can then read. Return the error code."""
    api, pages = make_client(editor), client_for(editor)

    def run(*steps):
        numbered = [{"id": f"step{number}", **step} for number, step in enumerate(steps)]
        answer = api.post(
            "/api/v1/workflows/", {"definition": json.dumps({"name": "try", "steps": numbered})}
        )
        assert SECRET not in answer.text
        if answer.status_code >= 400:
            return f"not saved: {answer.json()['detail']}"
        number = api.post("/api/v1/workflows/try/run/").json()["id"]
        work_off()
        seen = [
            api.get(f"/api/v1/runs/{number}/{part}") for part in ("", "nodes/", "log/", "rejects/", "files/")
        ]
        for response in [*seen, pages.get(f"/t/acme/runs/{number}/trace/")]:
            assert response.status_code == 200
            assert SECRET not in response.text
        for file in server.ours.rglob("*"):
            if file.is_file() and not file.name.startswith("planted"):
                assert SECRET.encode() not in file.read_bytes(), file
        ended = Run.objects.get(pk=number)
        return ended.error_code or ended.status

    return run
