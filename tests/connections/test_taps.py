"""Singer taps through the portal: their connections, the wizard, and what can be done with their runs."""

import json
import os
import signal
from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import yaml
from click.testing import CliRunner

from apps.connections import services
from apps.connections.endpoints import load_endpoints
from apps.connections.models import Connection, OAuthGrant
from apps.connections.token_store import TokenStore, delete_unused_tokens
from apps.core.errors import Invalid, Refused
from apps.engine.connectors import connect as open_connector
from apps.engine.errors import Stopped
from apps.engine.monitor import Monitor
from apps.engine.programs.catalog import Programs, Tap
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import explain_nothing_to_verify
from apps.execution.worker.rpc_previews import try_connection
from apps.ops.cli import main
from apps.permissions.members import command_line_member
from apps.workflows.keep_or_reset import Unanswered
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import read_log, run_now, work_off
from tests.support.taps import ON_SDK, ScriptedTap, record, schema, state

RULES = {"token": {"required": True}, "host": {"type": "host"}, "start": {}}
USERS = """
    name: users
    undo: 2
    steps:
      - id: load
        copy:
          from: {connection: crm, stream: users}
          to: {connection: warehouse, table: users, mode: merge}
          incremental: {state: true}
          max_error_percent: 50
      - id: tidy
        sql: {connection: warehouse, run: SELECT 1}
"""


@pytest.fixture
def tap(tmp_path, settings):
    tap = ScriptedTap(tmp_path / "tap")
    settings.TOWPATH_PROGRAMS = Programs(taps={"tap-crm": tap.declare(settings=RULES, tenants=["acme"])})
    return tap


def add(member, name="crm", url="singer://tap-crm", **settings):
    return services.add_connection(
        member=member, name=name, url=url, parts={"settings": json.dumps(settings)}
    )


def test_a_tap_built_on_the_sdk_is_loaded_and_resumed(
    transactional_db, acme, postgres_url, settings, tmp_path
):
    def sell(*orders):
        line = '{"id": %d, "total": %s, "updated_at": "2024-03-%02dT00:00:00Z", "skus": ["a", "b"]}\n'
        file.write_text("".join(line % order for order in orders))

    file = tmp_path / "orders.jsonl"
    shop = Tap.model_validate({"run": ON_SDK, "settings": {"api_key": {}, "file": {"type": "path"}}})
    settings.TOWPATH_PROGRAMS = Programs(taps={"tap-shop": shop})
    add(command_line_member(acme), "shop", "singer://tap-shop", api_key="hunter2", file=str(file))
    connect(acme, "warehouse", postgres_url)
    source = USERS.replace("crm, stream: users", "shop, stream: orders").replace("users", "orders")
    orders, lines = apply(acme, source), apply(acme, source.replace("orders", "lines"))

    sell((1, "12345678901234567.89", 1), (2, "5", 2))
    first = run_now(orders)
    sell((1, "12345678901234567.89", 1), (2, "5", 2), (3, "0.10", 3))
    second = run_now(orders)

    assert (first.loaded, second.received, second.loaded) == (2, 2, 1)
    assert orders.watermarks.get().value == "2024-03-03T00:00:00Z"
    assert "Signing in with ***" in read_log(first) and "hunter2" not in read_log(first)
    assert run_now(lines).loaded == 6
    with psycopg.connect(postgres_url) as database:
        totals = [total for (total,) in database.execute("SELECT total FROM orders ORDER BY id")]
    assert totals == [Decimal("12345678901234567.89"), 5, Decimal("0.10")]


