"""How quickly the 30-day dashboard answers on a big site, and how quickly runs are added to it."""

import time
from typing import Any

from benchmarks.harness import print_table
from benchmarks.portal.big_site import make_parser, open_big_site, sign_in, time_pages

FOLDED_RUNS = 2_000


def measure_rollups() -> float:
    """Runs a second, on the newest runs."""
    from apps.execution.models import RunChange
    from apps.monitoring.rollups import update_rollups
    from apps.runs.models import Run

    ids = Run.objects.values_list("pk", flat=True)[:FOLDED_RUNS]
    RunChange.objects.bulk_create(RunChange(run_id=pk) for pk in ids)
    started = time.monotonic()
    while RunChange.objects.exists():
        update_rollups()
    return FOLDED_RUNS / (time.monotonic() - started)


def measure_pages(server: Any, repeats: int) -> list[list[str]]:
    from benchmarks.portal.history import ANALYST, BIG_TENANT, SITE_ADMIN, add_rollups

    add_rollups()
    analyst, admin, home = sign_in(server, ANALYST), sign_in(server, SITE_ADMIN), f"/t/{BIG_TENANT}/"
    cases = [
        ("tenant, by source", analyst, f"{home}monitoring/?period=30d"),
        ("tenant, by workflow", analyst, f"{home}monitoring/?period=30d&by=workflow"),
        ("one source", analyst, f"{home}monitoring/sources/shop/?period=30d"),
        ("console, by source", admin, "/admin/monitoring/?period=30d"),
        ("console, by workflow", admin, "/admin/monitoring/?period=30d&by=workflow"),
    ]
    return time_pages(cases, repeats)


def main() -> None:
    options = make_parser(__doc__).parse_args()
    with open_big_site(options) as server:
        rows, rate = measure_pages(server, options.repeats), measure_rollups()
    print_table(["30 days", "median, ms", "p95, ms"], rows)
    print(f"\nRoll-ups: {rate:,.0f} runs a second")


if __name__ == "__main__":
    main()
