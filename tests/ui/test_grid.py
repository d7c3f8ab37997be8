"""The shared grid, seen through the lists that use it."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.permissions.tokens import create_token
from tests.support.cast import connect, join
from tests.support.pages import add_log, add_node, add_run, add_workflow, client_for


def list_ids(response, grid="jobs"):
    assert response.status_code == 200
    return [int(pk) for pk in re.findall(rf'id="{grid}-row-(\d+)"', response.text)]


def test_search_and_status_narrow_a_list(acme, prices, viewer):
    good, bad = add_run(prices), add_run(prices, "failed", error="The disk is 100% full")
    other = add_run(add_workflow(acme, "orders"), "failed")
    client = client_for(viewer)

    def find(**query):
        return list_ids(client.get("/t/acme/runs/", query))

    assert find() == [other.pk, bad.pk, good.pk]
    assert find(status="failed") == [other.pk, bad.pk]
    assert find(q="PRICES", status="failed") == find(q=" disk  prices ") == find(q="%") == [bad.pk]
    assert find(q=f"#{good.pk}") == [good.pk]
    assert "No jobs found" in client.get("/t/acme/runs/", {"q": "9" * 30}).text


@pytest.mark.parametrize(
    "query",
    [
        {"status": "finished"},
        {"q": "a\0b"},
        {"q": "a" * 201},
        {"sort": "trace"},
        {"started_from": "yesterday"},
        {"id": "9" * 30},
    ],
)
def test_a_bad_filter_gives_a_message_and_no_rows(prices, viewer, query):
    add_run(prices)

    response = client_for(viewer).get("/t/acme/runs/", query)

    assert list_ids(response) == []
    assert "This filter cannot be used" in response.text


@pytest.mark.parametrize("query", ["size=7", "size=x", "columns=trace", "page=0", "page=99", "page=x"])
def test_a_bad_size_column_or_page_falls_back(prices, viewer, query):
    first, second = add_run(prices), add_run(prices)

    assert list_ids(client_for(viewer).get(f"/t/acme/runs/?{query}")) == [second.pk, first.pk]


def test_rows_without_a_value_sort_last_both_ways(prices, viewer):
    quick, queued = add_run(prices), add_run(prices, "queued")
    slow = add_run(prices, duration=timedelta(hours=1))
    client = client_for(viewer)

    assert list_ids(client.get("/t/acme/runs/?sort=duration")) == [quick.pk, slow.pk, queued.pk]
    assert list_ids(client.get("/t/acme/runs/?sort=-duration")) == [slow.pk, quick.pk, queued.pk]


def test_every_sort_link_works(prices, site_admin):
    add_run(prices)
    client = client_for(site_admin)

    for url in "/admin/runs/", "/t/acme/", "/t/acme/runs/":
        links = re.findall(r'id="(\w+)-sort-\w+" href="(.*?)"', client.get(url).text)
        assert len(links) > 5
        for grid, link in links:
            response = client.get(link, headers={"HX-Request": "true", "HX-Target": grid})
            assert len(list_ids(response, grid)) == response.text.count("aria-sort") == 1


def test_tied_rows_are_on_exactly_one_page(prices, viewer):
    runs = [add_run(prices).pk for _ in range(55)]
    client = client_for(viewer)

    first, second = (list_ids(client.get(f"/t/acme/runs/?sort=status&page={n}")) for n in (1, 2))

    assert len(first) == 50
    assert first + second == runs[::-1]


def test_times_are_in_the_tenants_zone_which_is_named(acme, prices, site_admin):
    acme.time_zone = "Asia/Kolkata"
    acme.save()
    add_run(prices, started_at=datetime(2026, 3, 1, 20, 0, 7, tzinfo=UTC))
    client = client_for(site_admin)

    assert re.search("Times in Asia/Kolkata.*>2026-03-02 01:30:07<", client.get("/t/acme/").text, re.S)
    assert re.search("Times in UTC.*>2026-03-01 20:00:07<", client.get("/admin/runs/").text, re.S)


def test_more_rows_cost_no_more_queries(acme, prices, operator, tenant_admin, site_admin):
    run = add_run(prices)
    routes = ["", "runs/", "workflows/", "workflows/prices/", f"runs/{run.pk}/", "connections/", "tokens/"]
    visits = [(client_for(operator), f"/t/acme/{route}") for route in routes]
    visits += [(client_for(tenant_admin), "/t/acme/members/")]
    visits += [(client_for(site_admin), f"/admin/{route}") for route in ("runs/", "members/", "connections/")]

    def add_rows(name):
        for workflow in prices, add_workflow(acme, name):
            add_run(workflow)
            add_run(workflow, "running")
            add_run(workflow, "failed", error="No")
        add_log(run, "Hello", node=add_node(run, name))
        connect(acme, name, "sqlite:////srv/data/shop.db")
        join(acme, name, "viewer")
        create_token(member=operator)

    def count_queries():
        counts = {}
        for client, url in visits:
            with CaptureQueriesContext(connection) as queries:
                assert client.get(url).status_code == 200
            # On SQLite, reading the database's clock takes no query.
            counts[url] = sum(one["sql"] != "SELECT clock_timestamp()" for one in queries)
        return counts

    add_rows("first")
    few = count_queries()
    for name in "abcd":
        add_rows(name)

    assert count_queries() == few
    assert max(few.values()) <= 25
