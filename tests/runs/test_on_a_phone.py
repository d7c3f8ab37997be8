"""The path of the person who is paged."""

import re

from playwright.sync_api import expect

from apps.alerts.messages import render_text
from apps.alerts.models import Channel, Delivery
from apps.alerts.periodic import watch_for_alerts
from tests.support.cast import apply
from tests.support.layout import PHONE, find_layout_faults
from tests.support.pages import sign_in
from tests.support.running import start, wait_until_ended
from tests.support.waiting import wait_for

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


def test_from_an_alerts_link_to_the_rejected_row_to_retry_and_to_stop(
    page, live_server, settings, acme, prices, inbox, warehouse, editor, worker
):
    def tap(role, name):
        assert find_layout_faults(page) == []
        page.get_by_role(role, name=name, exact=True).click()

    settings.TOWPATH_URL = live_server.url
    Channel.objects.create(tenant=acme, name="on call", medium="email").rules.create()
    warehouse.query("CREATE TABLE prices (sku TEXT, name TEXT, price INTEGER)")
    (inbox / "prices.csv").write_text("sku,name,price\nA-1,Rope,12\nA-2,Windlass,to be confirmed\n")
    wait_until_ended(start(prices))
    wait_for(lambda: watch_for_alerts() or Delivery.objects.exists())
    [link] = re.findall(r"http\S+", render_text(Delivery.objects.get()))

    page.set_viewport_size(PHONE)
    sign_in(page, link, editor)
    expect(page.get_by_role("alert").filter(has_text="1 of 2 rows was rejected")).to_be_in_viewport(ratio=1)
    tap("link", "Rejected rows")
    expect(page.get_by_role("cell", name="to be confirmed", exact=True)).to_be_in_viewport(ratio=1)
    page.get_by_text("Whole row").click()
    expect(page.get_by_text("Windlass")).to_be_visible()

    (inbox / "prices.csv").write_text("sku,name,price\nA-1,Rope,12\nA-2,Windlass,30\n")
    tap("link", "Retry from failure")
    tap("button", "Restart")
    status = page.locator("#summary .tp-status")
    expect(status).to_have_text("Success")
    assert warehouse.query("SELECT sum(price) FROM prices") == [(42,)]

    slow = start(
        apply(acme, f"{{name: slow, steps: [{{id: a, sql: {{connection: warehouse, run: '{ENDLESS}'}}}}]}}")
    )
    page.goto(f"{live_server.url}/t/acme/runs/{slow.pk}/")
    expect(status).to_have_text("Running")
    page.get_by_role("link", name="Restart").click(force=True)
    expect(page.locator("#tp-toast")).to_contain_text("active")
    page.keyboard.press("Escape")
    tap("link", "Stop")
    tap("button", "Stop")
    expect(status).to_have_text("Cancelled")
