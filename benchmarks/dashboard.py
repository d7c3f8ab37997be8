"""How quickly the 30-day dashboard answers on a big site, and how quickly runs are folded into it."""

import argparse
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import print_table
from benchmarks.lists import open_big_site, sign_in, time_page
from tests.support.servers import Postgres

FOLDED_RUNS = 2_000


def measure_folding() -> float:
    """Runs a second, on the newest runs."""
    from apps.execution.models import RunChange
    from apps.monitoring.folding import fold_changes
    from apps.runs.models import Run

    ids = Run.objects.values_list("pk", flat=True)[:FOLDED_RUNS]
    RunChange.objects.bulk_create(RunChange(run_id=pk) for pk in ids)
    started = time.monotonic()
    while RunChange.objects.exists():
        fold_changes()
    return FOLDED_RUNS / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sqlite", action="store_true", help="100,000 runs on SQLite, not a million")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--database-url", help="an empty database to fill and keep, or one filled before")
    options = parser.parse_args()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="towpath-bench-")))
        url = options.database_url or ""
        if not url and not options.sqlite:
            url = stack.enter_context(Postgres().running()).create_database()
        server = stack.enter_context(open_big_site(folder, url, 100_000 if options.sqlite else 1_000_000))
        from benchmarks.history import ANALYST, BIG_TENANT, SITE_ADMIN, add_rollups

        add_rollups()
        analyst, admin, home = sign_in(server, ANALYST), sign_in(server, SITE_ADMIN), f"/t/{BIG_TENANT}/"
        rows = []
        for name, client, page in (
            ("tenant, by source", analyst, f"{home}monitoring/?period=30d"),
            ("tenant, by workflow", analyst, f"{home}monitoring/?period=30d&by=workflow"),
            ("one source", analyst, f"{home}monitoring/sources/shop/?period=30d"),
            ("console, by source", admin, "/admin/monitoring/?period=30d"),
            ("console, by workflow", admin, "/admin/monitoring/?period=30d&by=workflow"),
        ):
            rows.append([name, *(f"{ms:.0f}" for ms in time_page(client, page, options.repeats))])
            print(*rows[-1], sep="\t", flush=True)
        rate = measure_folding()
    print_table(["30 days", "median, ms", "p95, ms"], rows)
    print(f"\nFolding: {rate:,.0f} runs a second")


if __name__ == "__main__":
    main()
