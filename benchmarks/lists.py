"""How quickly the lists of runs answer on a big site, and what an export of a whole tenant costs."""

import json
import re
import time
from datetime import date, timedelta
from typing import Any

import httpx

from benchmarks.big_site import make_parser, open_big_site, sign_in, time_page
from benchmarks.harness import print_table, read_peak_mb

DAY = date.today() - timedelta(days=200)
FILTERS = (
    *("status=failed", "status=running", "status=success&status=warning", "status=waiting"),
    *("workflow=orders-05", "scope=test", "all_scopes=1", "execution_type=manual", "restarted=yes"),
    *("version=2", "duration_from=3400", "duration_from=10&duration_to=600", "records_from=99990"),
    *(f"{name}_from={DAY}&{name}_to={DAY}" for name in ("started", "finished", "for_date")),
    *("time_from=23:00&time_to=01:00", "time_from=03:00&time_to=03:01", "trigger=listener"),
    *("started_by=analyst", "mine=1", "agent=premises", "id=70000", "external_id=ticket-7000"),
    *("note=finance", "parameters=region-17", "error=duplicate", "metrics=timed out", "metrics=490000"),
    *("metrics=nowhere", "file_metrics=batch-7000", "file_metrics=incoming"),
    f"status=failed&workflow=orders-05&started_from={DAY}&sort=-duration",
)
SEARCHES = ("orders", "timed out", "stock failed", "finance", "70000", str(DAY), "nowhere", "zq")


def measure_pages(server: Any, repeats: int, only: str) -> list[list[str]]:
    from apps.runs.web.filters import SORT_KEYS
    from benchmarks.history import ANALYST, BIG_TENANT, SITE_ADMIN

    sorts = [
        *(sign + key for key in SORT_KEYS for sign in ("", "-")),
        "status,-duration",
        "workflow,-started",
    ]
    queries = ["", "page=100", *FILTERS, *(f"q={q}" for q in SEARCHES), *(f"sort={key}" for key in sorts)]
    analyst, admin, home = sign_in(server, ANALYST), sign_in(server, SITE_ADMIN), f"/t/{BIG_TENANT}/"
    cases = [(f"?{query}", f"{home}runs/?{query}", f"/admin/runs/?{query}") for query in queries]
    cases += [(f"?{query}", "", f"/admin/runs/?{query}") for query in ("tenant=tenant-07", "sort=tenant")]
    cases += [(f"/{page}", home + page, "") for page in ("", "workflows/", "locks/")]
    rows = []
    for name, *urls in cases:
        if re.search(only, name):
            pairs = zip((analyst, admin), urls, strict=True)
            times = [time_page(client, url, repeats) if url else None for client, url in pairs]
            rows.append([name, *(f"{one[0]:.0f} / {one[1]:.0f}" if one else "" for one in times)])
            print(*rows[-1], sep="\t", flush=True)
    return rows


def measure_exports(server: Any) -> list[list[str]]:
    from apps.permissions.models import Member
    from apps.permissions.tokens import create_token
    from benchmarks.history import ANALYST

    _, token = create_token(member=Member.objects.get(user__username=ANALYST))
    headers = {"Authorization": f"Bearer {token}"}
    api = httpx.Client(base_url=f"{server.url}/api/v1/", headers=headers, timeout=120, trust_env=False)

    def describe(name: str, rows: int, started: float, process: str) -> list[str]:
        peak = max(read_peak_mb(pid) for pid, command in server.members().items() if process in command)
        return [name, f"{rows:,}", f"{time.monotonic() - started:.1f}", f"{peak:.0f}"]

    started = time.monotonic()
    with api.stream("GET", "runs/export.csv") as response:
        lines = sum(chunk.count(b"\n") for chunk in response.raise_for_status().iter_bytes())
    results = [describe("CSV", lines - 1, started, "towpath-web")]

    started = time.monotonic()
    export = api.get("runs/export.xlsx").raise_for_status().json()
    while not export["file"]:
        if export["error"]:
            raise SystemExit(json.dumps(export))
        time.sleep(0.25)
        export = api.get(export["url"]).json()
    api.get(export["file"]).raise_for_status()
    return [*results, describe("Excel", export["written"], started, "towpath-export")]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases to run; `export` is one")
    options = parser.parse_args()
    with open_big_site(options) as server:
        pages = measure_pages(server, options.repeats, options.only)
        exports = measure_exports(server) if re.search(options.only, "export") else []
    print_table(["median / p95, ms", "tenant", "console"], pages)
    print()
    print_table(["export", "rows", "seconds", "peak MB"], exports)


if __name__ == "__main__":
    main()
