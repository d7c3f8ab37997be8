import psycopg
import pytest
import yaml
from playwright.sync_api import expect

from apps.connections.models import Allowance
from apps.workflows.models import Workflow
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect
from tests.support.pages import client_for, sign_in
from tests.support.running import run_now, work_off
from tests.workflows.wizard.test_in_a_browser import press

pytestmark = pytest.mark.usefixtures("answered")


@pytest.fixture
def crm(transactional_db, acme, tmp_path):
    crm = Warehouse(tmp_path / "crm.db")
    for table in ("people", "cards", "a_tmp", '"odd [1].*"', '"odd [1].x"'):
        crm.query(f"CREATE TABLE {table} AS SELECT 1 AS id")
    connect(acme, "crm", f"sqlite:///{crm.path}")
    return crm


def draft(member, into="warehouse", connection="crm", **replicate):
    body = {"connection": connection, "into": into, "replicate": replicate}
    return make_client(member).post("/api/v1/definitions/draft/", body).json()


def list_copies(warehouse):
    found = warehouse.query(
        "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'towpath%'"
    )
    return sorted(name for (name,) in found)


def test_a_database_is_replicated_without_the_unticked_tables(
    page, live_server, editor, crm, warehouse, inbox
):
    sign_in(page, f"{live_server.url}/t/acme/new/", editor)
    page.get_by_role("radio", name="crm sqlite").check()
    press(page, "Next")
    press(page, "Replicate this database")
    page.get_by_label("Leave out").fill("*_tmp")
    page.get_by_label("cards").uncheck()
    page.get_by_label("odd [1].*").uncheck()
    expect(page.get_by_text("2 ticked")).to_be_visible()
    press(page, "Next")
    press(page, "Back")
    expect(page.get_by_label("odd [1].*")).not_to_be_checked()
    press(page, "Next")
    expect(page.get_by_text("Not offered: inbox. Only PostgreSQL")).to_be_visible()
    page.get_by_label("Load into").select_option("warehouse")
    expect(page.get_by_label("Schema", exact=True)).to_be_hidden()
    page.get_by_label("Prefix").fill("crm_")
    page.get_by_label("Schedule").select_option("1h")
    press(page, "Next")
    expect(page.get_by_text("The first run creates 2 tables in warehouse")).to_be_visible()
    press(page, "Save and Run Now")
    work_off()

    assert list_copies(warehouse) == ["crm_odd [1].x", "crm_people"]
    workflow = Workflow.objects.get(name="crm")
    assert workflow.schedule.is_enabled
    assert workflow.definition.replicates["crm"].source.tables == ("*",)  # so new tables are found


def test_a_table_that_is_already_in_the_target_needs_agreement(editor, crm, warehouse):
    client = client_for(editor)
    client.post("/t/acme/new/", {"connection": "crm"})
    client.post("/t/acme/new/choose/", {"go": "replicate"})
    assert (
        "Every table is left out"
        in client.post("/t/acme/new/tables/", {"schemas": "main", "except": "*"}).text
    )
    client.post("/t/acme/new/tables/", {"schemas": "main", "except": ""})
    client.post("/t/acme/new/load/", {"connection": "warehouse"})

    def save(shown):
        answers = {"source": shown["definition"], "taken": shown["taken_digest"], "agreed": "on"}
        return client.post("/t/acme/new/review/", answers)

    before = client.get("/t/acme/new/review/").context
    warehouse.query("CREATE TABLE People AS SELECT 2 AS id")
    refused = save(before)
    assert "<b>people</b> is already in warehouse" in refused.text
    assert not Workflow.objects.exists()
    save(refused.context)
    assert run_now(Workflow.objects.get()).status == "success"
    assert warehouse.query("SELECT id FROM people") == [(1,)]
    assert "allow_overwrite" not in draft(editor)["definition"]
    assert "people: {allow_overwrite: true}" in draft(editor, allow_overwrite=True)["definition"]


def test_each_of_several_schemas_gets_a_step_and_a_place_of_its_own(
    transactional_db, editor, acme, warehouse, postgres_url
):
    with psycopg.connect(postgres_url) as database:
        database.execute("CREATE SCHEMA sales; CREATE VIEW recent AS SELECT 1 AS id")
        for table in ("orders", "a_tmp", "sales.orders", "sales.b_tmp", "sales.leads"):
            database.execute(f"CREATE TABLE {table} AS SELECT 1 AS id")
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")
    connect(acme, "crm", postgres_url)

    assert draft(editor)["new"] == ["a_tmp", "orders"]
    found = draft(editor, schemas=["public", "sales"], deletes="mark", **{"except": ["*_tmp", "sales.leads"]})

    assert yaml.safe_load(found["definition"])["steps"][1] == {
        "id": "sales",
        "needs": [],
        "replicate": {
            "from": {"connection": "crm", "tables": ["sales.*"], "except": ["*_tmp", "sales.leads"]},
            "to": {"connection": "warehouse", "prefix": "sales_"},
            "deletes": "mark",
        },
    }
    assert run_now(apply(acme, found["definition"])).status == "success"
    assert list_copies(warehouse) == found["new"] == ["public_orders", "sales_orders"]


def test_the_api_says_what_cannot_be_replicated(editor, crm, warehouse, inbox):
    assert "Only PostgreSQL, MySQL, SQLite and DuckDB" in str(draft(editor, into="inbox"))
    assert "It is the source" in str(draft(editor, into="crm"))
    assert "Only a database" in str(draft(editor, connection="inbox"))
    assert "use a prefix" in str(draft(editor, schema="crm"))
    assert "no schema sales" in str(draft(editor, schemas=["sales"]))
    assert "a.b.c is not a table name" in str(draft(editor, **{"except": ["a.b.c"]}))


def test_a_duckdb_target_gets_no_schema_that_is_named_like_its_file(editor, acme, crm, tmp_path):
    connect(acme, "warehouse", f"duckdb:///{tmp_path}/crm.duckdb")

    assert "named like its file" in str(draft(editor, schema="CRM"))
    assert run_now(apply(acme, draft(editor, **{"except": ["*a*", "odd*"]})["definition"])).loaded == 1


def test_the_editors_example_runs(editor, acme, crm, warehouse):
    source = client_for(editor).get("/t/acme/editor/?example=replicate").context["source"]

    assert run_now(apply(acme, source)).status == "success"
    assert "copy_people" in list_copies(warehouse)
