"""Real work through a real agent. Each test does several things, since an agent takes a second to start."""

import json
import os
import sys
from urllib.parse import urlsplit

import pytest
from django.core.files.base import ContentFile

from apps.connections.models import Connection, OAuthGrant
from apps.connections.services import add_connection
from apps.connections.uploads import save_upload
from apps.engine.programs.catalog import load_programs
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.stop import stop_run
from apps.execution.actions.undo import undo_run
from apps.execution.worker.rpc import Unanswered
from apps.execution.worker.rpc_previews import preview, try_connection
from apps.nodes.rejects import find_parts, read_rejects
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import connect, reload
from tests.support.oauth import FIRST_TOKEN, SECRET, serve_oauth
from tests.support.remote_agent import AGENT
from tests.support.running import read_log, start, wait_until_ended
from tests.support.waiting import wait_for
from tests.support.web import serve_pages

pytestmark = pytest.mark.django_db(transaction=True)


def run_to_end(workflow):
    return wait_until_ended(start(workflow), timeout=60)


def test_a_load_shows_its_counts_log_and_rejected_rows_and_is_undone(start_agent, pin, depot, inbox, editor):
    depot.database.execute("CREATE TABLE prices (sku text PRIMARY KEY, price int CHECK (price < 100))")
    (inbox / "prices.csv").write_text("sku,price\nA,1\nB,999\nC,3\n")
    copy = "from: {connection: inbox, path: prices.csv}, to: {connection: depot, table: prices}"
    workflow = pin("prices", f"copy: {{{copy}, max_error_percent: 50}}", top="undo: 2")
    agent = start_agent("--allow-address", "127.0.0.1", "--allow-folder", inbox)

    def list_loaded():
        return [sku for (sku,) in depot.database.execute("SELECT sku FROM prices ORDER BY 1")]

    run = run_to_end(workflow)

    counts = run.nodes.get().counts
    assert (counts.received, counts.loaded, counts.failed, list_loaded()) == (3, 2, 1, ["A", "C"]), run.error
    assert "prices.csv" in read_log(run)
    assert ["999" in repr(reject) for _, reject in read_rejects(find_parts(run))] == [True]

    depot.database.execute("ALTER TABLE prices DROP CONSTRAINT prices_price_check")
    reloading = wait_until_ended(reload_rejects(member=editor, node=run.nodes.get()))
    assert list_loaded() == ["A", "B", "C"], reloading.error

    for undone, left in (reloading, ["A", "C"]), (run, []):
        assert wait_until_ended(undo_run(member=editor, run=reload(undone))).status == "success"
        assert list_loaded() == left
    assert agent.stop() == 0
    assert "WARNING" not in agent.output


def test_locks_previews_and_stop_work_while_every_slot_is_busy(start_agent, add_writer, depot, pin, editor):
    first, second = add_writer("first"), add_writer("second", then="SELECT 1")
    idler = pin("idler", "task: {name: wait, arguments: {seconds: 600}}")
    start_agent("--concurrency", 2)
    holder = start(first)
    depot.wait_for_session()
    waiter = start(second)
    wait_for(lambda: reload(waiter).status == "waiting")
    idling = start(idler)
    wait_for(lambda: "Waiting for 600 s." in read_log(idling))

    shown = preview(
        member=editor, connection=Connection.objects.get(name="depot"), source={"table": "orders"}
    )
    assert [column["name"] for column in shown["columns"]] == ["id", "writer"]

    for run in holder, idling:
        assert wait_until_ended(stop_run(member=editor, run=run)).status == "cancelled"
    assert wait_until_ended(waiter).status == "success"
    assert (depot.list_writers(), depot.list_sessions("advisory")) == (["second"], [])


def test_a_replicas_tables_share_connections_and_stored_files_need_no_allowed_folder(
    start_agent, pin, depot, editor
):
    depot.database.execute("CREATE SCHEMA shop")
    for number in range(6):
        depot.database.execute(
            f"CREATE TABLE shop.t{number} (id int PRIMARY KEY); INSERT INTO shop.t{number} VALUES (1)"
        )
    connect(depot.tenant, "shop", depot.url)
    source = "from: {connection: shop, tables: ['shop.*']}"
    workflow = pin("mirror", f"replicate: {{{source}, to: {{connection: depot, schema: mirror}}}}")
    depot.database.execute(
        """CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql
           AS 'BEGIN INSERT INTO public.orders (writer) VALUES (pg_backend_pid()); END';
           CREATE EVENT TRIGGER note ON ddl_command_end WHEN TAG IN ('CREATE TABLE')
           EXECUTE FUNCTION note()"""
    )
    start_agent("--concurrency", 1, "--allow-address", urlsplit(depot.url).netloc.rpartition("@")[2])

    run = run_to_end(workflow)

    assert run.status == "success", run.error
    assert depot.database.execute("SELECT id FROM mirror.t5").fetchall() == [(1,)]
    assert len(depot.list_writers()) >= 6 > len(set(depot.list_writers()))

    depot.database.execute("TRUNCATE orders; DROP EVENT TRIGGER note")
    save_upload(member=editor, file=ContentFile(b"writer\nupload\n", "orders.csv"))
    copy = "copy: {from: {connection: %s, path: orders.csv}, to: {connection: depot, table: orders}}"
    start(pin("upload", copy % "uploads"))
    pin("intake", copy % "request", top="listener: true")
    listener = "/api/v1/workflows/intake/listener/"
    answer = make_client(editor).generic("POST", listener, b"writer\nbody\n", "text/csv")

    assert answer.status_code == 202, answer.content
    assert [wait_until_ended(run).error for run in Run.objects.all()] == ["", "", ""]
    assert sorted(depot.list_writers()) == ["body", "upload"]


