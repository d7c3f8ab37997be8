import re

from apps.core.formats import format_time
from apps.runs.models import Run
from tests.support.cast import LOAD_PRICES, apply, reload
from tests.support.pages import add_run, add_workflow, client_for


def test_run_now_starts_a_run_and_opens_it(prices, operator):
    response = client_for(operator).post("/t/acme/workflows/prices/run/")

    run = Run.objects.get()
    assert response.url == f"/t/acme/runs/{run.pk}/"
    assert (run.workflow, run.started_by) == (prices, "operator")


def test_a_viewer_cannot_run(prices, viewer):
    client = client_for(viewer)

    response = client.post("/t/acme/workflows/prices/run/")

    assert response.status_code == 403
    assert "lacks the permission: run" in response.text
    assert not Run.objects.exists()
    assert 'aria-disabled="true" title="Your role may not run lake workflows."' in client.get("/t/acme/").text


def test_the_definition_needs_view_objects(prices, viewer, operator):
    assert "path: prices.csv" in client_for(operator).get("/t/acme/workflows/prices/").text
    assert "prices.csv" not in client_for(viewer).get("/t/acme/workflows/prices/").text


def test_data_transforms_shows_the_last_run_its_error_and_the_last_success(acme, prices, viewer):
    add_run(prices)
    success, failure = add_run(prices), add_run(prices, "failed", error="Disk full")
    recovered = add_workflow(acme, "orders")
    add_run(recovered, "failed", error="Long fixed")
    add_run(recovered)
    client = client_for(viewer)

    text = client.get("/t/acme/workflows/?status=failed").text

    assert re.findall(r"/runs/(\d+)/", text) == [str(failure.pk), str(success.pk)]
    assert "Disk full" in text
    assert "Long fixed" not in client.get("/t/acme/workflows/").text


def test_a_workflows_page_shows_its_schedule_and_switches_it(acme, prices, operator, viewer):
    client, url = client_for(operator), "/t/acme/workflows/prices/"
    assert "<dt>Schedule</dt><dd>None</dd>" in client.get(url).text
    schedule = apply(acme, LOAD_PRICES + "    schedule: {every: 15m}").schedule
    assert "None while it is off" in client.get(url).text

    page = client.post(f"{url}schedule/", {"enabled": "true"}, headers={"Referer": url}, follow=True)

    panel = page.context["panels"]["schedule"]
    expected = (
        format_time(reload(schedule).next_slot),
        'aria-checked="true"',
        "by operator",
        "is not running",
    )
    assert [text for text in expected if text not in panel] == []
    assert "disabled" in client_for(viewer).get(url).context["panels"]["schedule"]


def test_an_impossible_name_is_not_found(viewer):
    assert client_for(viewer).get("/t/acme/workflows/a%00b/").status_code == 404


def test_archive_and_restore_are_offered_only_where_they_apply(prices, editor):
    client, url = client_for(editor), "/t/acme/workflows/prices/"
    assert "prices is not archived." in client.get(f"{url}restore/").text

    client.post(f"{url}archive/")

    assert "prices is archived already." in client.get(f"{url}archive/").text
