"""A workflow's calendar, and the pages and API of back-fills."""

from datetime import datetime

from apps.execution.backfills.calendar import read_calendar
from apps.permissions.models import AuditEvent
from apps.runs.backfills import Backfill
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow
from tests.support.api import make_client
from tests.support.backfills import finish, march
from tests.support.cast import reload
from tests.support.pages import client_for
from tests.support.running import run_now, start


def save_on(day):
    Workflow.objects.update(created_at=datetime.fromisoformat(f"{march(day)}T00:00Z"))


def read(member, workflow, first, last):
    return [day.status for day in read_calendar(member, reload(workflow), march(first), march(last))]


def test_a_day_is_missing_only_if_it_was_due_and_its_run_would_have_been_kept(daily, operator):
    daily.edit(add="schedule: {cron: '0 2 * * 1-5'}")
    save_on(1)
    Tenant.objects.update(keep_runs_days=None)
    daily.remove(5)
    run_now(daily.workflow, for_date=march(4))
    run_now(daily.workflow, for_date=march(5))
    start(daily.workflow, for_date=march(6))
    start(daily.workflow, for_date=march(7), scope="test")

    week = ["not_due", "missing", "not_due", "not_due", "loaded", "failed", "running", "missing"]
    assert read(operator, daily.workflow, 0, 7) == week

    operator.role.own_runs_only = True
    assert read(operator, daily.workflow, 4, 4) == ["unknown"]
    Tenant.objects.update(keep_runs_days=30)
    assert read(daily.member, daily.workflow, 1, 4) == ["unknown", "not_due", "not_due", "loaded"]


def test_days_off_the_schedule_are_counted_wherever_the_backfill_is_shown(daily, operator):
    daily.edit(add="schedule: {cron: '0 2 * * 1'}")
    backfill = daily.start(1, 7)

    assert make_client(operator).get(f"/api/v1/backfills/{backfill.pk}/").json()["left_out"] == 6
    assert (
        "6 left out as not on the schedule"
        in client_for(operator).get(f"/t/acme/runs/backfills/{backfill.pk}/").text
    )


def test_the_pages_backfill_the_missing_days_and_retry_a_failed_one(daily, operator, viewer):
    save_on(1)
    Tenant.objects.update(keep_runs_days=None)
    loaded, client = run_now(daily.workflow, for_date=march(2)), client_for(operator)
    page = client.get("/t/acme/workflows/daily/?calendar-month=2024-03").text
    assert f'href="/t/acme/runs/{loaded.pk}/"' in page
    assert 'aria-label="2024-03-01: Missing"' in page
    assert "backfill/?first_day=2024-03-01&amp;last_day=2024-03-31&amp;reload=no" in page

    url = "/t/acme/workflows/daily/backfill/"
    form = {"first_day": "2024-03-01", "last_day": "2024-03-03", "parallel": 1, "reload": "no"}
    review = client.post(url, form)
    assert "2 days to run" in review.text
    form["reviewed"] = review.context["dialog"].reviewed
    assert "3 days to run" in client.post(url, form | {"reload": "yes"}).text
    assert not Backfill.objects.exists()

    daily.bar(3)
    progress = client.post(url, form).url
    finish()
    assert "barred" in client_for(viewer).get(progress).text
    assert client_for(viewer).post(f"{progress}retry/").status_code == 403
    daily.bar()
    client.post(f"{progress}retry/")
    finish()

    assert "3 of 3 days ended" in client.get(progress).text
    for verb, refusal in {"stop": "has already ended", "retry": "No day of", "resume": "No day of"}.items():
        dialog = client.get(f"{progress}{verb}/").text.partition("tp-dialog")[2]
        assert (refusal in dialog, "<button" in dialog) == (True, False)
    assert daily.loaded == [2, 1, 3]
    assert Run.objects.first().starter == operator.user
    events = AuditEvent.objects.filter(actor="operator").order_by("pk")
    assert [event.action for event in events] == ["backfill.start", "backfill.retry"]


def test_the_api_starts_stops_and_resumes_a_backfill(daily, operator):
    api, body = make_client(operator), {"from": "2024-03-01", "to": "2024-03-02"}

    def post(path, body):
        return api.post(f"/api/v1/{path}", body, content_type="application/json")

    assert post("workflows/daily/backfill/", body | {"dry_run": True}).json()["to_run"] == 2
    assert post("workflows/daily/backfill/", body | {"to": "2024-02-01"}).status_code == 400
    started = post("workflows/daily/backfill/", body).json()
    assert (started["status"], started["counts"]) == ("running", {"running": 1, "pending": 1})
    assert post(f"backfills/{started['id']}/stop/", {}).json()["status"] == "cancelled"
    assert post(f"backfills/{started['id']}/retry/", {}).status_code == 409
    assert post(f"backfills/{started['id']}/retry/", {"resume": True}).status_code == 202
    finish()

    [listed] = api.get("/api/v1/backfills/?workflow=daily").json()["results"]
    assert (listed["status"], listed["from"]) == ("success", "2024-03-01")
    days = api.get("/api/v1/workflows/daily/calendar/", body).json()["days"]
    assert days == api.get(f"/api/v1/backfills/{started['id']}/").json()["days"]
    assert api.get(f"/api/v1/runs/{days[0]['run']}/").json()["backfill"] == started["id"]
