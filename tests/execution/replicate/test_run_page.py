import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.html import strip_tags

from apps.execution.actions.restart.service import restart_run
from apps.ops.cli.progress import Progress
from apps.runs.models import Run
from tests.execution.replicate.conftest import MIRROR
from tests.nodes.trees import ERROR, add_replication
from tests.support.api import make_client
from tests.support.cast import apply, connect
from tests.support.pages import add_run, client_for
from tests.support.running import run_now, work_off

SELECT = r'aria-label="Select (\S+)"'


def read(member, run):
    return extract_text(client_for(member).get(f"/t/acme/runs/{run.pk}/").text)


def extract_text(html):
    """Return the text of a run's page, from its header on."""
    return " ".join(strip_tags(html[html.index('<section id="summary"') :].replace("<", " <")).split())


def list_tables(member, run, query=""):
    html = client_for(member).get(f"/t/acme/runs/{run.pk}/?{query}").text
    return re.findall(SELECT, html)


def test_a_failed_table_is_named_listed_first_and_restarted(mirror, shop, warehouse, editor):
    run_now(mirror)
    shop.query("INSERT INTO orders VALUES (4, 1, 1)")
    shop.query("DELETE FROM customers WHERE id = 2")
    warehouse.query("CREATE TRIGGER shut BEFORE INSERT ON orders BEGIN SELECT RAISE(ABORT, 'Shut'); END")

    run = run_now(mirror)

    assert run.error_step == "shop[orders]"
    client = client_for(editor)
    html = client.get(f"/t/acme/runs/{run.pk}/").text
    assert re.findall(SELECT, html) == ["orders", "customers"]
    assert re.search("Table “orders” failed .* 2 tables 1 failed 1 changed", extract_text(html))
    links = re.findall(r'href="(/t/acme/tables/\w+/)"', html)
    assert "customers" in client.get(links[-1]).context["title"]

    warehouse.query("DROP TRIGGER shut")
    restart_run(member=editor, run=run)
    work_off()
    assert re.search("2 tables 2 changed .* orders attempt 2 1 0 0 0", read(editor, run))


@pytest.fixture
def unconnected(acme, tmp_path):
    """A workflow for made-up runs, which need no databases and no real transactions."""
    for name in "shop", "warehouse":
        connect(acme, name, f"sqlite:///{tmp_path / name}.db")
    return apply(acme, MIRROR)


def test_an_active_run_updates_its_tables(unconnected, viewer):
    assert "No table has started" in read(viewer, add_run(unconnected, "queued"))
    run = add_replication(unconnected, 30, unstarted=5)
    Run.objects.filter(pk=run.pk).update(status="running")
    run.nodes.filter(label="t0024").update(status="running")
    run.nodes.filter(label="t0025").update(status="waiting")

    headers = {"HX-Request": "true", "HX-Target": "tables"}
    panel = client_for(viewer).get(f"/t/acme/runs/{run.pk}/", headers=headers).text

    for text in ("1 running", "1 waiting", "5 waiting to start", 'data-every="1"'):
        assert text in panel


TEXTS = {
    "tables": [
        "250 tables 2 failed 1 with warnings 24 changed 213 unchanged 10 never started",
        *("Table “t0007” failed , and 1 more", "2 schema changes, and 1 new table", "t_old is gone"),
    ],
    "timeline": ["shop 250 tables, 2 failed", "t0007"],
    "diagram": ["shop (replicate)", "2 of 250 tables failed"],
    "flat": ["shop 240 tables", "t0207: =1+1"],
    "hierarchy": ["240 of 250 tables, 2 failures", "Tables 101–200", "shop[t0207]"],
    "tasks": [],
    "errors": ["2 failed tables shop[t0007]"],
}


def test_each_view_speaks_of_tables_and_more_tables_take_no_more_queries(unconnected, editor):
    client, api = client_for(editor), make_client(editor)

    def visit(run):
        with CaptureQueriesContext(connection) as queries:
            pages = {view: client.get(f"/t/acme/runs/{run.pk}/?view={view}").text for view in TEXTS}
            for part in ("nodes", "tables", "replication"):
                assert api.get(f"/api/v1/runs/{run.pk}/{part}/").status_code == 200
        return pages, len(queries)

    _, with_few = visit(add_replication(unconnected, 20, failing=[7]))
    pages, with_many = visit(add_replication(unconnected, 250, failing=[7, 207], unstarted=10))

    assert with_many <= with_few
    for view, texts in TEXTS.items():
        page = extract_text(pages[view])
        assert [text for text in texts if text not in page] == []
        assert not re.search(r"(?i)iteration|shop\[\d", page)
    assert ERROR not in pages["tables"]


def test_tables_are_searched_filtered_and_sorted(unconnected, viewer):
    run = add_replication(unconnected, 60, failing=[57, 7])

    assert list_tables(viewer, run)[:4] == ["t0007", "t0057", "t0003", "t0010"]
    assert list_tables(viewer, run, "tables-q=locked") == ["t0007", "t0057"]
    assert list_tables(viewer, run, "tables-outcome=warning") == ["t0003"]
    assert list_tables(viewer, run, "tables-schema_changed=1") == ["t0010", "t0020"]
    assert list_tables(viewer, run, "tables-sort=-deleted")[:2] == ["t0060", "t0050"]
    assert list_tables(viewer, run, "tables-page=2")[-1] == "t0059"


def test_the_api_and_the_command_line_list_tables_and_schema_changes(unconnected, viewer, capsys):
    run = add_replication(unconnected, 30, failing=[7], unstarted=5)
    api, url = make_client(viewer), f"/api/v1/runs/{run.pk}"

    [step] = api.get(f"{url}/nodes/?parent=0").json()["results"]
    [failed] = api.get(f"{url}/tables/?outcome=failed").json()["results"]
    found = api.get(f"{url}/replication/").json()

    assert (step["kind"], failed["table"], failed["path"]) == ("replicate", "t0007", "shop[t0007]")
    outcomes = {"failed": 1, "warning": 1, "changed": 2, "unchanged": 21}
    assert found["tables"] == {"total": 30, "outcomes": outcomes, "not_started": 5}
    assert [one["kind"] for one in found["schema_changes"]] == ["column_added", "table_gone", "table_added"]

    Progress(stderr=False).show(run)
    printed = capsys.readouterr().out
    assert "shop[t0007]: Failed" in printed
    assert (
        "shop: Failed (30 tables: 1 failed, 1 with warnings, 2 changed, 21 unchanged, 5 not started; rows: "
        in printed
    )
    assert "Added the column note to t0010." in printed
