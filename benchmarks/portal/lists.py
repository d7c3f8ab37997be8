"""How quickly pages, the API and commands list a big site's rows, and what a whole tenant's export costs."""

import json
import os
import re
import time
from statistics import median
from typing import Any

import httpx

from benchmarks.harness import print_table, read_peak_mb
from benchmarks.portal.big_site import make_parser, open_big_site, sign_in, time_page
from tests.support.processes import Towpath

AIM_MS = 200
FOR_ADMINS = re.compile(r"(api/)?(audit|channels|alert-[cdr]|allowances|members|invitations|roles)")
COMMANDS = (
    *(
        "tenant list",
        "runs --tenant {}",
        "runs --workflow orders-05 --tenant {}",
        "runs --status failed --tenant {}",
    ),
    *("runs --status waiting --tenant {}", "status --tenant {}", "status", "cause list", "search timed out"),
)


def generate(runs: int) -> None:
    from benchmarks.portal import records

    records.generate(runs)


def open_api(server: Any, username: str) -> httpx.Client:
    """A client of the big tenant's API."""
    from django.contrib.auth.models import User

    from apps.permissions.members import command_line_member
    from apps.permissions.tokens import create_token
    from apps.tenants.models import Tenant
    from benchmarks.portal.history import BIG_TENANT

    member = command_line_member(Tenant.objects.get(slug=BIG_TENANT))
    _, token = create_token(member=member, user=User.objects.get(username=username))
    return _make_client(f"{server.url}/api/v1/", token)


def open_site_api(server: Any) -> httpx.Client:
    from django.contrib.auth.models import User

    from apps.permissions.tokens import create_site_token
    from benchmarks.portal.history import SITE_ADMIN

    _, token = create_site_token(user=User.objects.get(username=SITE_ADMIN))
    return _make_client(f"{server.url}/api/v1/site/", token)


def _make_client(url: str, token: str) -> httpx.Client:
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)


def measure_lists(server: Any, repeats: int, only: str) -> list[tuple[str, list[tuple[float, float] | None]]]:
    """Time each case in the big tenant, as an operator where that is allowed, and on the whole site."""
    from benchmarks.portal.history import ANALYST, BIG_TENANT, SITE_ADMIN
    from benchmarks.portal.list_cases import Case, list_cases

    pages = {name: sign_in(server, name) for name in (ANALYST, SITE_ADMIN)}
    apis, site_api = {name: open_api(server, name) for name in pages}, open_site_api(server)

    def time_case(case: Case, *, in_tenant: bool) -> tuple[float, float]:
        user = ANALYST if in_tenant and not FOR_ADMINS.match(case.path) else SITE_ADMIN
        if not case.path.startswith("api/"):
            return time_page(
                pages[user], (f"/t/{BIG_TENANT}/" if in_tenant else "/admin/") + case.path, repeats
            )
        client, url = apis[user] if in_tenant else site_api, case.path.removeprefix("api/")
        if case.skip_to:  # A cursor belongs to a list and its order, whatever the filters.
            later = client.get(f"{url}&{case.skip_to}&limit=1").json()["next"]
            if later:  # A small site may have no such row.
                url += f"&cursor={httpx.URL(later).params['cursor']}"
        return time_page(client, url, repeats)

    results = []
    for case in list_cases():
        name = f"/{case.path}" + (f", from {case.skip_to}" if case.skip_to else "")
        if re.search(only, name):
            places = ((case.in_tenant, True), (case.in_console, False))
            times = [time_case(case, in_tenant=is_own) if exists else None for exists, is_own in places]
            results.append((name, times))
            print(name, *map(_format, times), sep="\t", flush=True)
    return results


def _format(times: tuple[float, float] | None) -> str:
    return f"{times[0]:.0f} / {times[1]:.0f}" if times else ""


def measure_commands(only: str) -> list[list[str]]:
    """`tenant list` reads next to nothing, so it shows what starting a command costs."""
    from benchmarks.portal.history import BIG_TENANT

    towpath, rows = Towpath(cwd=os.environ["TOWPATH_HOME"]), []
    for command in (one.format(BIG_TENANT) for one in COMMANDS):
        if re.search(only, f"towpath {command}"):
            seconds = []
            for _ in range(3):
                started = time.monotonic()
                towpath.run(*command.split())
                seconds.append(time.monotonic() - started)
            rows.append([f"towpath {command}", f"{median(seconds):.2f}"])
    return rows


def measure_exports(server: Any) -> list[list[str]]:
    from benchmarks.portal.history import ANALYST

    api = open_api(server, ANALYST)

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
    parser.add_argument(
        "--only", default="", help="a pattern for the cases, such as ^/api, towpath or export"
    )
    options = parser.parse_args()
    with open_big_site(options, generate=generate) as server:
        lists = measure_lists(server, options.repeats, options.only)
        commands = measure_commands(options.only)
        exports = measure_exports(server) if re.search(options.only, "export") else []
    rows = [[name, *map(_format, times)] for name, times in lists]
    print_table(["median / p95, ms", "tenant", "whole site"], rows)
    if slowest := [one[1] for _, times in lists for one in times if one]:
        met = sum(one < AIM_MS for one in slowest)
        print(f"{met} of {len(slowest)} cases have a p95 under {AIM_MS} ms.", end=" ")
        print(f"The middle one has {median(slowest):.0f} ms, and the slowest {max(slowest):.0f} ms.\n")
    print_table(["command", "median seconds"], commands)
    print_table(["export", "rows", "seconds", "peak MB"], exports)


if __name__ == "__main__":
    main()