def test_runs_have_no_work_and_can_be_undone_reset_and_repaired(
    transactional_db, answered, tap, acme, editor, warehouse
):
    def load(*messages):
        tap.will_send(schema(), *messages)
        run = run_now(users)
        return run, tap.was_given("state")

    add(editor, token="hunter2")
    users = apply(acme, USERS)
    load(record(1), state(1))
    second, _ = load(record(1), record(2), state(2))
    assert load(record(2), state(2))[0].status == "no_work"

    undo_run(member=editor, run=second)
    work_off()
    assert (warehouse.query("SELECT id FROM users"), users.watermarks.get().value) == ([(1,)], "1")
    assert load(record(2), state(2))[1] == state(1)["value"]

    reset_workflow(member=editor, workflow=users)
    work_off()
    warehouse.query(
        "CREATE TRIGGER no BEFORE INSERT ON users WHEN new.id = 3 BEGIN SELECT RAISE(ABORT, 'no'); END"
    )
    partial, given = load(record(1), record(3, "c"), state(3))
    assert (given, partial.failed) == (None, 1)
    warehouse.query("DROP TRIGGER no")
    again = reload_rejects(member=editor, node=partial.nodes.get(path="load"))
    work_off()
    assert (reload(again).loaded, users.watermarks.get().value) == (1, "3")

    assert "It reads a Singer tap" in explain_nothing_to_verify(users)
    with pytest.raises(Unanswered):
        apply(acme, USERS.replace("stream: users", "stream: people"))


def test_a_failed_run_keeps_no_state_but_the_token_that_its_tap_renewed(
    transactional_db, tap, acme, editor, warehouse, settings
):
    declared = tap.declare(settings=RULES, renews=["token"], catalog_option="")
    settings.TOWPATH_PROGRAMS = Programs(taps={"tap-crm": declared})
    add(editor, token="first")
    users = apply(acme, USERS)
    tap.will_send(schema(), record(1), state(1), rewrite={"token": "second"}, then=1)
    assert (run_now(users).status, users.watermarks.count()) == ("failed", 0)

    tap.will_send(schema(), record(1), state(1))
    assert (run_now(users).loaded, tap.was_given("config")) == (1, {"token": "second"})


def test_a_renewed_token_is_stored_while_the_tap_runs(
    transactional_db, tap, acme, editor, warehouse, settings, monkeypatch
):
    def end_turn(self, connection, grant, turn, tokens):
        store(self, connection, grant, turn, tokens)
        if tokens and "second" in tokens.refresh_token and OAuthGrant.objects.get().holder:
            os.kill(tap.calls[0]["pid"], signal.SIGKILL)

    store = TokenStore.end_turn
    monkeypatch.setattr(TokenStore, "end_turn", end_turn)
    declared = tap.declare(settings=RULES, renews=["token"], catalog_option="")
    settings.TOWPATH_PROGRAMS = Programs(taps={"tap-crm": declared})
    add(editor, token="first")
    users = apply(acme, USERS.replace("- id: load", "- id: load\n        timeout: 30s"))
    tap.will_send(schema(), record(1), state(1), rewrite={"token": "second"}, then="wait")

    assert "was killed" in run_now(users).error
    assert (OAuthGrant.objects.get().holder, users.watermarks.count()) == ("", 0)


def test_a_timeout_ends_the_tap_and_keeps_no_state(transactional_db, tap, acme, editor, warehouse):
    add(editor, token="first")
    users = apply(acme, USERS.replace("- id: load", "- id: load\n        timeout: 1s"))
    tap.will_send(schema(), record(1), state(1), then="wait")

    assert (run_now(users).error_code, users.watermarks.count()) == ("timeout", 0)
    assert not any(Path(f"/proc/{call['pid']}").exists() for call in tap.calls)


def test_the_wizard_adds_a_tap_and_suggests_a_merge_from_its_state(answered, tap, editor, warehouse):
    client = client_for(editor)
    tap.will_send(schema(), record(1, "Ada"))
    form = {"name": "crm", "scheme": "singer", "database": "tap-crm", "settings": '{"token": "hunter2"}'}
    assert "Which streams of crm" in client.post("/t/acme/new/connection/", form, follow=True).text
    assert ">Ada<" in client.post("/t/acme/new/choose/", {"search": "", "chosen": "users"}, follow=True).text
    client.post("/t/acme/new/preview/", {"go": "next"})
    client.post("/t/acme/new/load/", {"go": "next", "connection": "warehouse"})

    [step] = yaml.safe_load(client.get("/t/acme/new/review/").context["definition"])["steps"]
    assert step["copy"]["from"] == {"connection": "crm", "stream": "users"}
    assert (step["copy"]["to"]["mode"], step["copy"]["incremental"]) == ("merge", {"state": True})
    page = client.get(f"/t/acme/connections/{Connection.objects.get(name='crm').pk}/change/")
    assert page.status_code == 200 and "hunter2" not in page.text


