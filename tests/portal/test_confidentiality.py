"""Passwords stay secret, and one tenant's work leaves nothing behind for the next."""

import re
from urllib.parse import quote

import psycopg
import pytest

from apps.connections.services import add_connection
from apps.permissions.members import command_line_member
from apps.permissions.models import AuditEvent
from apps.permissions.roles import save_role
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect
from tests.support.pages import client_for
from tests.support.running import read_log, start, wait_until_ended

NIGHTLY = """
    name: nightly
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: rows.csv}
          to: {connection: warehouse, table: rows, mode: append}
          max_error_percent: 50
      - id: pass-on
        copy:
          from: {connection: warehouse, table: rows}
          to: {connection: warehouse, table: seen, mode: append}
          incremental: {column: id}
"""


def read_everything(member, run):
    connection = member.tenant.connections.latest("pk")
    pages = ["", "runs/", f"runs/{run.pk}/", "connections/", f"connections/{connection.pk}/change/"]
    calls = [
        "runs/export.csv",
        "runs/export.json",
        *(f"runs/{run.pk}/{x}" for x in ("", "nodes/", "log/", "rejects/")),
    ]
    browser, api = client_for(member), make_client(member)
    responses = [browser.get(f"/t/{member.tenant.slug}/{page}") for page in pages]
    responses += [api.get(f"/api/v1/{call}") for call in calls]
    assert {response.status_code for response in responses} == {200}
    return "".join(response.getvalue().decode() for response in responses)


@pytest.mark.django_db(transaction=True)
def test_a_password_is_in_no_log_trace_page_or_export(acme, tenant_admin, postgres_url, worker):
    address = postgres_url.rpartition("@")[2]
    password = "$HOME/wind lass@7"
    with psycopg.connect(postgres_url, autocommit=True) as server:
        server.execute(f"CREATE ROLE dollar LOGIN PASSWORD '{password}'")
        # As a foreign server's error would, it quotes a URL that holds the password.
        told = f"cannot reach postgresql://dollar:{quote(password, safe='')}@far with {password}"
        server.execute(
            "CREATE FUNCTION dial() RETURNS int LANGUAGE plpgsql AS $f$ BEGIN "
            f"RAISE NOTICE USING MESSAGE = '{told}'; RAISE fdw_error USING MESSAGE = '{told}'; END $f$"
        )
        server.execute("GRANT CREATE ON SCHEMA public TO dollar")

    for name, secret, readable in (
        ("right", password, "cannot reach postgresql://dollar:"),
        ("wrong", f"{password}!", "password authentication failed"),
        ("empty", "", "no password supplied"),
    ):
        url = f"postgresql://dollar@{address}"
        add_connection(member=command_line_member(acme), name=name, url=url, password=secret)
        steps = f"[{{id: dial, sql: {{connection: {name}, run: SELECT dial()}}}}]"
        run = wait_until_ended(start(apply(acme, f"name: {name}\nsteps: {steps}")))

        assert readable in run.error
        assert readable in read_log(run)
        kept = f"{run.trace} {read_log(run)} {list(AuditEvent.objects.values())} {worker.output}"
        assert not re.search(r"wind.{1,3}lass|(\$|%24)HOME", kept + read_everything(tenant_admin, run))


@pytest.mark.django_db(transaction=True)
def test_one_worker_keeps_two_workflows_named_nightly_apart(tenant_admin, outsider, tmp_path, start_worker):
    runs, targets = {}, {}
    for member, mark, last in (tenant_admin, "anchovy", 900), (outsider, "grouper", 5):
        folder = tmp_path / member.tenant.slug
        folder.mkdir()
        (folder / "rows.csv").write_text(f"id,name\n1,{mark}\n{last},{mark}\nbad-{mark},{mark}\n")
        targets[mark] = Warehouse(tmp_path / f"{mark}.db")
        targets[mark].query("CREATE TABLE rows (id INTEGER, name TEXT)")
        connect(member.tenant, "inbox", f"file://{folder}")
        connect(member.tenant, "warehouse", f"sqlite:///{targets[mark].path}")
        runs[mark] = start(apply(member.tenant, NIGHTLY))

    start_worker("--concurrency", 1, "--spares", 0)

    for member, mark, last, other in (
        (tenant_admin, "anchovy", 900, "grouper"),
        (outsider, "grouper", 5, "anchovy"),
    ):
        run = wait_until_ended(runs[mark])
        assert targets[mark].query("SELECT id, name FROM seen") == [(1, mark), (last, mark)]
        assert run.workflow.watermarks.get().value == str(last)
        assert f"/{member.tenant_id}/{run.pk}/" in run.reject_parts.get().file.name
        shown = read_everything(member, run)
        assert f"bad-{mark}" in shown
        assert other not in shown
    assert len({node.worker for run in runs.values() for node in run.nodes.all()}) == 1
    identities = [set(run.workflow.table_uses.values_list("identity", flat=True)) for run in runs.values()]
    assert all(identities)
    assert set.isdisjoint(*identities)  # so neither waits for the other's locks


def test_a_form_keeps_no_choice_of_the_tenant_before(tenant_admin, outsider):
    cast = (tenant_admin, "anchovy", "grouper"), (outsider, "grouper", "anchovy")
    roles = {own: save_role(member=member, name=own, grants={}) for member, own, _ in cast}

    for member, own, other in cast * 2:
        client, site = client_for(member), f"/t/{member.tenant.slug}"
        for page in "connections/add/", f"members/{member.pk}/change/":
            text = client.get(f"{site}/{page}").text
            assert (own in text, other in text) == (True, False), page
        refused = client.post(f"{site}/members/{member.pk}/change/", {"role": roles[other].pk})
        assert "Select a valid choice" in refused.text
