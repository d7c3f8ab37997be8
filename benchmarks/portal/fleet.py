"""How quickly Fleet answers for 500 tenants of 20 workflows, few or all failing. The aim is p95 < 200 ms."""

import random
from datetime import timedelta
from functools import partial
from typing import Any

from benchmarks.harness import print_table
from benchmarks.portal.big_site import make_parser, open_big_site, sign_in, time_pages

STALE_PERCENT, PAUSED_PERCENT, NEVER_RUN_PERCENT = 5, 2, 1
ERRORS = (
    ("connection_failed", "Connection warehouse failed: Connection refused. Check that it is reachable."),
    ("connection_failed", 'Connection shop failed: password authentication failed for user "etl_{number}".'),
    ("missing_file", "No file in connection inbox matches {slug}/{name}-2026-01-{number}.csv. Check it."),
    ("undefined_table", 'PostgreSQL (shop) said: relation "s{number}.{name}" does not exist. Check it.'),
    ("check_failed", "The check found {number} rows where there should be none."),
)


def generate(runs: int, *, tenants: int, workflows: int = 20) -> None:
    """Add the history, and give each workflow a daily schedule, an `expect` and a health drawn by lot."""
    from django.utils import timezone

    from apps.workflows.freshness import plan
    from apps.workflows.models import Freshness, LastOutcome, Schedule, Workflow
    from benchmarks.portal import history

    history.generate(runs, tenants, workflows)
    now, lots = timezone.now(), random.Random(1)
    last_runs, rows, schedules = find_last_runs(), [], []
    for workflow in Workflow.objects.select_related("tenant"):
        run = last_runs.get(workflow.pk)
        is_stale, is_paused = lots.random() < STALE_PERCENT / 100, lots.random() < PAUSED_PERCENT / 100
        row = Freshness(workflow=workflow, max_age="26h", rule={"every": "24h"}, slots_since=now)
        if run and lots.random() > NEVER_RUN_PERCENT / 100:
            row.data_as_of = row.ended_well_at = now - timedelta(hours=lots.uniform(0, 20) + 30 * is_stale)
            row.last_run, row.last_outcome = run, LastOutcome.NO_WORK if is_stale else LastOutcome.NEW_DATA
        plan(row)
        rows.append(row)
        slot = {} if is_paused else {"is_enabled": True, "next_slot": now + timedelta(hours=20)}
        schedules.append(Schedule(workflow=workflow, rule=row.rule, time_zone=row.time_zone, **slot))
    Freshness.objects.bulk_create(rows)
    Schedule.objects.bulk_create(schedules)


def find_last_runs() -> dict[int, int]:
    from django.db.models import Max

    from apps.runs.models import Run

    ended = Run.objects.regular().exclude(finished_at=None).order_by()
    return dict(ended.values_list("workflow").annotate(Max("pk")))


def fail(percent: int) -> None:
    """Make the last run of that share of the workflows fail, and no other run."""
    from django.db import connection

    from apps.runs.models import Run

    lots, failures = random.Random(2), []
    last_runs = Run.objects.filter(pk__in=find_last_runs().values()).order_by("pk")
    for pk, slug, name in last_runs.values_list("pk", "tenant__slug", "workflow_name"):
        if lots.random() < percent / 100:
            code, error = lots.choice(ERRORS)
            error = error.format(slug=slug, name=name, number=lots.randint(10, 28))
            failures.append(Run(pk=pk, error_code=code, error=error))
    Run.objects.unresolved().update(is_unresolved=False)
    Run.objects.bulk_update(failures, ["error_code", "error"], batch_size=200)
    failed = Run.objects.filter(pk__in=[run.pk for run in failures])
    failed.update(status="failed", is_unresolved=True, error_step="load")
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM ANALYZE")


def measure(server: Any, repeats: int) -> list[list[str]]:
    from apps.health.causes import list_causes
    from benchmarks.portal.history import SITE_ADMIN

    admin, refresh, cause = sign_in(server, SITE_ADMIN), sign_in(server, SITE_ADMIN), list_causes()[0]
    refresh.headers.update({"HX-Request": "true", "HX-Target": "fleet"})
    cases = [
        ("Fleet", admin, "/admin/"),
        ("its update", refresh, "/admin/"),
        ("its tenth page", admin, "/admin/?fleet-page=10"),
        ("only stale", admin, "/admin/?fleet-health=stale"),
        ("a search", admin, "/admin/?fleet-q=orders"),
        (f"a cause with {len(cause.failures):,} runs", admin, f"/admin/causes/{cause.id}/"),
        ("the dialog that restarts them", admin, f"/admin/causes/{cause.id}/restart/"),
    ]
    return time_pages(cases, repeats)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tenants", type=int, default=500)
    parser.add_argument("--runs", type=int, default=300_000, help="30 for each workflow")
    parser.add_argument("--failing", type=int, nargs="+", default=[5, 100], help="percentages of workflows")
    parser.set_defaults(repeats=100)
    options = parser.parse_args()
    rows = []
    with open_big_site(options, options.runs, partial(generate, tenants=options.tenants)) as server:
        for percent in options.failing:
            fail(percent)
            rows += [[f"{percent}%", *row] for row in measure(server, options.repeats)]
    print_table(["failing", "page", "median, ms", "p95, ms"], rows)


if __name__ == "__main__":
    main()
