import re
from datetime import UTC, datetime
from html import escape

from apps.runs.status import Status
from apps.runs.templatetags.runs import LOOKS
from apps.workflows.models import Version, Workflow
from tests.support.cast import connect
from tests.support.pages import add_log, add_node, add_run, add_workflow, client_for

MARKUP = '"><img src=x>'


def test_a_failed_run_leads_with_its_error(prices, operator, viewer):
    run = add_run(
        prices, "failed", error_step="load", error_code="no_file", error="It is missing.", trace="SELECT 1"
    )
    add_node(run, "load", "failed")

    text = client_for(operator).get(f"/t/acme/runs/{run.pk}/").text

    assert re.search(r"“load” failed.*no_file.*It is missing\..*<details.*SELECT 1.*id=\"pane\"", text, re.S)
    assert "SELECT 1" not in client_for(viewer).get(f"/t/acme/runs/{run.pk}/").text


def test_markup_shows_as_text(acme, prices, site_admin):
    acme.name = MARKUP
    acme.save()
    Workflow.objects.update(description=MARKUP, source_module=MARKUP)
    Version.objects.update(source=MARKUP, created_by=MARKUP)
    words = dict.fromkeys(["error", "error_code", "trace"], MARKUP)
    run = add_run(prices, "failed", error_step=MARKUP, started_by=MARKUP, **words)
    add_log(run, MARKUP, node=add_node(run, MARKUP, "failed", **words))
    client = client_for(site_admin)

    for route in "", "workflows/prices/", f"runs/{run.pk}/", f"runs/?q={MARKUP}", f"runs/?status={MARKUP}":
        text = client.get(f"/t/acme/{route}").text
        assert "<img src=x" not in text, route
        assert escape(MARKUP) in text
    for url in "/admin/runs/", "/admin/tenants/", f"/admin/tenants/{acme.pk}/change/", "/admin/connections/":
        assert "<img src=x" not in client.get(url).text, url


def test_all_job_histories_links_each_run_to_its_tenant(prices, globex, site_admin):
    connect(globex, "warehouse", "sqlite:////srv/data/globex.db")
    ours, theirs = add_run(prices), add_run(add_workflow(globex, "prices"))
    client = client_for(site_admin)

    def find(query):
        return re.findall(r'href="([^"]*)">prices<', client.get(f"/admin/runs/?q={query}").text)

    assert find("") == [f"/t/globex/runs/{theirs.pk}/", f"/t/acme/runs/{ours.pk}/"]
    assert find("acme") == [f"/t/acme/runs/{ours.pk}/"]


def test_a_skipped_run_says_when_it_was_due(prices, viewer):
    add_run(prices, "skipped", started_at=None, queued_at=datetime(2026, 3, 1, 2, 30, tzinfo=UTC))

    assert "2026-03-01 02:30:00</time></i>" in client_for(viewer).get("/t/acme/runs/").text


def test_every_status_has_an_icon_of_its_own():
    assert len({LOOKS[status][1] for status in Status}) == len(Status)
