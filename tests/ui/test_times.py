"""Times that say "3 min ago", in a real browser."""

import random
from datetime import UTC, datetime, timedelta

from django.utils import timezone
from playwright.sync_api import expect

from apps.core.formats import (
    format_age,
    format_ago,
    format_data_age,
    format_due,
    format_duration,
    format_elapsed,
)
from apps.runs.models import Run
from apps.tenants.models import Tenant
from tests.support.pages import add_run, sign_in

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
STOP_THE_CLOCK = """
    Date.now = performance.now = () => 0;
    performance.getEntriesByType = () => [];
"""


def test_ages_follow_the_servers_clock_and_the_exact_time_is_at_hand(page, live_server, prices, operator):
    Tenant.objects.update(time_zone="Asia/Kolkata")
    began = timezone.now().replace(microsecond=0) - timedelta(hours=5, minutes=10)
    run = add_run(prices, "running", started_at=began)
    page.clock.set_system_time(timezone.now() + timedelta(days=400))
    sign_in(page, f"{live_server.url}/t/acme/runs/", operator)
    row = page.locator(f"#jobs-row-{run.pk}")
    expect(row.get_by_text("5 h ago")).to_be_visible()

    page.clock.set_system_time(NOON)  # The browser's clock jumps while the page is open.
    Run.objects.update(started_at=began - timedelta(hours=2))
    page.evaluate("dispatchEvent(new Event('online'))")
    expect(row.get_by_text("7 h ago")).to_be_visible()

    # The run may end while the page is cut off, so its duration stops.
    duration = row.locator("[data-show=elapsed]")
    expect(duration).to_contain_text("7 h 1")
    page.evaluate("() => { fetch = () => Promise.reject(new Error()); dispatchEvent(new Event('online')) }")
    expect(page.locator("#tp-stale")).to_be_visible()
    page.clock.set_system_time(NOON + timedelta(hours=3))
    expect(row.get_by_text("10 h ago")).to_be_visible()
    expect(duration).to_contain_text("7 h 1")

    page.get_by_role("button", name="Times in Asia/Kolkata").click()
    page.reload()
    expect(page.get_by_role("button", name="Times in")).to_have_attribute("aria-pressed", "true")
    expect(row.locator(".tp-ago")).to_have_text(f"{began + timedelta(hours=3.5):%Y-%m-%d %H:%M:%S}")


def test_the_browser_words_ages_and_durations_as_the_server_does(page, live_server):
    chance = random.Random(20)
    edges = [edge + step for edge in (60, 3600, 7200, 48 * 3600) for step in (0, 1)]
    ages = [
        timedelta(seconds=one) for one in edges + [int(60 * 80_000 ** chance.random()) for _ in range(200)]
    ]
    wanted = {
        format_ago(NOON + timedelta(seconds=2)): "just now",
        format_ago(NOON - timedelta(days=61)): "2025-12-30",
        format_ago(NOON + timedelta(seconds=30)): "in under 1 min",
        format_ago(NOON + timedelta(hours=4, seconds=-1)): "in 4 h",
        format_due(NOON + timedelta(hours=71)): "in 3 days",
        format_due(NOON + timedelta(minutes=5, seconds=20)): "in 5 min",
        format_due(NOON - timedelta(seconds=20)): "now",
        format_elapsed(NOON + timedelta(seconds=2)): "0 s",
        format_elapsed(NOON - timedelta(seconds=59)): "59 s",
        format_data_age(NOON - timedelta(seconds=59), brief=True): "<1 min",
        format_data_age(NOON - timedelta(days=1200), brief=True): "1,200 d",
    }
    for age in ages:
        wanted[format_ago(NOON - age)] = f"{format_age(age)} ago"
        wanted[format_due(NOON - age)] = f"{format_age(age)} overdue"
        wanted[format_data_age(NOON - age)] = f"{format_age(age)} old"
        wanted[format_elapsed(NOON - age)] = format_duration(age)
    html = f'<script src="/static/ui/times.js" data-now="{NOON.isoformat()}"></script>{"".join(wanted)}'
    html += f'<progress max="100" data-since="{(NOON - timedelta(seconds=40)).isoformat()}"></progress>'
    page.add_init_script(STOP_THE_CLOCK)
    page.route("**/times/", lambda route: route.fulfill(body=html, content_type="text/html"))

    page.goto(f"{live_server.url}/times/")

    assert page.locator("time").all_text_contents() == list(wanted.values())

    # Nothing updates this page, so its durations stay as they were when it was made.
    page.evaluate("() => { Date.now = () => 600_000; document.dispatchEvent(new Event('visibilitychange')) }")
    expect(page.locator("time").first).to_have_text("9 min ago")
    expect(page.locator("[data-show=elapsed]").first).to_have_text("0 s")
    expect(page.locator("progress")).to_have_attribute("value", "40")
