import json
import re
from datetime import timedelta
from html import unescape

import pytest
from click.testing import CliRunner
from django.utils import timezone
from django.utils.html import strip_tags

from apps.execution.orchestration.freshness import record_end
from apps.ops.cli import main
from apps.permissions.members import find_member
from apps.permissions.roles import save_role
from apps.portal.web.layouts import change_page
from tests.support.api import make_client
from tests.support.cast import connect, join
from tests.support.health import apply_with
from tests.support.pages import add_run, add_workflow, client_for

pytestmark = pytest.mark.django_db(transaction=True)

ERROR = "<b>Refused</b>\x1b[2J"


@pytest.fixture
def fleet(acme, globex, prices, tmp_path):
    """acme has a failing, a stale and a healthy workflow, and globex one that has never run."""
    failed = add_run(add_workflow(acme, "secret", "warehouse"), "failed", is_unresolved=True, error=ERROR)
    loaded_at = timezone.now() - timedelta(days=3, minutes=1)
    record_end(add_run(apply_with(acme, "expect: {max_age: 26h}"), new_data_at=loaded_at))
    record_end(add_run(add_workflow(acme, "tidy"), new_data_at=timezone.now()))
    connect(globex, "warehouse", f"sqlite:///{tmp_path}/globex.db")
    add_workflow(globex, "theirs")
    return failed


def status(line, expect):
    result = CliRunner().invoke(main, f"status {line}", catch_exceptions=False)
    assert result.exit_code == expect, result.output
    return result.output


def test_the_command_and_the_api_give_the_same_facts(fleet, tenant_admin):
    listed = json.loads(status("--all-tenants --json", 1))
    served = make_client(tenant_admin).get("/api/v1/status/").json()["results"]

    assert [(one["tenant"], one["workflow"], one["health"]) for one in listed] == [
        ("acme", "secret", "failing"),
        ("acme", "prices", "stale"),
        ("globex", "theirs", "never_run"),
        ("acme", "tidy", "ok"),
    ]
    assert list(listed[0]) == ["tenant", "workflow", "health", "reason", "data_as_of"]
    assert {one["reason"] for one in served} == {one["reason"] for one in listed if one["tenant"] == "acme"}
    assert [(one["run"], bool(one["data_as_of"])) for one in served if one["health"] == "failing"] == [
        (fleet.pk, False)
    ]


def test_the_command_filters_and_sets_its_exit_code(fleet):
    table = status("--tenant acme --unhealthy", 1)
    assert [line.split()[1:4] for line in table.splitlines()[1:]] == [
        ["secret", "failing", "-"],
        ["prices", "stale", "3"],
    ]
    assert "\x1b" not in table
    assert json.loads(status("--tenant globex --unhealthy --json", 0)) == []
    assert "either --tenant or --all-tenants" in status("--tenant acme --all-tenants", 2)
    assert "no tenant named nobody" in status("--tenant nobody", 1)


def test_the_api_filters_and_pages(fleet, tenant_admin):
    api = make_client(tenant_admin)
    first = api.get("/api/v1/status/?health=stale&health=failing&limit=1").json()
    second = api.get(first["next"]).json()
    assert [one["workflow"] for one in first["results"] + second["results"]] == ["prices", "secret"]
    assert (second["next"], api.get("/api/v1/status/?health=bad").status_code) == (None, 400)


def test_a_row_gives_its_cause_though_its_last_run_succeeded(fleet, tenant_admin):
    page = client_for(tenant_admin).get("/t/acme/workflows/").text
    notes = re.findall(r'class="tp-note.*?<td colspan="\d+">(.*?)</td>', page, re.S)
    [stale] = json.loads(status("--tenant acme --unhealthy --json", 1))[1:]

    assert len(notes) == 2 and "Refused" in notes[1]
    assert unescape(strip_tags(notes[0])) == stale["reason"].replace("`", "")


def test_the_pages_link_to_the_cause_whatever_the_homes_layout(fleet, tenant_admin):
    change_page(member=tenant_admin, slug="home", parts=[])
    browser = client_for(tenant_admin)
    home, listed = browser.get("/t/acme/").text, browser.get("/t/acme/workflows/?health=stale").text
    page = browser.get("/t/acme/workflows/prices/").text

    for text in (
        "1 failing",
        "1 stale",
        "1 OK",
        'data-show="age"',
        f'href="/t/acme/runs/{fleet.pk}/"',
        "no web parts",
    ):
        assert text in home
    assert ("<b>Refused" in home, "&lt;b&gt;Refused" in home) == (False, True)
    assert ("workflows/prices/" in listed, "workflows/tidy/" in listed) == (True, False)
    assert "New data was expected at least every 26h" in page


@pytest.mark.parametrize(("types", "own", "names"), [(["lake"], False, 2), (["lake", "warehouse"], True, 3)])
def test_a_member_learns_nothing_of_what_their_role_hides(acme, fleet, tenant_admin, types, own, names):
    grants = {name: ["view"] for name in types}
    save_role(member=tenant_admin, name="narrow", grants=grants, own_runs_only=own)
    member = find_member(join(acme, "ana", "narrow").user, acme)
    answer, home = make_client(member).get("/api/v1/status/"), client_for(member).get("/t/acme/").text

    assert len(answer.json()["results"]) == names
    assert ("secret" in home, "1 failing" in home) == (own, own)
    for text in (answer.text, home):
        assert "Refused" not in text
        assert f"Run {fleet.pk}" not in text
