import re
from datetime import timedelta
from html import unescape

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.execution.agents import Reporter
from apps.execution.models import ProcessHeartbeat
from apps.tenants.models import Tenant
from apps.workflows.models import Freshness
from tests.health.fleet import add_tenants, fail, make_stale
from tests.support.pages import add_run, client_for


@pytest.fixture
def console(site_admin):
    return client_for(site_admin)


def list_tenants(response):
    return re.findall(r'id="fleet-tenant-([\w-]+)"', response.text)


def list_columns(response):
    return re.findall(r'class="tp-board-column" title="(.*?)"', response.text)


def list_cells(response):
    found = re.findall(
        r'class="tp-tile .*? href="(.*?)" aria-label="(.*?), (?:data from|no data)', response.text
    )
    return {unescape(label): url for url, label in found}


def read_totals(response):
    found = re.findall(r'id="fleet-total-(\w+)".*?<b>([\d,]+)</b>', response.text)
    return {health: count for health, count in found if count != "0"}


def test_the_worst_tenants_come_first_and_idle_ones_last(console):
    suspended, fine, stale, failing, worse = add_tenants(5)
    add_tenants(1, names=(), prefix="empty")
    run, _, _ = fail(failing), fail(worse), fail(suspended)
    make_stale(stale), make_stale(worse)
    Tenant.objects.filter(pk=suspended.pk).update(suspended_at=timezone.now())

    page = console.get("/admin/")

    assert list_tenants(page) == [
        worse.slug,
        failing.slug,
        stale.slug,
        fine.slug,
        "empty-000",
        suspended.slug,
    ]
    assert read_totals(page) == {"failing": "2", "stale": "2", "paused": "2", "ok": "4"}
    cells = list_cells(page)
    assert cells["Shop-003, orders: Failing"] == f"/t/shop-003/runs/{run.pk}/"
    assert cells["Shop-002, stock: Stale"] == "/t/shop-002/workflows/stock/"
    assert len(cells) == 8
    for text in "3 of 6 tenants need attention", "2 tenants: warehouse refused the connection":
        assert text in page.text
    assert re.search("No workflow yet.*Suspended since", page.text, re.S)


def test_of_two_tenants_with_as_many_failures_the_one_with_older_data_comes_first(console):
    recent, old = add_tenants(2)
    fail(recent), fail(old)
    Freshness.objects.filter(workflow__tenant=old).update(data_as_of=timezone.now() - timedelta(days=2))

    assert list_tenants(console.get("/admin/")) == [old.slug, recent.slug]


def test_totals_and_search_narrow_the_table_and_it_is_paged(console):
    tenants = add_tenants(30)
    fail(tenants[27]), make_stale(tenants[28])

    def find(query):
        return console.get(f"/admin/?{query}")

    assert list_tenants(find(""))[:3] == ["shop-027", "shop-028", "shop-000"]
    assert len({*list_tenants(find("")), *list_tenants(find("fleet-page=2"))}) == 30
    assert list(list_cells(find("fleet-health=stale"))) == ["Shop-028, stock: Stale"]
    assert read_totals(find("fleet-health=stale")) == {"failing": "1", "stale": "1", "ok": "58"}
    assert read_totals(find("fleet-q=ORD")) == {"failing": "1", "ok": "29"}
    assert list(list_cells(find("fleet-q=sto+005"))) == ["Shop-005, stock: OK"]
    assert list_tenants(find("fleet-tenant=shop-004")) == ["shop-004"]
    for nothing in "fleet-q=%00zq", "fleet-tenant=nobody", "fleet-health=paused":
        assert "No tenant or workflow matches" in find(nothing).text
    assert len(list_tenants(find("fleet-page=99999999999999999999&fleet-health=nonsense"))) == 5


def test_only_names_that_many_tenants_share_become_columns(console):
    tenants = add_tenants(30, names=("orders", *(f"{{}}-feed-{number:02}" for number in range(19))))
    fail(tenants[7], "shop-007-feed-18")

    page = console.get("/admin/")

    assert list_columns(page) == ["orders"]
    assert "Shop-007, shop-007-feed-18: Failing" in list_cells(page)
    assert 'href="/admin/?fleet-tenant=shop-007" data-go>7 more<' in page.text
    assert len(list_cells(console.get("/admin/?fleet-tenant=shop-007"))) == 20


def test_the_page_makes_a_fixed_number_of_queries(console):
    def count_queries(tenants):
        for tenant in tenants:
            fail(tenant, error=f"It failed in a way of its own, {'x' * tenant.pk}."), make_stale(tenant)
        console.get("/admin/")
        with CaptureQueriesContext(connection) as queries:
            assert console.get("/admin/").status_code == 200
        return len(queries)

    assert count_queries(add_tenants(2)) == count_queries(add_tenants(60, prefix="more")) <= 25


def test_it_says_first_when_the_scheduler_or_the_workers_are_down(console):
    def list_outages():
        return re.findall(r'role="alert">([^,<]+),', console.get("/admin/").text)

    assert list_outages() == ["The scheduler is not running", "No worker is running"]
    Reporter(ProcessHeartbeat.Kind.SCHEDULER).report()
    assert list_outages() == ["No worker is running"]
    Reporter(ProcessHeartbeat.Kind.WORKER, agent="default", concurrency=1).report()
    assert list_outages() == []
    assert "No tenants yet" in console.get("/admin/").text


def test_a_link_to_filtered_job_histories_still_leads_there(console):
    [tenant] = add_tenants(1)
    failed, done = fail(tenant), add_run(tenant.workflows.first())
    query = "status=failed&status=error&sort=-started&q=warehouse+failed"

    page = console.get(f"/admin/?{query}", follow=True)

    assert page.redirect_chain == [(f"/admin/runs/?{query}", 302)]
    assert f"jobs-row-{failed.pk}" in page.text
    assert f"jobs-row-{done.pk}" not in page.text
    assert 'href="/admin/runs/"' in console.get("/admin/").text


def test_names_and_errors_stay_text(console):
    markup = '"><img src=x>'
    [tenant] = add_tenants(1)
    Tenant.objects.update(name=f"Evil{markup}")
    fail(tenant, error=f"It broke on `{markup}`.", code="sql_error")
    [cause] = set(re.findall(r'"(/admin/causes/\w+/)"', console.get("/admin/").text))

    for url in "/admin/", f"/admin/?fleet-q={markup}&fleet-tenant={markup}", cause, f"{cause}restart/":
        text = console.get(url).text
        assert "<img src=x" not in text, url
        assert "&lt;img src=x" in text, url