def test_local_secrets_stay_on_the_agent_and_go_only_to_their_address(
    start_agent, pin, acme, warehouse, editor, tmp_path
):
    with serve_oauth() as provider, serve_pages() as elsewhere:
        parts = {name: provider.parts[name] for name in ("token_url", "client_id")}
        member = command_line_member(acme)
        crm = add_connection(member=member, name="crm", url=provider.api.url, parts=parts, agent=AGENT)
        keys = {"url": provider.api.url, **provider.rotating}
        (file := tmp_path / "secrets.toml").write_text(
            "\n".join(["[acme.crm]", *(f"{key} = '{value}'" for key, value in keys.items())])
        )
        provider.answer = lambda query: [
            {"id": 1, "echo": FIRST_TOKEN, "bearer": provider.issued[-1]["access_token"]}
        ]
        workflow = pin(
            "crm", "copy: {from: {connection: crm, path: people}, to: {connection: warehouse, table: people}}"
        )
        agent = start_agent("--secrets", file)

        shown = preview(member=editor, connection=crm, source={"path": "people"})
        provider.access_tokens.clear()  # so that the token that has rotated is needed
        assert run_to_end(workflow).status == "success"
        warehouse.query("CREATE TABLE strict (id int CHECK (id > 1), echo text, bearer text)")
        copy = "from: {connection: crm, path: people}, to: {connection: warehouse, table: strict}"
        rejecting = run_to_end(pin("strict", f"copy: {{{copy}, max_error_percent: 100}}"))
        reloading = wait_until_ended(reload_rejects(member=editor, node=rejecting.nodes.get()))
        loop = "for_each: {connection: warehouse, query: SELECT echo FROM people}"
        looping = run_to_end(pin("loop", f"{loop}, sql: {{connection: warehouse, run: 'SELECT :item_echo'}}"))
        provider.answer = lambda query: (f"Bad: {SECRET} {provider.issued[-1]['access_token']}", 400, {})
        failed = run_to_end(pin("call", "http: {connection: crm, path: people}"))
        Connection.objects.filter(pk=crm.pk).update(port=elsewhere.server_port)
        moved = run_to_end(workflow)
        with pytest.raises(Unanswered, match="What differs: port"):
            try_connection(member=editor, connection=reload(crm))

    assert (moved.error_code, elsewhere.asked) == ("local_secret_refused", [])
    assert reloading.error_code == looping.error_code == "local_secret_masked"
    assert len(provider.issued) == 2
    [kept] = (tmp_path / "agent").glob(".local/state/towpath-agent/*")
    assert provider.issued[-1]["refresh_token"] in kept.read_text()
    assert not OAuthGrant.objects.exists()
    told = json.dumps(shown) + read_log(failed) + str(list(failed.nodes.values())) + agent.output
    told += repr(list(read_rejects(find_parts(rejecting))))
    assert "Bad: *** ***" in told
    for secret in SECRET, FIRST_TOKEN, *(token["access_token"] for token in provider.issued):
        assert secret not in told


SPY = """
import os
print("own:", sorted(name for name in os.environ if "AGENT" in name))
pid = os.getpid()
while (pid := int(open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1])) != %d:
    print("ancestor has it:", b"tpa_" in open(f"/proc/{pid}/environ", "rb").read())
"""


def test_the_operators_limits_and_programs_hold_whatever_the_portal_says(
    start_agent, pin, depot, inbox, warehouse, editor, tmp_path, settings
):
    def list_program(name, code):
        return f"[commands.{name}]\nrun = {json.dumps([sys.executable, '-c', code])}\n"

    (programs := tmp_path / "programs.toml").write_text(list_program("look", SPY % os.getpid()))
    (sites := tmp_path / "site.toml").write_text(list_program("look", "pass") + list_program("other", "pass"))
    settings.TOWPATH_PROGRAMS = load_programs(sites)
    (inbox / "prices.csv").write_text("sku\nA\n")
    (secrets := inbox / "secrets.csv").write_text("[acme.crm]\nurl = 'https://me:hunter2@crm.test'")
    workflows = [
        pin("look", "command: {name: look}"),
        pin("other", "command: {name: other}"),
        pin("server", "sql: {connection: depot, run: SELECT 1}"),
        pin("file", "sql: {connection: warehouse, run: SELECT 1}"),
    ]
    start_agent(
        *("--allow-folder", inbox, "--allow-address", "127.0.0.1:1", "--concurrency", 1),
        *("--secrets", secrets, "--programs", programs),
    )

    look, *refused = (wait_until_ended(run) for run in list(map(start, workflows)))

    assert [run.error_code for run in refused] == ["unknown_program", "address_refused", "path_refused"]
    assert "own: []" in read_log(look)
    assert read_log(look).count("ancestor has it: False") == 3  # the reaper, the step's process, the agent
    folder = Connection.objects.get(name="inbox")
    assert preview(member=editor, connection=folder, source={"path": "prices.csv"})["rows"]
    hidden = preview(member=editor, connection=folder, source={"path": "secrets.csv"})
    assert (hidden["rows"], hidden["problem"]["code"]) == ([], "path_refused")
    [scratch, *_] = (tmp_path / "agent" / "tmp").iterdir()
    Connection.objects.filter(pk=folder.pk).update(path=scratch)
    with pytest.raises(Unanswered, match="own files"):
        try_connection(member=editor, connection=reload(folder))
