import pytest
import yaml
from django.core.files.storage import default_storage
from django.core.files.uploadedfile import SimpleUploadedFile

from apps.connections import endpoints, uploads
from apps.connections.models import Allowance, Connection, Upload
from apps.engine.connectors import connect_database
from apps.engine.errors import StepError
from tests.support.api import make_client
from tests.support.stack import embedded_only

pytestmark = pytest.mark.usefixtures("answered")


def upload(client, name, text, **extra):
    body = {"file": SimpleUploadedFile(name, text.encode()), **extra}
    return client.post("/api/v1/uploads/", body, format="multipart")


def preview(client, connection="uploads", **body):
    return client.post(f"/api/v1/connections/{connection}/preview/", body)


def test_a_connection_is_added_tested_limited_and_deleted(
    tenant_admin, editor, postgres_url, postgres_server
):
    Allowance.objects.create(tenant=editor.tenant, kind="network", value="127.0.0.1/32")
    admin, other, shop = make_client(tenant_admin), make_client(editor), "/api/v1/connections/shop/"

    added = other.post("/api/v1/connections/", {"name": "shop", "url": postgres_url})
    assert added.json()["has_password"] is True
    assert postgres_server.password not in added.text + other.get("/api/v1/connections/").text
    assert other.patch(shop, {"description": "Tills", "roles": []}).status_code == 403
    assert admin.patch(shop, {"roles": ["operator"]}).json()["description"] == ""
    assert admin.post(f"{shop}test/").json()["answer"].startswith("PostgreSQL")
    assert other.get(f"{shop}tables/").status_code == preview(other, "shop", table="x").status_code == 404
    assert admin.delete(shop).status_code == 204
    assert not Connection.objects.exists()


def test_an_upload_is_replaced_only_on_request_and_is_the_tenants_own(
    editor, outsider, django_capture_on_commit_callbacks
):
    ours, theirs = make_client(editor), make_client(outsider)
    assert upload(ours, "stock*{x}.csv", "id\n1\n").json()["name"] == "stock__x_.csv"
    first = Upload.objects.get().stored_as
    assert upload(ours, "stock__x_.csv", "id\n2\n").status_code == 400
    with django_capture_on_commit_callbacks(execute=True):
        assert upload(ours, "stock__x_.csv", "id\n3\n", replace=True).status_code == 201
    assert not default_storage.exists(first)
    assert preview(ours, path="stock__x_.csv").json()["rows"] == [["3"]]

    upload(theirs, "other.csv", "id\n9\n")
    assert theirs.get("/api/v1/connections/uploads/tables/").json()["names"] == ["other.csv"]
    assert preview(theirs, path="stock__x_.csv").json()["problem"]["code"] == "missing_file"
    address = {"name": "mine", "url": f"uploads:///{editor.tenant_id}"}
    assert theirs.post("/api/v1/connections/", address).status_code == 400
    assert theirs.patch("/api/v1/connections/uploads/", {"url": address["url"]}).status_code == 400
    assert theirs.delete("/api/v1/connections/uploads/").status_code == 409
    assert theirs.delete("/api/v1/uploads/stock__x_.csv/").status_code == 404
    assert ours.delete("/api/v1/uploads/stock__x_.csv/").status_code == 204


def test_a_file_past_the_limit_is_refused(editor, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_MEGABYTES", 1)
    assert "limit of 1 MB" in upload(make_client(editor), "big.csv", "x" * 1_000_001).json()["detail"]
    assert not Upload.objects.exists()


def test_a_preview_is_bounded_and_finds_an_ambiguity_in_the_last_row(editor):
    client = make_client(editor)
    rows = "".join(f"item {number},{'y' * 300},{number}\n" for number in range(100))
    upload(client, "sales.csv", f"item,note,amount\n{rows}Total,,4950\n")

    assert preview(client, path="sales.csv").json()["problem"]["options"] == ["footer_rows"]
    found = preview(client, path="sales.csv", options={"footer_rows": 1}).json()
    assert (len(found["rows"]), len(found["rows"][0][1]), found["row_count"]) == (20, 201, 100)
    assert preview(client, path="sales.csv", options={"footer": 1}).status_code == 400


def test_tables_are_listed_in_a_form_that_reads_back(editor, warehouse):
    warehouse.query("CREATE TABLE parent (id INTEGER PRIMARY KEY)")
    warehouse.query('CREATE TABLE "a.b" (code TEXT NOT NULL UNIQUE, other TEXT UNIQUE, p REFERENCES PARENT)')
    client = make_client(editor)

    [name] = client.get("/api/v1/connections/warehouse/tables/?search=A.").json()["names"]
    found = preview(client, "warehouse", table=name).json()
    assert (found["keys"], found["refers_to"]) == ([["code"]], ["parent"])


@embedded_only
def test_a_database_that_the_site_keeps_stops_growing_at_its_limit(editor, monkeypatch, settings, tmp_path):
    settings.TOWPATH_HOME = tmp_path
    monkeypatch.setattr(endpoints, "SITE_DATABASE_BYTES", 100_000)
    name = make_client(editor).post("/api/v1/site-database/").json()["name"]
    with connect_database(endpoints.load_endpoints(editor.tenant_id, [name])[name]) as database:
        database.execute("CREATE TABLE small AS SELECT zeroblob(1000)")
        with pytest.raises(StepError, match="full"):
            database.execute("CREATE TABLE large AS SELECT zeroblob(200000)")


def test_a_definition_is_drafted_with_suggestions_and_the_callers_answers(editor, shop, warehouse):
    shop.query("CREATE TABLE lines (id INTEGER PRIMARY KEY, sale REFERENCES orders, updated_at TIMESTAMP)")
    warehouse.query("CREATE TABLE sales (id, item)")
    client, orders = make_client(editor), {"name": "orders", "target": "sales", "mode": "replace"}

    def draft(*sources, **more):
        body = {"connection": "shop", "into": "warehouse", "sources": sources, **more}
        return client.post("/api/v1/definitions/draft/", body).json()

    found = draft({"name": "lines"}, orders, schedule="30 2 * * *")
    assert (found["new"], found["replaced"]) == (["lines"], ["sales"])
    assert client.post("/api/v1/workflows/", {"definition": found["definition"]}).json()["schedule"][
        "enabled"
    ]
    first, second = (step["copy"] for step in yaml.safe_load(found["definition"])["steps"])
    assert first["to"] == {"connection": "warehouse", "table": "sales", "mode": "replace"}
    assert (second["to"]["key"], second["incremental"]) == (["id"], {"column": "updated_at"})

    wrong = draft({"name": "lines", "key": ["sku"]}, schedule="often")["problems"]
    assert [one["field"] for one in wrong] == ["schedule", "sources.lines.key"]
    assert "nowhere" in draft({"name": "nowhere"})["detail"]


def test_an_address_is_tested_without_being_added(editor, tmp_path):
    client, address = make_client(editor), {"url": f"file://{tmp_path}"}
    assert client.post("/api/v1/addresses/test/", address).status_code == 400
    Allowance.objects.create(tenant=editor.tenant, kind="folder", value=str(tmp_path))
    assert client.post("/api/v1/addresses/test/", address).status_code == 200
    assert not Connection.objects.exists()


def test_a_read_only_token_reads_no_rows_of_a_connection(editor, shop):
    assert preview(make_client(editor, read_only=True), "shop", table="orders").status_code == 403
