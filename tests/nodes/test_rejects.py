import psycopg
import pytest

from apps.nodes.rejects import find_parts, read_rejects, summarise_rejects
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import client_for
from tests.support.running import read_log, run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)

PARTIAL = LOAD_ORDERS + "          max_error_percent: 80\n"


@pytest.fixture
def picky(acme, orders, warehouse):
    """Its target refuses all items but the first, until more are listed."""
    warehouse.query("CREATE TABLE items (name TEXT PRIMARY KEY)")
    warehouse.query("INSERT INTO items VALUES ('item 1')")
    warehouse.query("CREATE TABLE orders (id INTEGER, item TEXT REFERENCES items)")
    return apply(acme, PARTIAL)


def test_rejected_values_are_for_those_who_may_view_objects(picky, viewer, operator):
    run = run_now(picky)
    url = f"/api/v1/runs/{run.pk}/rejects/"

    first = make_client(operator).get(f"{url}?limit=1").json()
    second = make_client(operator).get(first["next"]).json()

    assert (run.status, run.received, run.loaded, run.failed) == ("warning", 3, 1, 2)
    assert [page["results"][0]["row"]["item"] for page in (first, second)] == ["item 2", "item 3"]
    assert second["next"] is None
    assert make_client(viewer).get(url).status_code == 403
    assert make_client(viewer).get(f"{url}summary/").json()["results"][0]["rows"] == 2
    assert (
        "item 2" not in read_log(run) + run.warning + client_for(viewer).get(f"/t/acme/runs/{run.pk}/").text
    )


def test_rejected_rows_load_once_when_the_cause_is_fixed(picky, warehouse, operator):
    api = make_client(operator)
    url = f"/api/v1/runs/{run_now(picky).pk}/rejects/reload/"
    warehouse.query("INSERT INTO items VALUES ('item 2')")

    second = api.post(url).json()["id"]
    work_off()
    assert list_loaded(warehouse) == [1, 2]
    assert api.post(url).status_code == 409

    warehouse.query("INSERT INTO items VALUES ('item 3')")
    api.post(f"/api/v1/runs/{second}/rejects/reload/")
    work_off()

    assert run_now(picky).received == 0
    assert list_loaded(warehouse) == [1, 2, 3]


LOAD_FILE = """
name: filed
steps:
  - id: load
    copy:
      from: {connection: inbox, path: orders.csv}
      to: {connection: warehouse, table: orders}
      max_error_percent: 60
"""


def test_loading_again_takes_the_fixed_rows_and_none_that_a_reader_refused(
    acme, picky, warehouse, operator, tmp_path
):
    (inbox := tmp_path / "inbox").mkdir()
    good = "".join(f"{number},item 1\n" for number in (1, 2, 3))
    (inbox / "orders.csv").write_text(f"id,item\n4,item 1,spare\n5\n6,item 2\n7,item 3\n{good}8,item 1\n")
    connect(acme, "inbox", inbox.as_uri())
    first = run_now(apply(acme, LOAD_FILE))
    warehouse.query("INSERT INTO items VALUES ('item 2')")

    second = make_client(operator).post(f"/api/v1/runs/{first.pk}/rejects/reload/").json()["id"]
    work_off()

    assert list_loaded(warehouse) == [1, 2, 3, 6, 8]
    again = read_rejects(find_parts(Run.objects.get(pk=second)))
    assert sorted(reject.line for _, reject in again) == [2, 3, 5]


def test_without_diagnostics_only_the_causes_are_kept(acme, picky):
    run = run_now(apply(acme, PARTIAL + "          diagnostics: false\n"))

    assert [cause.rows for cause in summarise_rejects(run, member=command_line_member(run.tenant))] == [2]
    assert list(read_rejects(find_parts(run))) == []


def test_many_rejects_are_kept_in_parts(picky, monkeypatch):
    monkeypatch.setattr("apps.engine.worker.rejects.BATCH_CHARACTERS", 1)

    parts = find_parts(run_now(picky))

    assert parts.count() == 2
    assert [reject.row["id"] for _, reject in read_rejects(parts, skip=1)] == ["3"]


def test_rows_that_cannot_be_stored_are_not_passed_by_the_watermark(picky, warehouse, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path / "a file"
    settings.MEDIA_ROOT.touch()

    run = run_now(picky)

    assert (run.error_code, list_loaded(warehouse), picky.watermarks.count()) == ("storage_failed", [], 0)


def test_a_nul_bound_for_postgresql_is_rejected_and_shown(acme, shop, postgres_url, operator):
    connect(acme, "warehouse", postgres_url)
    shop.query("INSERT INTO orders VALUES (4, 'a' || char(0) || 'b')")

    run = reload(run_now(apply(acme, PARTIAL)))

    [reject] = make_client(operator).get(f"/api/v1/runs/{run.pk}/rejects/").json()["results"]
    assert (run.status, run.loaded, reject["value"]) == ("warning", 3, "a\0b")
    assert client_for(operator).get(f"/t/acme/runs/{run.pk}/").status_code == 200


MERGE_FILES = """
name: stock
steps:
  - id: load
    copy:
      from: {connection: inbox, path: "*.csv"}
      to: {connection: warehouse, table: stock, mode: merge, key: [item]}
      compute: {pairs: count * 2}
      max_error_percent: 50
"""


def test_a_subtotal_is_not_loaded_again_as_a_row(acme, postgres_url, operator, tmp_path):
    (tmp_path / "a.csv").write_text("item,count\nRope,1\nTotal,1\nPin,2\n")
    (tmp_path / "b.csv").write_text("item,count\nHook,3\nFender,400\n")
    connect(acme, "inbox", tmp_path.as_uri())
    connect(acme, "warehouse", postgres_url)
    with psycopg.connect(postgres_url, autocommit=True) as target:
        target.execute("CREATE TABLE stock (item text PRIMARY KEY, count numeric(2), pairs int)")
        first = run_now(apply(acme, MERGE_FILES))
        target.execute("ALTER TABLE stock ALTER count TYPE int")

        make_client(operator).post(f"/api/v1/runs/{first.pk}/rejects/reload/")
        work_off()

        stock = dict(target.execute("SELECT item, pairs FROM stock").fetchall())
    assert (first.failed, stock) == (2, {"Rope": 2, "Pin": 4, "Hook": 6, "Fender": 800})
