import psycopg
import yaml
from playwright.sync_api import expect

from apps.connections.endpoints import locate_site_database
from apps.connections.models import Allowance
from apps.execution.actions.start import start_run
from apps.runs.models import Run
from apps.workflows.models import Workflow
from tests.support import stack
from tests.support.cast import Warehouse, connect
from tests.support.pages import sign_in
from tests.support.waiting import wait_for

PRICES = (
    "Price list, spring\n\nsku;name;price;since\nA-1;Rope;12,50;03/04/2024\nA-2;Windlass;30,00;05/04/2024\n"
)
SHOP = """
    CREATE TABLE shoppers (id int PRIMARY KEY, name text, updated_at timestamptz);
    CREATE TABLE orders (id int PRIMARY KEY, shopper int REFERENCES shoppers, updated_at timestamptz);
    CREATE TABLE items (code text NOT NULL UNIQUE, "order" int REFERENCES orders, "LastModified" timestamp);
    CREATE TABLE notes (note text);
    INSERT INTO shoppers VALUES (1, 'Ada', '2024-03-01'), (2, NULL, '2024-03-02');
    INSERT INTO orders VALUES (10, 1, '2024-03-03');
    INSERT INTO items VALUES ('x', 10, '2024-03-03');
"""


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def finish(name, count=1):
    runs = Run.objects.filter(workflow__name=name, finished_at__isnull=False)
    wait_for(lambda: runs.count() == count)
    assert [(run.status, run.error) for run in runs.all()] == [("success", "")] * count


def test_an_empty_tenant_loads_a_file_and_then_three_tables(
    page, live_server, worker, acme, editor, postgres_url, postgres_server, tmp_path
):
    path = tmp_path / "warehouse.db" if stack.PRODUCTION else locate_site_database(acme.pk)
    if stack.PRODUCTION:
        connect(acme, "warehouse", f"sqlite:///{path}")
    warehouse = Warehouse(path)
    sign_in(page, live_server.url, editor)
    page.get_by_role("link", name="Create your first workflow").click()

    file = {"name": "Prices 2024.csv", "mimeType": "text/csv", "buffer": PRICES.encode()}
    page.get_by_label("File", exact=True).set_input_files(file)
    press(page, "Upload")
    expect(page.get_by_role("alert")).to_contain_text("date_order")
    page.get_by_label("Date order").select_option("dmy")
    press(page, "Preview again")
    expect(page.get_by_role("columnheader")).to_have_text(
        ["sku text", "name text", "price decimal", "since date"]
    )
    expect(page.get_by_role("cell", name="2024-04-03")).to_be_visible()
    press(page, "Next")
    page.get_by_label("Workflow name").fill("prices")
    press(page, "Back")
    expect(page.get_by_label("Date order")).to_have_value("dmy")
    press(page, "Next")
    expect(page.get_by_label("Workflow name")).to_have_value("prices")
    press(page, "Next")
    press(page, "Save and Run Now")
    finish("prices")
    rows = warehouse.query("SELECT sku, price + 0, since FROM prices_2024")
    assert rows == [("A-1", 12.5, "2024-04-03"), ("A-2", 30, "2024-04-05")]

    with psycopg.connect(postgres_url) as shop:
        shop.execute(SHOP)
    Allowance.objects.create(tenant=acme, kind="network", value="127.0.0.1/32")
    page.goto(f"{live_server.url}/t/acme/new/")
    page.get_by_role("link", name="Add a connection").click()
    database = postgres_url.rpartition("/")[2]
    fields = {"Name": "shop", "Host": "127.0.0.1", "Port": postgres_server.port, "Database": database}
    for label, value in (fields | {"User": "tester", "Password": postgres_server.password}).items():
        page.get_by_label(label, exact=True).fill(str(value))
    press(page, "Test connection")
    expect(page.get_by_role("alert")).to_contain_text("The connection works: PostgreSQL")
    press(page, "Add and continue")
    page.get_by_label("public.items").check()
    page.get_by_label("Search by name").fill("ers")
    page.get_by_role("button", name="Tick all shown").click()
    press(page, "Next")
    expect(page.get_by_role("cell", name="x", exact=True)).to_be_visible()
    press(page, "Next")
    page.get_by_label("Schedule").select_option("1h")
    page.get_by_label("Workflow name").fill("prices")
    press(page, "Next")
    expect(page.get_by_role("alert")).to_contain_text("already a workflow")
    page.get_by_label("Workflow name").fill("shop")
    press(page, "Next")
    shown = page.get_by_role("region", name="Definition").text_content()
    press(page, "Save and Run Now")
    finish("shop")

    workflow = Workflow.objects.get(name="shop")
    assert workflow.version.source == shown
    assert workflow.schedule.is_enabled
    assert [
        (step["id"], step.get("needs"), step["copy"]["to"]["key"], step["copy"]["incremental"]["column"])
        for step in yaml.safe_load(shown)["steps"]
    ] == [
        ("shoppers", None, ["id"], "updated_at"),
        ("orders", ["shoppers"], ["id"], "updated_at"),
        ("items", ["orders"], ["code"], "LastModified"),
    ]
    with psycopg.connect(postgres_url) as shop:
        shop.execute("UPDATE shoppers SET name = 'Bo', updated_at = '2024-04-01' WHERE id = 2")
    start_run(member=editor, workflow=workflow)
    finish("shop", 2)
    assert warehouse.query("SELECT id, name FROM shoppers ORDER BY id") == [(1, "Ada"), (2, "Bo")]
    assert warehouse.query('SELECT code, shopper FROM items JOIN orders ON id = "order"') == [("x", 1)]
