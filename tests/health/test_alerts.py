from datetime import timedelta

import pytest
from django.utils import timezone

from apps.alerts.ended_runs import evaluate_ended_runs
from apps.alerts.models import Delivery, Incident, Watch
from apps.alerts.overdue import check_overdue
from apps.alerts.periodic import watch_for_alerts
from apps.alerts.routes import route_incidents
from apps.alerts.services import dismiss, save_channel, save_rule
from apps.alerts.stale import check_stale
from apps.execution.models import RunChange
from apps.execution.outbox import publish_end
from apps.ops.retention import work_on_retention
from apps.permissions.members import command_line_member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Freshness, Workflow
from tests.support.cast import PRICES, apply
from tests.support.health import apply_with, judge
from tests.support.openlineage import make_event, send
from tests.support.orders import LOAD_ORDERS
from tests.support.pages import add_run
from tests.support.running import run_now
from tests.support.verification import verify

pytestmark = pytest.mark.django_db(transaction=True)

DAILY = "expect: {max_age: 26h}"


def sweep(**later):
    now = timezone.now() + timedelta(**later)
    evaluate_ended_runs()
    check_overdue(now)
    check_stale(now)
    route_incidents(now)
    return sorted(Incident.objects.filter(closed_at=None).values_list("kind", flat=True))


def listen(admin, name="team", **rule):
    channel = save_channel(actor=admin, name=name, medium="email", recipients=["ana@example.com"])
    save_rule(actor=admin, channel=channel, **rule)


def test_a_stale_alert_is_sent_once_and_recovers_with_new_data(acme, prices, inbox, tenant_admin):
    listen(tenant_admin)
    prices = apply_with(acme, DAILY)
    _, again = run_now(prices), run_now(prices)
    assert [sweep(hours=hours) for hours in (25, 27, 28)] == [[], ["stale"], ["stale"]]
    reason = judge(prices, hours=27).reason

    (inbox / "prices.csv").write_text(PRICES + "A-4,Pole,3.00\n")
    run_now(prices)

    assert sweep() == []
    assert [(one["event"], one["reason"], one["run"]) for one in Delivery.objects.get().events] == [
        ("opened", reason, again.pk),
        ("recovered", "Its data is as fresh as expected.", again.pk),
    ]


def test_the_scheduler_opens_it_and_a_suspension_closes_it(acme, prices):
    apply_with(acme, DAILY)
    Freshness.objects.update(stale_at=timezone.now() - timedelta(minutes=1))
    watch_for_alerts()
    assert Incident.objects.get().reason.count("and it has none. No run has ended yet") == 1
    Tenant.objects.update(suspended_at=timezone.now())
    assert (sweep(), Incident.objects.get().recovery) == ([], "The tenant was suspended.")


def test_it_does_not_repeat_a_late_alert_unless_a_channel_would_hear_nothing(acme, prices, tenant_admin):
    listen(tenant_admin)
    apply_with(acme, DAILY, "schedule: {every: 1h, enabled: true}")
    assert sweep(hours=27) == ["late"]
    listen(tenant_admin, "pager", kinds=["stale"])
    assert sweep(hours=27) == ["late", "stale"]


@pytest.mark.parametrize(("keys", "kind"), [("", "missing"), (DAILY, "stale")])
def test_it_takes_the_place_of_the_learned_alerts(acme, prices, keys, kind):
    prices, now = apply_with(acme, keys), timezone.now()
    for days in range(20, -1, -1):
        add_run(prices, finished_at=now - timedelta(days=days))
    Run.objects.update(trigger="api")
    Watch.objects.create(workflow=prices, judged_until=now, look_at=now)
    assert sweep(days=3) == [kind]


def test_differences_are_a_failure_until_their_alert_is_dismissed(acme, shop, warehouse, operator):
    run_now(orders := apply(acme, LOAD_ORDERS.replace("mode: append", "mode: merge, key: id")))
    warehouse.query("UPDATE orders SET item = 'x' WHERE id = 1")
    run = verify(orders)
    found = judge(orders)
    assert (found.health, found.run_id, sweep()) == ("failing", run.pk, ["differences"])
    assert found.reason == "Verify found 1 row that differs from the source, in 1 table."

    dismiss(member=operator, incident=Incident.objects.get())
    assert judge(orders).health == "ok"
    verify(orders)
    assert (judge(orders).health, sweep()) == ("failing", ["differences"])


def test_retention_keeps_each_failure_whose_work_is_still_undone(acme, prices):
    long_ago = timezone.now() - timedelta(days=500)

    def end(work, status="failed"):
        run = add_run(prices, status, finished_at=long_ago, work_key=work, is_unresolved=status == "failed")
        publish_end(run.pk, status)
        evaluate_ended_runs()
        RunChange.objects.all().delete()
        return run

    repeated, monday, tuesday = end("monday"), end("monday"), end("tuesday")
    Tenant.objects.update(retention_due_at=long_ago)
    work_on_retention()
    Run.objects.filter(pk=tuesday.pk).update(is_unresolved=False)
    end("tuesday", "success")

    assert not Run.objects.contains(repeated)
    assert (Incident.objects.get().closed_at, judge(prices).run_id) == (None, monday.pk)


def test_another_tools_job_is_stale_from_its_missing_alert_until_it_reports(acme):
    def report(days_ago):
        at = (timezone.now() - timedelta(days=days_ago)).isoformat()
        event = make_event(f"run {days_ago}", "COMPLETE", 0, name="job") | {"eventTime": at}
        send(command_line_member(acme), event)

    for days_ago in range(10, 0, -1):
        report(days_ago)
    job = Workflow.objects.get()
    assert (sweep(), judge(job).health) == ([], "ok")

    assert sweep(days=1) == ["missing"]
    Tenant.objects.update(time_zone="Asia/Tokyo")
    found = judge(job, days=2)
    assert (found.health, found.reason) == (
        "stale",
        "It has been silent for longer than usual. No run has come since.",
    )

    report(0)
    assert (sweep(), judge(job, days=2).health) == ([], "ok")
