import csv
import io
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from django.contrib.messages import get_messages
from django.core.files.storage import default_storage
from django.utils import timezone
from hypothesis import given
from hypothesis import strategies as st
from python_calamine import CalamineWorkbook

from apps.exports import services, sources
from apps.exports.models import Export
from apps.exports.worker import has_export_work, work_on_exports
from apps.permissions.members import command_line_member, remove_member, set_member
from apps.permissions.models import AuditEvent, Grant
from apps.ui.writers import stream_text, write_workbook
from tests.support.api import make_client
from tests.support.cast import connect
from tests.support.pages import add_run, add_workflow, client_for

URL = "/t/acme/runs/export/"


@pytest.fixture
def orders(acme, warehouse):
    return add_workflow(acme, "orders")


def read_text(response, **dialect):
    text = b"".join(response.streaming_content).decode("utf-8-sig")
    return list(csv.reader(io.StringIO(text, newline=""), **dialect))


def read_sheet(content):
    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    return book.get_sheet_by_index(0, load_merged_cells=False).to_python()


def tell(response):
    return " ".join(map(str, get_messages(response.wsgi_request)))


def test_an_export_has_exactly_the_lists_rows_order_and_columns(acme, orders, viewer, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROWS", 2)
    acme.time_zone = "Asia/Tokyo"
    acme.save()
    noon = datetime(2025, 1, 1, 3, tzinfo=UTC)
    runs = [add_run(orders, "failed", loaded=n, started_at=noon) for n in (2, 3, 1)]
    passed, test = add_run(orders), add_run(orders, "failed", scope="test")
    client = client_for(viewer)
    asked = {"query": "status=failed&sort=-records&page=2", "columns": "records,status,started"}

    assert read_text(client.post(URL, {**asked, "format": "tsv"}), delimiter="\t") == [
        ["Records", "Status", "Start Date (Asia/Tokyo)"],
        *([n, "Failed", "2025-01-01 12:00:00+09:00"] for n in "321"),
    ]
    one = client.post(URL, {"query": "status=success", "format": "json", "columns": "id,duration"})
    assert json.loads(b"".join(one.streaming_content)) == [{"id": passed.pk, "duration": 2, "elapsed": 2}]
    page = {"format": "csv", "columns": "records", "rows": "page", "ids": f"{runs[2].pk},{runs[0].pk}"}
    assert read_text(client.post(URL, page)) == [["Records"], ["1"], ["2"]]
    rows = read_text(make_client(viewer).get("/api/v1/runs/export.csv?status=failed", HTTP_ACCEPT="text/csv"))
    assert [row[0] for row in rows] == ["id", *(str(run.pk) for run in [test, *runs[::-1]])]
    assert AuditEvent.objects.filter(action="export", actor="viewer").count() == 4
    assert not Export.objects.exists()


def test_an_export_holds_only_what_its_owner_may_see(orders, globex, viewer, site_admin, tmp_path):
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/theirs.db")
    ours, theirs = add_run(orders, "failed", trace="SELECT secret"), add_run(add_workflow(globex, "orders"))
    Grant.objects.filter(role=viewer.role, action="view_objects").delete()
    asked = {"format": "csv", "columns": "id,trace", "rows": "page", "ids": f"{ours.pk},{theirs.pk}"}

    assert read_text(client_for(viewer).post(URL, asked))[1:] == [[str(ours.pk), ""]]
    everyones = client_for(site_admin).post(
        "/admin/runs/export/", {"format": "csv", "columns": "tenant,trace"}
    )
    assert read_text(everyones)[1:] == [["Globex", ""], ["Acme", "SELECT secret"]]
    assert AuditEvent.objects.filter(action="export", actor="site-admin").count() == 2


def test_what_is_not_known_is_left_empty(orders, viewer):
    add_run(orders, "queued"), add_run(orders, is_counted=False)

    rows = make_client(viewer).get("/api/v1/runs/export.json?columns=records,started").getvalue()

    assert [(row["records"], bool(row["started"])) for row in json.loads(rows)] == [(None, True), (0, False)]


def test_a_refusal_says_why(orders, viewer, monkeypatch):
    add_run(orders), add_run(orders)
    for asked, words in (
        ({"query": "status=failed"}, "nothing to export"),
        ({"query": "status=fialed"}, "fialed is not one of"),
        ({"columns": "password"}, "no column 'password'"),
        ({"format": "pdf"}, "The format is one of"),
        ({"rows": "page", "ids": "9" * 30}, "given by their ids"),
    ):
        assert words in tell(client_for(viewer).post(URL, asked))
    assert make_client(viewer).get("/api/v1/runs/export.csv?stauts=failed").status_code == 400
    monkeypatch.setattr(services, "MAX_ROWS", 1)
    assert "1 rows at most" in tell(client_for(viewer).post(URL))
    monkeypatch.undo()

    said = [tell(client_for(viewer).post(URL)) for _ in range(4)]
    assert said == ["", "", "", "Too many exports are running. Try again when one of them has finished."]


def test_only_its_owner_gets_the_file_while_entitled_and_until_it_expires(
    acme, orders, editor, tenant_admin, django_capture_on_commit_callbacks
):
    run, client, api = add_run(orders), client_for(editor), make_client(editor)
    file = client.post(URL, {"columns": "id,workflow"}).url + "file/"
    add_run(orders)
    work_on_exports()
    export = Export.objects.get()

    assert read_sheet(client.get(file).getvalue()) == [["Job ID", "Workflow Name"], [run.pk, "orders"]]
    assert api.get(api.get(f"/api/v1/exports/{export.pk}/").json()["file"]).getvalue().startswith(b"PK")
    assert client_for(tenant_admin).get(file).status_code == 404
    Grant.objects.filter(role=editor.role, type="lake").delete()
    assert "role has changed" in tell(client.get(file))
    set_member(member=command_line_member(acme), user=editor.user, role="admin")
    assert client.get(file).getvalue().startswith(b"PK")

    assert not has_export_work()
    Export.objects.update(held_until=timezone.now() - timedelta(hours=1))
    assert client.get(file).status_code == 404
    assert has_export_work()
    with django_capture_on_commit_callbacks(execute=True):
        work_on_exports()
    assert not default_storage.exists(export.path)


@pytest.mark.parametrize(("attempt", "state"), [(1, "ready"), (3, "failed")])
def test_an_export_outlives_its_worker_but_not_for_ever(orders, viewer, attempt, state):
    add_run(orders)
    url = make_client(viewer).get("/api/v1/runs/export.xlsx")["Location"]
    Export.objects.update(state="writing", attempt=attempt, held_until=timezone.now() - timedelta(hours=1))

    assert has_export_work()
    work_on_exports()

    assert make_client(viewer).get(url).json()["state"] == state


def test_text_is_inert_and_numbers_are_numbers(tmp_path):
    texts = ["=1+1", "{=1+1}", "@a", " -1", "007", "<r><t>x</t></r>", "http://example.com"]
    row = [*texts, -75.63, Decimal("-75.63"), 2**53 + 1, "x" * 40_000]
    header = [f"c{number}" for number in range(len(row))]

    write_workbook(tmp_path / "a.xlsx", header, [[row]], UTC)
    *cells, long = read_sheet((tmp_path / "a.xlsx").read_bytes())[1]
    assert cells == [*texts, -75.63, -75.63, "9007199254740993"]
    assert (len(long), long[-6:]) == (32_767, "limit)")
    line = b"".join(stream_text("csv", header, [[row]], UTC)).decode().splitlines()[1]
    assert line.startswith("'=1+1,{=1+1},'@a,' -1,007,")
    assert ",-75.63,-75.63,9007199254740993," in line


@given(
    st.lists(st.text() | st.text('=+-@\t\r\n ",a'), min_size=2, max_size=4), st.sampled_from(["csv", "tsv"])
)
def test_any_text_comes_back_whole_and_never_as_a_formula(texts, format):
    content = b"".join(stream_text(format, texts, [[texts], []], UTC)).decode()

    for row in csv.reader(io.StringIO(content, newline=""), delimiter="," if format == "csv" else "\t"):
        for cell, text in zip(row, texts, strict=True):
            assert cell in (text, f"'{text}")
            assert not cell.lstrip().startswith(tuple("=+-@"))


def test_a_removed_member_loses_their_exports_for_good(acme, orders, editor):
    add_run(orders)
    client = client_for(editor)
    file = client.post(URL, {"columns": "id"}).url + "file/"
    work_on_exports()

    remove_member(member=command_line_member(acme), user=editor.user)
    set_member(member=command_line_member(acme), user=editor.user, role="admin")

    assert client.get(file).status_code == 404
