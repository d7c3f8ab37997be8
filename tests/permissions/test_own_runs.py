"""A role that is limited to its own runs is told nothing false, and nothing of the others."""

from apps.permissions.roles import save_role
from tests.support.api import make_client
from tests.support.cast import join
from tests.support.pages import client_for
from tests.support.running import run_now

PAGES = (
    "",
    "workflows/",
    "workflows/prices/",
    "workflows/prices/latest/",
    "runs/",
    "monitoring/",
    "tables/",
    "tasks/",
)
UNTRUE = (
    "Never run",
    "not run yet",
    "have run yet",
    "No run ended",
    "No table has",
    "Nothing is running",
    "no run to",
)


def test_pages_do_not_say_that_nothing_has_run(transactional_db, acme, tenant_admin, prices):
    save_role(member=tenant_admin, name="own", grants={"lake": ["view", "run"]}, own_runs_only=True)
    member = join(acme, "ana", "own")
    assert "Never run" in client_for(tenant_admin).get("/t/acme/runs/").text
    assert run_now(prices).status == "success"

    pages = {page: client_for(member).get(f"/t/acme/{page}", follow=True).text for page in PAGES}
    [health] = make_client(member).get("/api/v1/status/").json()["results"]

    assert [(page, words) for page, text in pages.items() for words in UNTRUE if words in text] == []
    assert "No run of yours" in pages["workflows/"] and "No run of yours" in pages["runs/"]
    assert "only the runs that you started" in pages["runs/"]
    assert (health["health"], health["reason"]) == ("ok", "It is neither failing nor stale.")
    assert "No workflows found" in client_for(member).get("/t/acme/workflows/?q=never").text
