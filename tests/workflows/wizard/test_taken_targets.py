import pytest
import yaml

from apps.connections.models import UPLOADS, Connection
from apps.permissions.members import command_line_member, set_member
from apps.permissions.roles import save_role
from apps.workflows.models import Workflow
from apps.workflows.web.wizard.targets import find_writers
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, PRICES, apply, connect
from tests.support.pages import client_for

pytestmark = pytest.mark.usefixtures("answered")


def draft(member, *sources, connection="inbox", into="warehouse"):
    body = {"connection": connection, "into": into, "sources": sources}
    return make_client(member).post("/api/v1/definitions/draft/", body).json()


def list_targets(definition):
    targets = (step["copy"]["to"] for step in yaml.safe_load(definition)["steps"])
    return [one.get("table") or one["path"] for one in targets]


def open_load_page(member, *chosen):
    client = client_for(member)
    client.post("/t/acme/new/", {"connection": "inbox"})
    client.post("/t/acme/new/choose/", {"search": "", "chosen": chosen})
    client.post("/t/acme/new/preview/", {"go": "next"})
    return client, client.get("/t/acme/new/load/")


def press_next(client, page, **changes):
    """Send the Load page as it was shown, but for some fields."""
    form = page.context["form"]
    fields = [*form, *(field for table in form.tables for field in table)]
    values = {field.html_name: changes.get(field.name, field.value()) for field in fields}
    sent = {name: value for name, value in values.items() if value is not None}
    return client.post("/t/acme/new/load/", {"go": "next", **sent}, follow=True)


def save(client, review, **more):
    shown = {"source": review.context["definition"], "taken": review.context["taken_digest"]}
    return client.post("/t/acme/new/review/", {"go": "save", **shown, **more})


@pytest.mark.parametrize("table_name", ["prices", "PRICES", "main.prices"])
def test_another_workflows_table_is_not_suggested_even_before_it_exists(
    acme, editor, inbox, warehouse, table_name
):
    (inbox / "prices.csv").write_text(PRICES)
    connect(acme, "alias", f"sqlite:///{warehouse.path}")
    apply(acme, LOAD_PRICES.replace("warehouse, table: prices", f"alias, table: {table_name}"))

    found = draft(editor, {"name": "prices.csv"})
    assert (list_targets(found["definition"]), found["taken"]) == (["prices_2"], [])
    found = draft(editor, {"name": "prices.csv", "target": "Prices", "mode": "append"})
    assert found["taken"] == [{"target": "Prices", "mode": "append", "writers": ["prices"]}]


def test_another_form_of_the_address_is_the_same_database(acme, editor, inbox):
    place = {"tenant": acme, "scheme": "postgresql", "database": "lake"}
    Connection.objects.create(name="warehouse", host="db.invalid", **place)
    alias = Connection.objects.create(name="alias", host="DB.invalid", port=5432, **place)
    Connection.objects.create(name="uploads", tenant=acme, scheme=UPLOADS)
    apply(acme, LOAD_PRICES)

    assert find_writers(editor, alias) == {"prices": ["prices"]}


def test_tables_with_rows_and_the_other_sources_get_no_second_load(editor, shop, warehouse):
    shop.query('CREATE TABLE "a.b" (id INTEGER PRIMARY KEY)')
    shop.query("CREATE TABLE lines (id INTEGER PRIMARY KEY)")
    for name in ("ORDERS", "a.b"):
        warehouse.query(f'CREATE TABLE "{name}" AS SELECT 1 AS id')
    sources = {"name": "orders"}, {"name": '"a.b"'}, {"name": "lines", "target": "Orders_2"}

    found = draft(editor, *sources, connection="shop")

    assert list_targets(found["definition"]) == ["orders_3", '"a.b_2"', "Orders_2"]
    assert "already reads or writes" in str(
        draft(
            editor,
            {"name": "orders", "target": "main.X"},
            {"name": "lines", "target": "x"},
            connection="shop",
        )
    )


def test_files_that_are_there_or_are_written_are_not_suggested(acme, editor, inbox, tmp_path):
    (outbox := tmp_path / "outbox").mkdir()
    connect(acme, "outbox", f"file://{outbox}")
    for path in (inbox / "prices.csv", inbox / "Prices.tsv", outbox / "PRICES.csv"):
        path.write_text(PRICES)
    apply(acme, LOAD_PRICES.replace("warehouse, table: prices", "outbox, path: ./prices_2.csv"))

    found = draft(editor, {"name": "prices.csv"}, {"name": "Prices.tsv"}, into="outbox")
    assert list_targets(found["definition"]) == ["prices_3.csv", "prices_4.csv"]
    found = draft(editor, {"name": "prices.csv", "target": "./PRICES.csv"}, into="outbox")
    assert found["replaced"] == ["PRICES.csv"]


def test_a_hidden_workflow_is_avoided_but_not_named(acme, editor, prices):
    actions = acme.roles.get(name="editor").matrix["export"]
    save_role(member=command_line_member(acme), name="exporter", grants={"export": actions})
    exporter = set_member(member=command_line_member(acme), user=editor.user, role="exporter")

    found = draft(exporter, {"name": "prices.csv", "target": "prices"})
    assert found["taken"][0]["writers"] == ["hidden from you"]


@pytest.mark.parametrize("mode", ["merge", "append", "replace"])
def test_the_pages_suggest_a_free_name_and_ask_about_a_taken_one(acme, editor, prices, tmp_path, mode):
    connect(acme, "other", f"sqlite:///{tmp_path}/other.db")
    client, page = open_load_page(editor, "prices.csv")

    page = press_next(client, page, connection="warehouse", mode=mode)
    assert "<b>prices_2</b> for prices" in page.text
    assert list_targets(press_next(client, page).context["definition"]) == ["prices_2"]

    review = press_next(client, client.get("/t/acme/new/load/"), target="prices")
    assert "another workflow (prices)" in review.text
    assert "Agree that" in save(client, review).text
    assert Workflow.objects.count() == 1
    save(client, review, agreed="on")
    assert list_targets(Workflow.objects.get(name="prices_2").version.source) == ["prices"]


def test_agreement_covers_only_the_targets_that_were_shown_as_taken(acme, editor, inbox, warehouse):
    for name in ("prices.csv", "stock.csv"):
        (inbox / name).write_text(PRICES)
    warehouse.query("CREATE TABLE stock (sku, name, price)")
    client, page = open_load_page(editor, "prices.csv", "stock.csv")
    review = press_next(client, page, connection="warehouse")
    apply(acme, LOAD_PRICES)

    assert "another workflow (prices)" in save(client, review, agreed="on").text
    assert Workflow.objects.count() == 1