def test_settings_come_by_the_api_the_command_line_and_provisioning(answered, tap, editor, tmp_path):
    api, file = make_client(editor), tmp_path / "crm.json"
    body = {"name": "a", "url": "singer://tap-crm", "parts": {"settings": '{"token": "hunter2"}'}}
    assert "hunter2" not in api.post("/api/v1/connections/", body).text
    assert api.post("/api/v1/connections/a/test/").json()["answer"] == "The Singer tap tap-crm, with 1 stream"
    assert (
        api.post("/api/v1/connections/a/preview/", {"stream": "x"}).json()["problem"]["code"]
        == "unknown_stream"
    )

    file.write_text('{\r\n  "token": "hunter2"\r\n}\r\n', encoding="utf-8-sig")
    site = {
        "tenants": {"acme": {"connections": {"c": {"url": "singer://tap-crm", "settings_file": "crm.json"}}}}
    }
    (tmp_path / "site.yaml").write_text(json.dumps(site))
    for command in (
        f"connection add b singer://tap-crm --tenant acme --part settings={file}",
        f"provision {tmp_path}/site.yaml",
    ):
        result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        assert result.exit_code == 0 and "hunter2" not in result.output, result.output
    stored = load_endpoints(editor.tenant_id, "abc").values()
    assert [json.loads(one.secrets["settings"]) for one in stored] == [{"token": "hunter2"}] * 3


def test_a_tenant_gets_only_the_taps_and_addresses_that_the_site_gave_it(
    tap, acme, editor, outsider, warehouse
):
    with pytest.raises(Invalid, match="There is no tap named tap-crm"):
        add(outsider, token="x")
    with pytest.raises(Invalid, match="takes only the name"):
        add(editor, url="singer://me:hunter2@tap-crm")

    trusted = add(command_line_member(acme), token="x", host="127.0.0.1")
    change = {"member": editor, "connection": trusted, "url": "singer://tap-crm"}
    assert services.change_connection(**change, description="CRM").is_trusted
    with pytest.raises(Invalid, match="private address"):
        services.change_connection(**change, parts={"settings": '{"token": "x", "host": "127.0.0.2"}'})
    with pytest.raises(Invalid, match="no password"):
        services.change_connection(**change, password="hunter2", parts={"settings": '{"token": "x"}'})
    with pytest.raises(Invalid, match="cannot be read with `stream`"):
        apply(acme, USERS.replace("connection: crm", "connection: warehouse"))


def test_a_token_that_the_tap_renews_is_kept_and_used_by_one_run_at_a_time(answered, tap, editor, settings):
    settings.TOWPATH_PROGRAMS = Programs(taps={"tap-crm": tap.declare(settings=RULES, renews=["token"])})
    crm = add(editor, token="first")
    tap.catalog = "It fails after it has spent the token."
    tap.will_send(rewrite={"token": "second"})
    with pytest.raises(Refused, match="no catalog"):
        try_connection(member=editor, connection=crm)

    edited = {"settings": '{"token": "first", "start": "2024"}'}
    services.change_connection(member=editor, connection=crm, url=crm.display_url, parts=edited)
    grant = OAuthGrant.objects.get()
    OAuthGrant.objects.update(held_until=grant.held_until - timedelta(days=400))
    delete_unused_tokens(editor.tenant_id)
    with pytest.raises(Refused, match="no catalog"):
        try_connection(member=editor, connection=reload(crm))
    assert tap.was_given("config") == {"token": "second", "start": "2024"}

    monitor, store = Monitor(), TokenStore(editor.tenant_id, ["crm"])
    monitor.secret_store, monitor.programs = store, settings.TOWPATH_PROGRAMS
    assert store.take_turn("crm", grant.digest, "0" * 32)
    monitor.stop()
    with (
        pytest.raises(Stopped),
        open_connector(load_endpoints(editor.tenant_id, ["crm"])["crm"], monitor) as source,
    ):
        source.describe()
    assert monitor.messages[0].text.startswith("Waiting for another run")
