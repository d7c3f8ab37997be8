"""How soon the runs start and end when many schedules are due at the same moment.

Each of 50 tenants has its own SQLite file. The benchmark sets every schedule's next slot to the same second,
and fails unless each schedule made exactly one run, whose one step succeeded.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from apps.ops.startup import set_up_django
from benchmarks.harness import STACKS, Site, open_site, print_table, stop_on_signals
from benchmarks.runs.orchestration import STEPS, TowpathRunner
from benchmarks.runs.shapes import WARM_UP, poll, time_run

SCHEDULES = 1000
TENANTS = 50
TARGET_SECONDS = 60


@dataclass(frozen=True)
class Delays:
    """Seconds from the slot until it was true of every run."""

    created: float
    begun: float
    finished: float


def time_schedules(site: Site, count: int) -> Delays:
    time_run(TowpathRunner(site, []), WARM_UP)
    # A process can load Django's settings only once, and each stack has its own.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, _join_site, (site.towpath.env,)) as portal:
        portal.submit(_add_schedules, site.files, count).result()
        slot = portal.submit(_bring_slot_forward).result()
        poll(lambda: portal.submit(_have_ended, count).result() or None, "the scheduled runs")
        return portal.submit(_read_delays, slot, count).result()


def _join_site(env: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(env)
    set_up_django()


def _add_schedules(folder: Path, count: int) -> None:
    from apps.connections.services import add_connection
    from apps.permissions.members import command_line_member
    from apps.permissions.provision import create_tenant
    from apps.workflows.services import apply_workflow

    # Half a day away, so that no slot but the benchmark's comes due.
    schedule = {"cron": f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", "enabled": True}
    for tenant in range(min(TENANTS, count)):
        member = command_line_member(create_tenant(slug=f"tenant-{tenant}"))
        add_connection(member=member, name="lite", url=f"sqlite:///{folder}/tenant-{tenant}.db")
        for number in range(tenant, count, TENANTS):
            workflow = {
                "name": f"nightly-{number}",
                "schedule": schedule,
                "steps": [{"id": "step", **STEPS["sql"]}],
            }
            apply_workflow(member=member, source=json.dumps(workflow))


def _bring_slot_forward() -> datetime:
    from apps.workflows.models import Schedule

    slot = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2)
    Schedule.objects.update(next_slot=slot)
    return slot


def _have_ended(count: int) -> bool:
    from apps.runs.models import Run

    return Run.objects.filter(slot__isnull=False, finished_at__isnull=False).count() >= count


def _read_delays(slot: datetime, count: int) -> Delays:
    from django.db.models import Max

    from apps.nodes.models import Node
    from apps.runs.models import Run
    from apps.workflows.models import Schedule

    runs = Run.objects.filter(workflow__in=Schedule.objects.values("workflow"))
    nodes = Node.objects.filter(run__in=runs)
    counts = {
        "runs": runs.count(),
        "workflows that succeeded": runs.filter(slot=slot, status="success")
        .values("workflow")
        .distinct()
        .count(),
        "nodes": nodes.count(),
        "runs whose step succeeded": nodes.filter(status="success").values("run").distinct().count(),
        "schedules that moved on": Schedule.objects.filter(last_slot=slot, next_slot__gt=slot).count(),
    }
    if set(counts.values()) != {count}:
        raise SystemExit(f"Each of {count:,} schedules should have fired once, but there are {counts}.")
    lasts = (
        runs.aggregate(last=Max("queued_at")),
        nodes.aggregate(last=Max("started_at")),
        runs.aggregate(last=Max("finished_at")),
    )
    return Delays(*((found["last"] - slot).total_seconds() for found in lasts))


def compare_schedules(count: int = SCHEDULES, stacks: Sequence[str] = STACKS) -> None:
    rows = []
    for stack in stacks:
        with open_site(production=stack == "production") as site:
            delays = time_schedules(site, count)
        figures = (f"{seconds:.1f}" for seconds in (delays.created, delays.begun, delays.finished))
        is_met = delays.begun <= TARGET_SECONDS
        rows.append([f"Towpath, {stack}", *figures, f"begun in {TARGET_SECONDS}", "yes" if is_met else "no"])
    title = f"{count:,} schedules, seconds after the slot"
    print_table([title, "last run created", "last step begun", "last run finished", "target", "met"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stack", choices=STACKS, help="both, unless given")
    parser.add_argument("--schedules", type=int, default=SCHEDULES)
    options = parser.parse_args()
    compare_schedules(options.schedules, [options.stack] if options.stack else STACKS)


if __name__ == "__main__":
    stop_on_signals()
    main()
