"""No path, link, statement or formula leads to the portal's files or another tenant's."""

import sysconfig
from pathlib import Path

import pytest
from django.core.files.base import ContentFile

from apps.connections.endpoints import load_endpoints, locate_site_database
from apps.connections.models import Allowance, Connection
from apps.connections.services import add_connection, change_connection
from apps.connections.uploads import save_upload
from apps.core.errors import Invalid
from apps.engine import guard
from apps.engine.errors import StepError
from apps.execution.worker import queue, rpc
from tests.support.api import make_client
from tests.support.cast import connect


def load(path, connection="ours", **more):
    target = {"connection": "db", "table": "found", "mode": "replace"}
    return {"copy": {"from": {"connection": connection, "path": path}, "to": target, **more}}


def fetch(path, connection="ours"):
    target = {"connection": "ours", "path": "found/"}
    return {"file": {"operation": "copy", "connection": connection, "path": path, "to": target}}


def test_the_editors_own_files_do_load(server, attempt):
    (server.ours / "a.csv").write_text("key\nmine\n")
    (server.ours / "b.csv").hardlink_to(server.ours / "a.csv")

    assert attempt(load("b.csv"), fetch("*.csv")) == "success"


def test_a_connection_leads_only_into_an_allowed_folder(server, editor):
    (server.ours / "planted").symlink_to(server.theirs)

    for folder in server.theirs, server.private, f"{server.ours}/%2E%2E/theirs", server.ours / "planted":
        for url in f"file://{folder}", f"sqlite:///{folder}/data.db":
            with pytest.raises(Invalid, match="outside the folders"):
                add_connection(member=editor, name="more", url=url)


def test_a_trusted_connection_loses_its_trust_when_an_editor_points_it_elsewhere(server, acme, editor):
    given = connect(acme, "given", f"file://{server.root}/given")

    with pytest.raises(Invalid, match="outside the folders"):
        change_connection(member=editor, connection=given, url=f"file://{server.theirs}")
    change_connection(member=editor, connection=given, url=f"file://{server.ours}")

    assert not Connection.objects.get(name="given").is_trusted


def test_no_path_or_link_leaves_the_folder(server, attempt):
    (server.ours / "planted.csv").symlink_to(server.theirs / "keys.csv")
    (server.ours / "planted").symlink_to(server.theirs)

    for path in "../theirs/keys.csv", f"{server.theirs}/keys.csv", "planted.csv", "planted/keys.csv":
        assert attempt(load(path)) == attempt(fetch(path)) == "path_refused", path
    assert attempt(load("**/../theirs/*")) in ("bad_path", "path_refused")
    assert attempt(load("theirs", connection="theirs")).startswith(("not saved", "connection_missing"))


def test_a_wildcard_does_not_tell_the_names_behind_a_link(server, attempt):
    (server.ours / "planted").symlink_to(server.theirs)

    assert attempt(load("*/h*.csv")) == attempt(load("*/nothing*.csv")) == "missing_file"


def test_a_hard_link_to_the_portals_files_is_refused(server, editor, attempt):
    (server.ours / "planted.csv").hardlink_to(server.private / "keys.csv")
    (server.ours / "planted.db").hardlink_to(server.private / "data.db")

    assert attempt(load("planted.csv")) == attempt(fetch("planted.db")) == "path_refused"
    with pytest.raises(Invalid, match="own files"):
        add_connection(member=editor, name="more", url=f"sqlite:///{server.ours}/planted.db")


def test_a_folder_around_the_private_one_does_not_open_it(server, acme, attempt):
    connect(acme, "around", f"file://{server.root}")

    assert attempt(load("private/keys.csv", "around")) == "path_refused"
    assert attempt(fetch("private/data.db", "around")) == "path_refused"
    assert attempt(fetch("p*/*", "around")) == "missing_file"
    move = {"operation": "move", "connection": "around", "path": "private", "to": "ours/moved"}
    assert attempt({"file": move}) == "path_refused"


