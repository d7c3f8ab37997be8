import csv
import io
import re
from zipfile import ZipFile

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.nodes.metrics.flat import has_flat_metrics
from apps.nodes.metrics.hierarchy import Folding, Hierarchy, find_keys_to_open
from tests.nodes.trees import ERROR, add_nested_loop
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, apply
from tests.support.pages import add_node, add_run, add_workflow, client_for
from tests.support.running import run_now


def list_rows(run, search="", **folding):
    return [row.title or row.node.name for row in Hierarchy(run.nodes.all(), Folding(**folding), search)]


def read_csv(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))


def test_iterations_are_summed_unless_the_workflow_splits_them(prices, viewer):
    run, _ = add_nested_loop(viewer.tenant, 5, failing=[2])
    api = make_client(viewer)
    [line] = api.get(f"/api/v1/runs/{run.pk}/metrics/").json()["results"]
    expected = {"executions": 5, "extracted": 15, "loaded": 12, "status": "failed", "error": ERROR}
    assert {name: line[name] for name in expected} == expected
    assert api.get(f"/api/v1/runs/{run.pk}/metrics/?search=absent").json()["results"] == []

    run, _ = add_nested_loop(viewer.tenant, 5, failing=[2], options="split_iterations: true")
    page = api.get(f"/api/v1/runs/{run.pk}/metrics/?limit=3").json()
    assert [line["loaded"] for line in page["results"]] == [3, 0, 3]
    assert len(api.get(page["next"]).json()["results"]) == 2
    download = client_for(viewer).get(f"/t/acme/runs/{run.pk}/metrics.csv?q=regions+failed")
    assert f'filename="metrics-{run.pk}.csv"' in download["Content-Disposition"]
    [line] = read_csv(download.getvalue())
    assert (line["Step"], line["Warning or exception"]) == ("region[1]/shop[2]", f"'{ERROR}")


@pytest.mark.django_db(transaction=True)
def test_a_step_that_moves_no_records_shows_only_when_asked_for(warehouse, viewer):
    assert not has_flat_metrics(run_now(add_workflow(viewer.tenant, "tidy")), viewer)

    steps = "[{id: tidy, sql: {connection: warehouse, run: SELECT 1}}]"
    run = run_now(apply(viewer.tenant, f"name: tidy\nmetrics: {{all_steps: true}}\nsteps: {steps}"))
    assert has_flat_metrics(run, viewer)
    [line] = make_client(viewer).get(f"/api/v1/runs/{run.pk}/metrics/").json()["results"]
    assert (line["step"], line["status"]) == ("tidy", "success")


def test_a_long_loop_stays_in_ranges_and_its_search_has_a_limit(prices, viewer):
    run, loop = add_nested_loop(viewer.tenant, 650, failing=[217])
    ranges = [f"Iterations {start + 1}–{min(start + 100, 650)}" for start in range(0, 650, 100)]
    folded = ["shop", "Failures (1)", "shop [s217]", *ranges]

    assert list_rows(run, others="shut") == ["region"]
    assert list_rows(run, others="open")[-10:] == folded
    assert list_rows(run, "shop") == ["region", "region [north]", *folded]
    for search in "failed", "217", "LOCKED", "shop[217]":
        assert list_rows(run, search) == ["region", "region [north]", "shop", "shop [s217]"]
    way = find_keys_to_open(run.nodes.all(), loop.children.get(iteration=650).pk)
    assert list_rows(run, opened=way)[-51:] == [ranges[-1], *(f"shop [s{n}]" for n in range(601, 651))]
    assert Hierarchy(run.nodes.all(), Folding(), "3").has_more_matches  # each extracted three rows
    assert len(list_rows(run, "3")) == 3 + 500

    api, url = make_client(viewer), f"/api/v1/runs/{run.pk}/nodes/"
    [found] = api.get(url, {"parent": loop.parent_id}).json()["results"]
    assert found["loop"] == {"iterations": 650, "started": 650, "failures": 1, "retries": 0}
    for query in {"parent": loop.pk, "status": "failed"}, {"search": "locked"}:
        assert [node["iteration"] for node in api.get(url, query).json()["results"]] == [217]
    assert api.get(url, {"status": "red"}).status_code == 400


