import click
import pytest
from click.testing import CliRunner

from apps.execution.actions.restart.service import restart_run
from apps.locks.models import Lock
from apps.ops.cli import runs as commands
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.orders import LOAD_ORDERS
from tests.support.pages import client_for
from tests.support.running import lose_worker, run_now, work_off
from tests.workflows.test_confirmations import ELSEWHERE, OUTDATED, read_hidden

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("answered")]


@pytest.fixture
def failed(orders, shop):
    shop.query("ALTER TABLE orders RENAME TO gone")
    return [run_now(orders), run_now(orders)]


@pytest.mark.parametrize("action", ["restart", "delete"])
def test_a_run_that_was_restarted_meanwhile_is_left_alone(failed, tenant_admin, action):
    client, (changed, other) = client_for(tenant_admin), failed
    one, both = f"/t/acme/runs/{changed.pk}/{action}/", f"/t/acme/runs/{action}/?ids={changed.pk},{other.pk}"
    shown = {url: read_hidden(client.get(url)) for url in (one, both)}
    restart_run(member=tenant_admin, run=changed)
    work_off()

    for url in one, both:
        assert OUTDATED in client.post(url, shown[url], follow=True).text

    left = dict(Run.objects.values_list("pk", "restarts"))
    assert left == {changed.pk: 1} | ({other.pk: 1} if action == "restart" else {})


@pytest.mark.parametrize("action", ["restart", "undo"])
def test_a_version_that_was_not_shown_is_not_confirmed(acme, orders, failed, shop, editor, action):
    run = failed[0]
    if action == "undo":
        shop.query("ALTER TABLE gone RENAME TO orders")
        run = run_now(apply(acme, LOAD_ORDERS + "    undo: 1\n"))
    client, api, path = client_for(editor), make_client(editor), f"runs/{run.pk}/{action}/"
    shown = read_hidden(client.get(f"/t/acme/{path}"))
    previewed = {"confirmation": api.get(f"/api/v1/{path}").json()["confirmation"]}
    apply(acme, ELSEWHERE)

    assert OUTDATED in client.post(f"/t/acme/{path}", shown).text
    assert OUTDATED in api.post(f"/api/v1/{path}", previewed, format="json").json()["detail"]
    assert not Run.objects.active().exists()


def test_a_release_is_bound_to_the_state_of_the_lock(orders, tenant_admin):
    lose_worker(orders, after_commit=False, unanswered=True)
    lock, client = Lock.objects.get(), client_for(tenant_admin)
    url = f"/t/acme/locks/{lock.pk}/release/"
    shown = read_hidden(client.get(url))
    Lock.objects.update(state=Lock.State.HELD)

    assert OUTDATED in client.post(url, shown).text
    assert reload(lock).state == Lock.State.HELD


def test_the_prompt_of_a_range_is_bound_to_what_it_printed(acme, orders, monkeypatch):
    monkeypatch.setattr(click, "confirm", lambda *args, **options: apply(acme, ELSEWHERE))

    result = CliRunner().invoke(commands.run, ["orders", "--from", "1", "--tenant", "acme"])

    assert OUTDATED in str(result.exception)


def test_a_bad_range_starts_no_run_from_the_api_or_the_command_line(orders, editor):
    api, body = make_client(editor), {"range": {"start": "2024-01-01"}}

    answer = api.post("/api/v1/workflows/orders/run/", body, format="json", headers={"Idempotency-Key": "1"})
    result = CliRunner().invoke(commands.run, ["orders", "--from", "2024-01-01", "--tenant", "acme"])

    assert (answer.status_code, "is not a number" in answer.json()["detail"]) == (400, True)
    assert "is not a number" in str(result.exception)
    assert not Run.objects.exists()