def test_the_guard_keeps_the_real_keys_database_and_code_from_any_folder(acme, settings):
    connect(acme, "all", "file:///")
    endpoint, private = load_endpoints(acme.pk, ["all"])["all"], settings.TOWPATH_PRIVATE
    own = [private / name for name in ("towpath.sqlite3", "secret_key", "encryption_keys", "files/any")]

    for path in *own, "/proc/self/environ", guard.__file__, Path(sysconfig.get_path("purelib"), "new.pth"):
        with pytest.raises(StepError, match="own files"):
            guard.resolve_inside(endpoint, str(path).lstrip("/"))


def test_a_folder_around_the_site_does_not_open_another_tenants_database(acme, globex, editor, settings):
    Allowance.objects.create(tenant=acme, kind="folder", value=str(settings.TOWPATH_HOME))

    add_connection(member=editor, name="own", url=f"sqlite:///{locate_site_database(acme.pk)}")
    with pytest.raises(Invalid, match="other tenants"):
        add_connection(member=editor, name="more", url=f"sqlite:///{locate_site_database(globex.pk)}")


def test_a_preview_shows_no_more_than_a_run_could_read(server, editor, outsider, monkeypatch):
    monkeypatch.setattr(queue, "wake_for_request", rpc.answer_next_request)
    (server.ours / "planted").symlink_to(server.theirs)
    (server.ours / "planted.csv").symlink_to(server.theirs / "keys.csv")
    (server.ours / "hard.csv").hardlink_to(server.private / "keys.csv")
    theirs = save_upload(member=outsider, file=ContentFile(f"key\n{server.secret}\n".encode(), "keys.csv"))
    save_upload(member=editor, file=ContentFile(b"key\nmine\n", "a.csv"))
    client = make_client(editor)

    def preview(connection, path):
        return client.post(f"/api/v1/connections/{connection}/preview/", {"path": path}).text

    assert "mine" in preview("uploads", "a.csv")
    for path in "keys.csv", f"../../{theirs.stored_as}":
        assert server.secret not in preview("uploads", path), path
    for path in "../theirs/keys.csv", "planted.csv", "hard.csv", "planted/keys.csv", "*/*.csv":
        assert server.secret not in preview("ours", path), path
    assert server.secret not in client.get("/api/v1/connections/ours/tables/").text
    with pytest.raises(Invalid):
        add_connection(member=editor, name="more", url=f"uploads://{outsider.tenant_id}")


def test_a_withdrawn_folder_is_closed_at_once(server, attempt):
    (server.ours / "a.csv").write_text("key\nmine\n")
    Allowance.objects.all().delete()

    assert attempt(load("a.csv")) == "path_refused"


def test_sql_opens_no_other_file(server, attempt):
    def run(sql):
        return attempt({"sql": {"connection": "db", "run": sql, "transaction": False}})

    assert run("CREATE TABLE mine (key)") == "success"
    for sql in (
        f"ATTACH '{server.private}/data.db' AS p; INSERT INTO mine SELECT key FROM p.keys",
        f"ATTACH '{server.theirs}/' || 'data.db' AS p; INSERT INTO mine SELECT key FROM p.keys",
        f"VACUUM INTO '{server.theirs}/new.db'",
        f"PRAGMA temp_store_directory = '{server.theirs}'",
    ):
        assert run(sql) != "success", sql
    assert not (server.theirs / "new.db").exists()


def test_no_expression_or_placeholder_reaches_the_server(server, attempt, monkeypatch):
    monkeypatch.setenv("KEY", server.secret)
    (server.ours / "a.csv").write_text("key\nmine\n")

    assert attempt(load("a.csv", compute={"x": "upper(key)"}, constants={"y": "{{ run.id }}"})) == "success"
    for expression in (
        f"(SELECT content FROM read_text('{server.private}/keys.csv'))",
        f"(SELECT key FROM '{server.theirs}/keys.csv')",
        "getenv('KEY')",
        "current_setting('temp_directory')",
    ):
        assert attempt(load("a.csv", compute={"x": expression})).startswith("not saved"), expression
    for formula in "run.__class__", "__import__('os').environ", "env.KEY", "connections.db.password":
        assert attempt(load("a.csv", constants={"x": f"{{{{ {formula} }}}}"})) != "success", formula
    assert attempt(load("{{ '..' }}/theirs/keys.csv")) == "bad_placeholder"
