"""Every list's search finds what its rows show, and nothing that is hidden from the viewer."""

import logging
import random
import re
from html import unescape

import pytest
from django.utils.html import strip_tags

from tests.support.api import make_client
from tests.support.pages import add_log, add_node, add_run, add_workflow, client_for
from tests.support.search import MARK

COLUMNS = "columns=workflow,status,external_id,parameters,note,started_by"
TENANT_LISTS = [f"runs/?{COLUMNS}", "workflows/?", "tables/?", "alerts/?", "locks/?"]
LISTS = {
    "own": TENANT_LISTS,
    "lake": TENANT_LISTS,
    "admin": [*TENANT_LISTS, "audit/?", "connections/?"],
    "site": [f"runs/?{COLUMNS}", "alerts/?", "locks/?", "audit/?", "connections/?", "records/runs/?"],
}
ROW = re.compile(
    r'<tbody [^>]*data-id="(\d+)"(.*?)</tbody>|<tr[^>]*>((?:(?!</tr>).)*?/(\d+)/change/.*?)</tr>', re.S
)


def read_rows(client, url, text=""):
    response = client.get(
        url.partition("?")[0], query_params={"q": text, **dict(re.findall(r"(\w+)=(.*)", url))}
    )
    assert response.status_code == 200
    return {row[0] or row[3]: row[1] or row[2] for row in ROW.findall(response.text)}


def list_words(row):
    """Return a row's made-up words with the punctuation around them, and its badges."""
    badges = re.findall(r'class="tp-status tp-[^>]*>(?:<span[^>]*></span>)?([^<]+)', row)
    shown = unescape(strip_tags(re.sub(r"</(td|th|small)>", " ", row.partition(">")[2])))
    return {word for word in shown.split() if MARK.search(word)} | set(map(str.strip, badges))


@pytest.mark.parametrize("who", ["admin", "site"])
def test_each_word_that_a_row_shows_finds_it(marked_site, who):
    client, home = client_for(marked_site.viewers[who][0]), "/admin/" if who == "site" else "/t/acme/"
    for route in LISTS[who]:
        rows = [(pk, list_words(row)) for pk, row in read_rows(client, home + route).items()]
        # Every word must match, so one search tries all of a row's.
        shapes = {len(words): (pk, words) for pk, words in rows if any(map(MARK.search, words))}
        assert shapes, route
        for pk, words in shapes.values():
            text = " ".join(sorted(words)).swapcase()
            found = read_rows(client, home + route, text)
            assert pk in found, (route, text)
            assert len(found) < len(rows), (route, text)


@pytest.mark.parametrize("who", ["own", "lake", "admin"])
def test_a_hidden_word_finds_nothing_in_the_api_or_an_export(marked_site, who):
    member, areas = marked_site.viewers[who]
    api = make_client(member)
    nested = marked_site.runs[0]
    inner = MARK.findall(" ".join(nested.nodes.exclude(nested_types="").values_list("path", "error")[0]))[1:]
    hidden = [word for word, area in marked_site.areas.items() if area not in areas]
    routes = ["runs/", "tables/", "alerts/", "locks/"]

    for word in [*inner, *random.Random(who).sample(hidden, 5)]:
        is_seen = marked_site.areas[word] in areas
        found = {route: api.get(f"/api/v1/{route}", {"q": word}).json()["results"] for route in routes}
        lines = api.get("/api/v1/runs/export.csv", {"q": word}).getvalue().decode().splitlines()[1:]
        assert [run["id"] for run in found["runs/"]] == [nested.pk] * is_seen
        assert (len(lines), len(found["alerts/"])) == (is_seen, is_seen)
        assert found["tables/"] == found["locks/"] == []


def test_the_pages_and_the_log_hide_a_nested_error_too(marked_site):
    nested = marked_site.runs[0]
    inner = nested.nodes.exclude(nested_types="").get()
    step = inner.path.rpartition("/")[2]
    for who, is_seen in ("lake", False), ("admin", True):
        client = client_for(marked_site.viewers[who][0])
        for route in "runs/?", "workflows/?", "alerts/?":
            assert len(read_rows(client, f"/t/acme/{route}", inner.error)) == is_seen, (who, route)
        log = client.get(f"/t/acme/runs/{nested.pk}/log/download/", {"q": step}).getvalue()
        assert bool(log) == is_seen


def test_a_table_is_not_found_by_a_hidden_workflow_that_reads_it(marked_site):
    shown, hidden = (marked_site.runs[place].workflow for place in (1, 2))
    use = shown.table_uses.get()
    hidden.table_uses.update(identity=use.identity, name=use.name, is_read=True)

    for who, names in ("lake", []), ("admin", [use.name]):
        found = make_client(marked_site.viewers[who][0]).get("/api/v1/tables/", {"q": hidden.name})
        assert [table["name"] for table in found.json()["results"]] == names


def test_the_log_is_searched_in_each_column(prices, viewer, tenant_admin):
    run = add_run(prices, "failed")
    fetch, load = (
        add_node(run, "fetch"),
        add_node(run, "Übertrag", "failed", error="No room", trace="in commit"),
    )
    add_log(run, "Read row 17", "17 is no row", node=fetch)
    add_log(run, "Wrote row 17", node=load)
    add_log(run, "No room", node=load, level=logging.ERROR)

    def find(text, member=tenant_admin):
        log = client_for(member).get(f"/t/acme/runs/{run.pk}/log/download/", {"q": text}).getvalue().decode()
        return [line.split(maxsplit=3)[3] for line in log.splitlines() if not line.startswith(" ")]

    assert find("ROW 17") == ["Read row 17", "Wrote row 17"]
    assert find("übertrag") == ["Wrote row 17", "No room"]
    assert find("17 übertrag") == ["Wrote row 17"]
    assert find("error") == find("in commit") == ["No room"]
    assert find("in commit", viewer) == []


def test_a_row_is_found_by_the_status_that_it_shows(prices, viewer):
    undone, kept = add_run(prices, undo_status="undone"), add_run(prices)
    add_workflow(viewer.tenant, "idle")
    client = client_for(viewer)

    assert list(read_rows(client, "/t/acme/runs/?", "undone")) == [str(undone.pk)]
    assert list(read_rows(client, "/t/acme/runs/?", "success")) == [str(kept.pk)]
    assert list(read_rows(client, "/t/acme/workflows/?", "success")) == [str(prices.pk)]
    assert len(read_rows(client, "/t/acme/workflows/?", "idle never run")) == 1
