"""A site with a long history, and timing its pages."""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from apps.ops.startup import set_up_django
from benchmarks.harness import LASTING, stop_on_signals
from tests.support.processes import Towpath
from tests.support.servers import Postgres


def make_parser(description: str | None, *, can_keep: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sqlite", action="store_true", help="on SQLite, with 100,000 runs at most")
    parser.add_argument("--repeats", type=int, default=20)
    parser.set_defaults(database_url="")
    if can_keep:
        parser.add_argument(
            "--database-url", default="", help="an empty database to keep, or one filled before"
        )
    return parser


@contextmanager
def open_big_site(
    options: argparse.Namespace, runs: int = 1_000_000, generate: Callable[[int], None] | None = None
) -> Iterator[Any]:
    """`towpath up` on generated history. What is printed meanwhile is progress, and goes to stderr."""
    stop_on_signals()
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="towpath-bench-")))
        url = options.database_url
        if not url and not options.sqlite:
            url = stack.enter_context(Postgres().running()).create_database()
        os.environ.update(TOWPATH_HOME=str(folder), DATABASE_URL=url, REDIS_URL="")
        set_up_django()
        _fill(min(runs, 100_000) if options.sqlite else runs, generate)
        yield stack.enter_context(Towpath(cwd=folder)).up("--concurrency", 1, **LASTING)


def _fill(runs: int, generate: Callable[[int], None] | None) -> None:
    from apps.ops import database
    from apps.tenants.models import Tenant
    from benchmarks.portal import history

    database.migrate()
    if not Tenant.objects.exists():
        (generate or history.generate)(runs)
    elif not Tenant.objects.filter(slug=history.BIG_TENANT).exists():
        raise SystemExit("This database holds a real site. Give the benchmark an empty one.")


def sign_in(server: Any, username: str) -> httpx.Client:
    from django.contrib.auth.models import User
    from django.test import Client

    browser = Client()
    browser.force_login(User.objects.get(username=username))
    cookies = {"sessionid": browser.cookies["sessionid"].value}
    return httpx.Client(base_url=server.url, cookies=cookies, timeout=120, trust_env=False)


def time_page(client: httpx.Client, url: str, repeats: int) -> tuple[float, float]:
    """The median and the 95th percentile in milliseconds, after one request that is not counted."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        client.get(url).raise_for_status()
        times.append(1000 * (time.perf_counter() - started))
    return median(times[1:]), quantiles(times[1:], n=20, method="inclusive")[-1]


def time_pages(cases: list[tuple[str, httpx.Client, str]], repeats: int) -> list[list[str]]:
    """For each name, client and address: the name, the median and the 95th percentile."""
    rows = []
    for name, client, url in cases:
        rows.append([name, *(f"{ms:.0f}" for ms in time_page(client, url, repeats))])
        print(*rows[-1], sep="\t", flush=True)
    return rows
