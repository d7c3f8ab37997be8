import re
from html import unescape

import click
import pytest
from click.testing import CliRunner

from apps.connections.models import Connection
from apps.ops.cli import resets
from apps.runs.models import Run
from apps.workflows.archive import archive_workflow
from tests.support.api import make_client
from tests.support.cast import apply
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, work_off

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("answered")]
OUTDATED = "has changed since it was shown"
HOME = "/t/acme/workflows/orders/"
ELSEWHERE = LOAD_ORDERS.replace("name: orders", "name: orders\n    description: Another version")


def read_hidden(response):
    pairs = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: unescape(value) for name, value in pairs}


def move_warehouse(acme, tmp_path):
    Connection.objects.filter(name="warehouse").update(path=str(tmp_path / "other.db"))


def save_another_version(acme, tmp_path):
    apply(acme, ELSEWHERE)


@pytest.mark.parametrize("change", [save_another_version, move_warehouse])
def test_each_page_refuses_once_what_it_showed_has_changed(acme, orders, editor, tmp_path, change):
    typed = {
        "truncate": {},
        "reset": {},
        "range": {"start": "1"},
        "watermarks/load": {"value": "2"},
        "alter": {"table": "warehouse: orders", "operation": "drop", "column": "item"},
        "options": {},
        "archive": {},
    }
    run_now(orders)
    client = client_for(editor)
    shown = {page: read_hidden(client.get(f"{HOME}{page}/")) for page in typed}
    change(acme, tmp_path)

    answers = {page: client.post(f"{HOME}{page}/", shown[page] | typed[page]) for page in typed}

    assert [page for page, answer in answers.items() if OUTDATED not in answer.text] == []
    assert Run.objects.count() == 1
    assert client.post(f"{HOME}reset/", read_hidden(answers["reset"])).status_code == 302


def test_truncate_lists_a_new_table_before_it_empties_it(acme, orders, warehouse, editor):
    run_now(orders)
    warehouse.query("CREATE TABLE precious AS SELECT 1 AS id")
    client = client_for(editor)
    shown = read_hidden(client.get(f"{HOME}truncate/"))
    more = "      - {id: more, copy: {from: {connection: shop, table: orders}, "
    apply(acme, LOAD_ORDERS + more + "to: {connection: warehouse, table: precious}}}")

    again = client.post(f"{HOME}truncate/", shown)
    work_off()

    assert "precious" in again.text
    assert warehouse.query("SELECT id FROM precious") == [(1,)]


def test_a_watermark_is_not_set_from_a_value_that_has_moved(orders, shop, editor):
    run_now(orders)
    client = client_for(editor)
    shown = read_hidden(client.get(f"{HOME}watermarks/load/"))
    shop.sell(4, 5)
    run_now(orders)

    assert OUTDATED in client.post(f"{HOME}watermarks/load/", shown | {"value": "4"}).text


def test_a_range_is_bound_to_the_workflows_that_it_nests(acme, orders, editor):
    apply(acme, "name: inner\nsteps: [{id: one, sql: {connection: warehouse, run: SELECT 1}}]")
    apply(acme, LOAD_ORDERS + "      - {id: call, workflow: inner}")
    client = client_for(editor)
    shown = read_hidden(client.get(f"{HOME}range/"))
    apply(acme, LOAD_ORDERS.replace("name: orders", "name: inner"))

    assert OUTDATED in client.post(f"{HOME}range/", shown | {"start": "1"}).text


def test_the_api_binds_a_reset_to_its_preview(acme, orders, editor):
    client, url = make_client(editor), "/api/v1/workflows/orders/reset/"
    stale = client.get(url).json()["confirmation"]
    apply(acme, ELSEWHERE)

    assert client.post(url, {"confirmation": stale}, format="json").status_code == 409
    fresh = client.get(url).json()["confirmation"]
    assert client.post(url, {"confirmation": fresh}, format="json").status_code == 202


@pytest.mark.parametrize("command", ["reset", "undo"])
def test_a_prompt_is_bound_to_what_it_printed(acme, shop, warehouse, monkeypatch, command):
    run = run_now(apply(acme, LOAD_ORDERS + "    undo: 1\n"))
    monkeypatch.setattr(click, "confirm", lambda *args, **options: apply(acme, ELSEWHERE))
    arguments = {"reset": ["orders", "--truncate"], "undo": [str(run.pk)]}[command]

    result = CliRunner().invoke(getattr(resets, command), [*arguments, "--tenant", "acme"])

    assert OUTDATED in str(result.exception)
    assert list_loaded(warehouse) == [1, 2, 3]


@pytest.mark.parametrize("has_run", [False, True])
def test_an_archived_workflow_does_not_block_truncating(acme, orders, warehouse, editor, has_run):
    former = apply(acme, LOAD_ORDERS.replace("name: orders", "name: former"))
    run_now(orders)
    if has_run:
        run_now(former)
    client = client_for(editor)
    assert "former also writes" in client.get(f"{HOME}truncate/").text
    archive_workflow(member=editor, workflow=former)

    client.post(f"{HOME}truncate/", read_hidden(client.get(f"{HOME}truncate/")))
    work_off()

    assert list_loaded(warehouse) == []
