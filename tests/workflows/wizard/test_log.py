"""Test connection and the wizard, for a source whose log is to be followed."""

import psycopg
import pytest
import yaml
from click.testing import CliRunner
from playwright.sync_api import expect

from apps.connections.models import Allowance
from apps.engine.cdc.log import Requirement
from apps.engine.cdc.readiness import write_script
from apps.ops.cli import main
from apps.workflows.models import Workflow
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import client_for, sign_in
from tests.support.running import work_off
from tests.workflows.wizard.test_in_a_browser import press
from tests.workflows.wizard.test_replicate import draft

pytestmark = pytest.mark.usefixtures("answered")


@pytest.fixture
def owner(transactional_db, acme, postgres_url):
    """The owner's session with the database behind `crm`, whose user may only read."""
    user = f"reader_{postgres_url.rpartition('/')[2]}"
    with psycopg.connect(postgres_url, autocommit=True) as owner:
        owner.execute("CREATE TABLE people (id int PRIMARY KEY); CREATE TABLE visits (at date)")
        owner.execute(f"CREATE ROLE {user} LOGIN PASSWORD 'pw'; GRANT SELECT ON people, visits TO {user}")
        Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")
        connect(acme, "crm", f"postgresql://{user}:pw@{postgres_url.partition('@')[2]}")
        yield owner


def test_test_connection_passes_and_offers_the_sql_for_the_log(editor, acme, owner, warehouse):
    api, client = make_client(editor), client_for(editor)
    found = api.post("/api/v1/connections/crm/test/").json()
    crm = acme.connections.get(name="crm")
    page = client.post(f"/t/acme/connections/{crm.pk}/change/", {"url": crm.display_url, "_test": ""})
    printed = CliRunner().invoke(main, "connection test crm --tenant acme")
    script = CliRunner().invoke(main, "connection test crm --tenant acme --log-sql").stdout

    assert (found["answer"].startswith("PostgreSQL"), found["log"]["can_follow"]) == (True, False)
    assert "The connection works" in page.text and "REPLICATION" in page.text
    assert (printed.exit_code, printed.stdout) == (0, f"{found['answer']}\n")
    assert script == f"{found['log']['sql']}\n" and not printed.stderr
    typed = f"connection change crm {crm.display_url} --test --tenant acme"
    assert CliRunner().invoke(main, typed).output == printed.output
    assert api.post("/api/v1/connections/warehouse/test/").json()["log"] is None
    owner.execute(script)
    assert api.post("/api/v1/connections/crm/test/").json()["log"]["can_follow"]
    assert draft(editor, changes="log")["log"]["can_follow"]


def test_a_name_cannot_break_out_of_a_comment_in_the_owners_script():
    lacking = Requirement("a\nDROP TABLE b;\r is not published.", "SELECT 1;", "Then\nwait.")

    assert write_script([lacking], "c\nd").splitlines() == [
        *("-- Run each statement by itself, in the database c d.", ""),
        *("-- a DROP TABLE b; is not published.", "SELECT 1;", "-- Then wait."),
    ]


def test_the_wizard_follows_the_log_once_the_owner_has_run_its_sql(
    page, live_server, editor, owner, warehouse
):
    owner.execute("INSERT INTO people VALUES (1); CREATE PUBLICATION ours FOR TABLE people")
    sign_in(page, f"{live_server.url}/t/acme/new/", editor)
    page.get_by_role("radio", name="crm postgresql").check()
    for button in ("Next", "Replicate this database", "Next"):
        press(page, button)
    page.get_by_label("Load into").select_option("warehouse")
    expect(page.get_by_label("Publication")).to_be_hidden()
    page.get_by_label("To find changes").select_option("log")
    page.get_by_label("Publication").fill("ours")
    press(page, "Next")
    expect(page.get_by_text("public.visits, since it has no")).to_be_visible()
    expect(page.get_by_text("The schedule stays off")).to_be_visible()
    expect(page.get_by_label("Definition")).to_contain_text("schedule: {every: 5s}")
    owner.execute(page.get_by_label("SQL for the database's owner").text_content())
    press(page, "Check again")
    press(page, "Save and Run Now")
    work_off()

    workflow = Workflow.objects.get()
    spec = workflow.definition.replicates["crm"]
    assert (spec.changes, spec.log.publication, workflow.schedule.is_enabled) == ("log", "ours", True)
    assert (workflow.runs.get().status, warehouse.query("SELECT id FROM people")) == ("success", [(1,)])


def test_the_api_drafts_a_stream_and_refuses_what_cannot_be_one(editor, acme, owner, warehouse, tmp_path):
    connect(acme, "lite", f"sqlite:///{tmp_path}/lite.db")

    found = draft(editor, changes="log", slot="ours")

    definition = yaml.safe_load(found["definition"])
    assert (definition["schedule"], definition["steps"][0]["replicate"]["log"]) == (
        {"every": "5s"},
        {"slot": "ours"},
    )
    assert [one["table"] for one in found["log"]["compared"]] == ["public.visits"]
    assert "lower-case" in str(draft(editor, changes="log", slot="Ours"))
    assert "a slot of its own" in str(draft(editor, changes="log", slot="ours", schemas=["a", "b"]))
    assert "goes with `changes: log`" in str(draft(editor, slot="ours"))
    assert "Only the logs of" in str(draft(editor, connection="lite", changes="log", schemas=["main"]))
