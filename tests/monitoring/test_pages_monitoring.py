import json
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from apps.permissions.roles import save_role
from apps.portal.demo.backdate import backdate
from tests.support.api import make_client
from tests.support.cast import PRICES, apply, connect, join
from tests.support.pages import client_for, sign_in
from tests.support.running import run_now
from tests.support.tables import Page

BASKETS = """
    name: baskets
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: baskets.jsonl}
          to: {connection: warehouse, table: baskets, mode: merge, key: [id]}
          children: [{array: items, table: items}]
      - id: touch
        sql: {connection: warehouse, run: UPDATE items SET n = n, writes: [baskets, items]}
"""
ARCHIVE = """
    name: archive
    type: warehouse
    steps:
      - id: keep
        copy: {from: {connection: alias, table: PRICES}, to: {connection: warehouse, table: kept}}
      - id: tidy
        sql: {connection: warehouse, run: SELECT 1}
"""
READ_RATE = """() => {
    const chart = Chart.getChart(document.querySelector(".tp-chart canvas"));
    const at = chart.data.datasets.findIndex(({ label }) => label === "Ingested rate");
    const rates = chart.data.datasets[at].data;
    return chart.getDatasetMeta(at).dataset.segments.map(({ start, end }) => rates.slice(start, end + 1));
}"""


@pytest.mark.both_stacks
def test_the_dashboard_leads_to_a_rejected_rows_reason(live_server, page, prices, inbox, operator):
    backdate(run_now(prices), timedelta(hours=3))
    (inbox / "prices.csv").write_text(PRICES + "A-4,Cleat,1.00,surplus\n")
    failed = run_now(prices)
    [reason] = [cause[2] for part in failed.reject_parts.all() for cause in part.causes]

    sign_in(page, f"{live_server.url}/t/acme/monitoring/", operator)
    page.wait_for_function("Chart.getChart(document.querySelector('.tp-chart canvas'))")
    # The rate's line is in two pieces, since no rate was measured in the hours between the two runs.
    assert page.evaluate(READ_RATE) == [[100], [0]]
    sums = ["7", "3", "0", "1", "42.8%"]
    expect(page.locator(".tp-totals dd")).to_have_text([*sums, "1"])
    expect(page.get_by_role("row", name="inbox").locator("td.tp-number")).to_have_text([*sums, "1 failed"])
    page.get_by_label("Source category").select_option("database")
    expect(page.locator(".tp-totals dd")).to_have_text(["0", "0", "0", "0", "—", "0"])
    page.get_by_label("Source category").select_option("")
    expect(page.locator("canvas")).to_have_count(1)
    page.get_by_role("link", name="Hide chart").click()
    expect(page.locator("canvas")).to_have_count(0)
    page.get_by_label("Period").select_option("7d")
    expect(page.get_by_role("link", name="inbox")).to_have_attribute(
        "href", "/t/acme/monitoring/sources/inbox/?period=7d"
    )
    page.get_by_role("link", name="inbox").click()
    expect(page.get_by_role("row", name="prices")).to_contain_text("warehouse: prices")
    shortcut = page.get_by_role("link", name="1 failed").get_attribute("href")
    page.get_by_role("link", name="prices").click()
    expect(page.locator(".tp-totals dd")).to_have_text([*sums, "1"])
    expect(page.locator("#jobs-table td[data-label=Received]")).to_have_text(["4", "3"])
    page.locator(f"#jobs-row-{failed.pk} td.tp-time").first.dblclick()
    page.wait_for_url(f"**/runs/{failed.pk}/")
    page.goto(live_server.url + shortcut)

    expect(page.get_by_role("cell", name=reason).first).to_be_visible()


def test_a_table_knows_its_writers_and_readers_by_any_name(
    transactional_db, acme, prices, warehouse, tenant_admin
):
    connect(acme, "alias", f"sqlite:///{warehouse.path}")
    load = run_now(prices)
    assert run_now(apply(acme, ARCHIVE)).status == "success"
    save_role(member=tenant_admin, name="lake", grants={"lake": ["view"]})
    api, limited = make_client(tenant_admin), make_client(join(acme, "lake", "lake"))

    kept, table = api.get("/api/v1/tables/").json()["results"]

    assert (table["name"], table["written_by"], table["read_by"]) == (
        "warehouse: prices",
        ["prices"],
        ["archive"],
    )
    [found] = api.get(f"/api/v1/tables/{table['id']}/loads/").json()["results"]
    assert (found["run"], found["finished_at"]) == (load.pk, table["loaded_at"])
    assert [one["read_by"] for one in limited.get("/api/v1/tables/").json()["results"]] == [[]]
    assert limited.get(f"/api/v1/tables/{kept['id']}/").status_code == 404
    assert f"prices #{load.pk}" in client_for(tenant_admin).get(f"/t/acme/tables/{table['id']}/").text


def test_a_tables_loads_show_and_sort_by_its_own_rows(transactional_db, acme, inbox, warehouse, viewer):
    workflow, api = apply(acme, BASKETS), make_client(viewer)
    for baskets in ([(1, 9)], [(2, 1), (3, 1), (4, 1)], [(5, 2), (6, 3)]):
        lines = [json.dumps({"id": id, "items": [{"n": n} for n in range(size)]}) for id, size in baskets]
        (inbox / "baskets.jsonl").write_text("\n".join(lines))
        assert run_now(workflow).error == ""

    for table, expected in zip(
        api.get("/api/v1/tables/").json()["results"], (["1", "2", "3"], ["3", "5", "9"]), strict=True
    ):
        page = Page(client_for(viewer).get(f"/t/acme/tables/{table['id']}/?loads-sort=inserted"))
        loads = api.get(f"/api/v1/tables/{table['id']}/loads/").json()["results"]

        # The `sql` step writes both tables, and cannot say how many rows went into each.
        assert [row["Inserted"] for row in page.rows if row["Step"] == "load"] == expected
        assert {row["Updated"] for row in page.rows if row["Step"] == "touch"} == {"—"}
        assert sorted(str(one["rows"]["inserted"]) for one in loads if not one["is_shared"]) == expected


@pytest.mark.parametrize("system", ["sqlite", "duckdb", "postgresql"])
def test_tables_that_sql_names_have_it_as_a_reader(transactional_db, acme, viewer, tmp_path, request, system):
    url = request.getfixturevalue("postgres_url") if system == "postgresql" else f"{system}:///{tmp_path}/db"
    connect(acme, "db", url)
    tables = "CREATE TABLE a AS SELECT 1 AS n; CREATE TABLE b AS SELECT 1 AS n"
    query = "WITH c AS (SELECT n FROM A) SELECT n FROM c JOIN b USING (n)"
    for name, step in {
        "made": {"sql": {"connection": "db", "run": tables}},
        "copied": {
            "copy": {"from": {"connection": "db", "query": query}, "to": {"connection": "db", "table": "d"}}
        },
        "tidied": {"sql": {"connection": "db", "run": "DELETE FROM a WHERE n IN (SELECT n FROM d)"}},
    }.items():
        assert run_now(apply(acme, json.dumps({"name": name, "steps": [{"id": "a", **step}]}))).error == ""

    found = make_client(viewer).get("/api/v1/tables/").json()["results"]

    readers = {one["name"][-1].lower(): one["read_by"] for one in found}
    assert readers == {"a": ["copied"], "b": ["copied"], "d": ["tidied"]}