def test_many_failures_come_in_ranges_and_queries_do_not_grow(prices, viewer):
    client, counts = client_for(viewer), []
    for size in 110, 330:
        run, loop = add_nested_loop(viewer.tenant, size, failing=range(2, size))
        with CaptureQueriesContext(connection) as queries:
            for view in "flat", "hierarchy", "files", "tasks", "errors":
                assert client.get(f"/t/acme/runs/{run.pk}/?view={view}").status_code == 200
        counts.append(len(queries))
    assert counts[1] <= counts[0]
    rows = list_rows(run, opened={f"{loop.pk}xfr3"})
    assert rows[rows.index("Iterations 301–330") + 1 :][:30] == [
        *(f"shop [s{number}]" for number in range(301, 330)),
        "Iterations 1–100",
    ]


def test_copies_start_collapsed_with_each_attempt_after_the_one_before(prices):
    run = add_run(prices)
    first = add_node(run, "a", "failed", is_current=False)
    add_node(run, "b")
    add_node(run, "a", attempt=2, previous=first)

    assert list_rows(run) == ["Transformations (2)"]
    assert list_rows(run, others="open") == ["Transformations (2)", "a", "a", "b"]


@pytest.mark.django_db(transaction=True)
def test_rejected_rows_are_previewed_and_downloaded_with_their_input_files(
    inbox, warehouse, operator, viewer
):
    warehouse.query("CREATE TABLE prices (sku TEXT, price INTEGER)")
    (inbox / "prices.csv").write_text("sku,price\nA,1\nB,=<b>2</b>\n")
    run = run_now(
        apply(operator.tenant, LOAD_PRICES.replace("copy:", "copy:\n          max_error_percent: 50"))
    )
    client, url = client_for(operator), f"/t/acme/runs/{run.pk}/"

    page = client.get(f"{url}?view=errors").text
    assert (run.status, run.failed) == ("warning", 1), run.error
    assert "=&lt;b&gt;2&lt;/b&gt;" in page
    assert "1 rejected row" in page
    assert "&lt;b&gt;2" not in client_for(viewer).get(f"{url}?view=errors").text
    address = re.search(r'Bearer \$TOKEN" (\S+)</code>', page)[1]
    with ZipFile(io.BytesIO(make_client(operator).get(address).getvalue())) as archive:
        [reject], [source] = (read_csv(archive.read(name)) for name in archive.namelist())
    assert (reject["Line"], reject["Value"], source["File"]) == ("3", "'=<b>2</b>", "prices.csv")

    assert "prices.csv" in client.get(f"{url}?view=files&files-q=read+PRICES").text
    download = client.get(f"{url}file-metrics.csv?q=deleted")
    assert f'filename="file-metrics-{run.pk}.csv"' in download["Content-Disposition"]
    assert read_csv(download.getvalue()) == []


def test_only_site_admins_see_a_workers_host(prices, tenant_admin, site_admin, outsider):
    run, now = add_run(prices, "running"), timezone.now()
    add_node(run, "loading-now", "running", worker="vault7:12", lease_until=now, started_at=now)
    add_node(run, "ended-before")

    api, client = make_client(tenant_admin), client_for(tenant_admin)
    for text in client.get("/t/acme/tasks/").text, api.get("/api/v1/tasks/").text:
        assert "loading-now" in text and "ended-before" not in text and "vault7" not in text
    assert "vault7" not in api.get(f"/api/v1/runs/{run.pk}/nodes/").text
    assert "vault7:12" in client_for(site_admin).get("/admin/tasks/").text
    assert make_client(outsider).get("/api/v1/tasks/").json()["results"] == []
