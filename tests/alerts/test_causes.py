"""What an alert says of its cause, on pages and in messages, and where its messages lead."""

import re

import pytest

from apps.alerts.evaluate import explain_failure
from apps.alerts.messages import render_text
from apps.alerts.models import Channel, Delivery
from tests.alerts.conftest import end, tick
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, apply
from tests.support.pages import client_for
from tests.support.running import run_now

SITE = "https://etl.example.test"


@pytest.fixture(autouse=True)
def channel(acme, settings):
    settings.TOWPATH_URL = SITE
    Channel.objects.create(tenant=acme, name="on call", medium="email").rules.create()


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(("allowed", "kind"), [(0, "failed"), (50, "rejected_rows")])
def test_pages_give_the_error_and_messages_its_meaning(acme, inbox, warehouse, viewer, allowed, kind):
    warehouse.query("CREATE TABLE prices (sku TEXT, name TEXT, price INTEGER)")
    (inbox / "prices.csv").write_text("sku,name,price\nA-1,Rope,12\nA-2,Fender,Mallory\nA-3,Oar,3\n")
    run = run_now(apply(acme, f"{LOAD_PRICES}          max_error_percent: {allowed}\n"))
    tick()

    [alert] = make_client(viewer).get("/api/v1/alerts/?q=line").json()["results"]
    assert (alert["kind"], alert["cause"]) == (kind, run.error or run.warning)
    for path in "", "alerts/":
        page = client_for(viewer).get(f"/t/acme/{path}").text
        assert alert["reason"] in page and "line 3" in page
    message = render_text(Delivery.objects.get())
    assert "a value is not a number, in the column price." in message and "Mallory" not in message


@pytest.mark.django_db(transaction=True)
def test_a_failure_is_not_blamed_on_rows_that_another_step_could_reject(acme, inbox, warehouse, editor):
    for table, values in {"lenient": "1 2 x y z", "strict": "1 2 x"}.items():
        warehouse.query(f"CREATE TABLE {table} ({table}_n INTEGER)")
        (inbox / f"{table}.csv").write_text("\n".join([f"{table}_n", *values.split(), ""]))
    steps = [
        f"{{id: {name}, copy: {{from: {{connection: inbox, path: {name}.csv}}, "
        f"to: {{connection: warehouse, table: {name}}}, max_error_percent: {allowed}}}}}"
        for name, allowed in (("lenient", 90), ("strict", 0))
    ]
    run = run_now(apply(acme, f"{{name: both, steps: [{', '.join(steps)}]}}"))

    assert explain_failure(run).endswith("The cause: a value is not a number, in the column strict_n.")
    page = client_for(editor).get(f"/t/acme/runs/{run.pk}/?view=errors").text
    assert re.findall(r'data-label="Column">(\w+)', page) == ["strict_n", *["lenient_n"] * 3]
    assert "Load again: lenient" in page


@pytest.mark.parametrize(("code", "words"), [("missing_file", ": a file is missing"), ("quota_exceeded", "")])
def test_a_message_gives_the_code_with_its_meaning_and_never_the_errors_text(prices, code, words):
    run = end(prices, "failed", error_step="load", error_code=code, error="Mallory")

    assert render_text(Delivery.objects.get()) == (
        f"Run {run.pk} failed at the step load{words} ({code}).\n{SITE}/t/acme/runs/{run.pk}/"
    )


@pytest.mark.parametrize("status", ["success", "no_work"])
def test_a_recovery_links_to_the_run_that_recovered_if_history_keeps_it(prices, status):
    failed, good = end(prices, "failed"), end(prices, status)

    page = f"runs/{good.pk}" if status == "success" else "workflows/prices"
    assert [one["url"] for one in Delivery.objects.get().events] == [
        f"{SITE}/t/acme/runs/{failed.pk}/",
        f"{SITE}/t/acme/{page}/",
    ]
