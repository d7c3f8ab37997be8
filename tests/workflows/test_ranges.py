import psycopg
import pytest

from apps.core.errors import Refused
from apps.execution.actions.set_range import start_range
from apps.execution.worker import rpc
from apps.runs.models import Run
from apps.tenants.models import Tenant
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, work_off

pytestmark = pytest.mark.django_db(transaction=True)
HOME = "/t/acme/workflows/orders/"
BY_TIME = LOAD_ORDERS.replace("shop, table: orders", "shop, table: events").replace(
    "column: id", "column: at"
)
SECOND_STEP = BY_TIME.partition("steps:\n")[2].replace("id: load", "id: events").replace("orders", "events")
# Midnight in Chicago is 06:00 UTC.
TIMES = ["2024-01-09 23:00:00", "2024-01-10 03:00:00", "2024-01-10 07:00:00", "2024-01-11 03:00:00"]


@pytest.fixture
def in_chicago(acme):
    Tenant.objects.update(time_zone="America/Chicago")


def add_events(shop, zone=""):
    shop.query("CREATE TABLE events (id INTEGER PRIMARY KEY, at TEXT)")
    for number, at in enumerate(TIMES, 1):
        shop.query(f"INSERT INTO events VALUES ({number}, '{at}{zone}')")


@pytest.mark.parametrize(
    ("kind", "loaded"), [("timestamptz", [3, 4]), ("timestamp", [2, 3]), ("date", [2, 3])]
)
def test_a_page_reads_its_own_zone_where_the_cursor_has_one(
    acme, in_chicago, warehouse, editor, answered, postgres_url, kind, loaded
):
    with psycopg.connect(postgres_url) as source:
        source.execute(f"CREATE TABLE events (id int, at {kind})")
        for number, at in enumerate(TIMES, 1):
            source.execute(f"INSERT INTO events VALUES ({number}, '{at}+00')")
    connect(acme, "shop", postgres_url)
    apply(acme, BY_TIME)

    client_for(editor).post(f"{HOME}range/", {"start": "2024-01-10", "end": "2024-01-11"})
    work_off()

    assert list_loaded(warehouse) == loaded


def test_the_api_reads_utc(acme, in_chicago, shop, warehouse, editor, answered):
    add_events(shop, "Z")
    apply(acme, BY_TIME)
    body = {"range": {"start": "2024-01-10", "end": "2024-01-11"}}

    make_client(editor).post("/api/v1/workflows/orders/run/", body, format="json")
    work_off()

    assert list_loaded(warehouse) == [2, 3]


@pytest.mark.parametrize(
    ("zone", "shown", "loaded"),
    [("Z", "2024-01-10 00:00:00-06:00", [3, 4]), ("", "2024-01-10 00:00:00", [2, 3, 4])],
)
def test_a_watermark_is_read_and_shown_in_the_same_zone(
    acme, in_chicago, shop, warehouse, editor, answered, zone, shown, loaded
):
    add_events(shop, zone)
    orders, client = apply(acme, BY_TIME), client_for(editor)

    for typed in "2024-01-10 00:00", shown:
        client.post(f"{HOME}watermarks/load/", {"value": typed})
        work_off()
        assert f">{shown}<" in client.get(HOME).text
        assert f'value="{shown}"' in client.get(f"{HOME}watermarks/load/").text

    run_now(orders)
    assert list_loaded(warehouse) == loaded


@pytest.mark.parametrize("has_run", [False, True])
def test_bad_values_are_refused_before_a_run_exists(
    acme, in_chicago, shop, warehouse, editor, answered, has_run
):
    add_events(shop, "Z")
    orders, client = apply(acme, BY_TIME), client_for(editor)
    if has_run:
        run_now(orders)
    refusals = {
        ("2024-13-01", ""): "start must be a date, time",
        ("yesterday", "2024-01-01"): "must be of one type",
        ("1500", ""): "is not a time",
        ("2024-01-11", "2024-01-10"): "must end after it starts",
        ("2024-01-10 01:00", "2024-01-10 05:00Z"): "must end after it starts",
        ("2024-11-03 01:30", ""): "2024-11-03 01:30:00-05:00 or 2024-11-03 01:30:00-06:00",
    }

    for (start, end), words in refusals.items():
        assert words in client.post(f"{HOME}range/", {"start": start, "end": end}).text
    assert "is not a time" in client.post(f"{HOME}watermarks/load/", {"value": "1500"}).text
    assert Run.objects.count() == has_run


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("is_nested", [False, True])
def test_cursors_of_two_types_take_no_range(acme, shop, warehouse, editor, answered, has_run, is_nested):
    add_events(shop)
    apply(acme, "    name: inner\n    steps:\n" + SECOND_STEP)
    orders = apply(acme, LOAD_ORDERS + ("      - {id: call, workflow: inner}" if is_nested else SECOND_STEP))
    if has_run:
        run_now(orders)

    with pytest.raises(Refused, match=r"No range fits .* `events` in \w+ is a time"):
        start_range(member=editor, workflow=orders, start="1", end="3")

    assert Run.objects.count() == has_run
    assert ("No range fits" in client_for(editor).get(f"{HOME}range/").text) == has_run


def test_without_a_worker_only_a_single_step_goes_unchecked(acme, orders, editor, monkeypatch):
    monkeypatch.setattr(rpc, "PICK_UP_SECONDS", 0.05)
    assert start_range(member=editor, workflow=orders, start="1", end=None).is_active

    with pytest.raises(Refused, match="could not be checked"):
        start_range(member=editor, workflow=apply(acme, LOAD_ORDERS + SECOND_STEP), start="1", end=None)
