"""Who can cause a connection's secrets to be sent to a remote agent."""

import pytest

from apps.connections.calls import Call
from apps.engine.worker import handlers
from apps.execution.agents import remove_agent
from apps.execution.models import RpcRequest
from apps.execution.worker import queue, rpc, rpc_previews
from apps.permissions.models import AuditEvent
from apps.workflows.agents import save_agent
from apps.workflows.services import apply_workflow
from apps.workflows.validation import InvalidDefinition
from tests.agents.caller import Caller, refusal, towpath
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import start

STEPS = "steps:\n  - {id: a, sql: {connection: lake, run: SELECT 1}}"
PINNED = f"name: load\nagent: depot\n{STEPS}"


@pytest.fixture
def lake(depot, acme):
    return connect(acme, "lake", "postgresql://etl:lake-password@127.0.0.1:1/lake")


def test_a_member_can_pin_a_password_only_once_a_site_admin_has(depot, lake, acme, tenant_admin):
    with pytest.raises(InvalidDefinition, match="4: The remote agent depot would get the password"):
        apply_workflow(member=tenant_admin, source=PINNED)

    apply(acme, PINNED)
    start(apply_workflow(member=tenant_admin, source=PINNED.replace("load", "other")).workflow)

    assert depot.fetch_order(depot.claim()).endpoints["lake"].secrets == {"password": "lake-password"}
    assert AuditEvent.objects.filter(action="connection.share", subject="lake").count() == 1


@pytest.mark.parametrize("way", ["nested", "made remote", "withdrawn"])
def test_a_step_is_refused_a_password_that_is_not_shared(depot, lake, acme, editor, way):
    if way == "nested":
        apply_workflow(member=editor, source=f"name: inner\n{STEPS}")
        outer = "name: outer\nagent: depot\nsteps: [{id: a, workflow: {name: inner, wait: true}}]"
        workflow = apply_workflow(member=editor, source=outer).workflow
    elif way == "made remote":
        save_agent(name="yard", tenants=[acme])
        workflow = apply_workflow(member=editor, source=PINNED.replace("depot", "yard")).workflow
        depot = Caller("yard")
    else:
        workflow = apply(acme, PINNED)
        assert "with no agent" in towpath("connection share lake depot --withdraw --tenant acme")
    run = start(workflow)

    assert refusal(depot.fetch_order, depot.claim()).code == "claim_lost"
    assert run.nodes.get(kind="sql").error_code == "not_shared"


def test_a_request_is_refused_it_too_and_the_wizard_asks_a_worker(depot, lake, editor, monkeypatch):
    call = Call(lake, handlers.describe)
    rpc.tell(call, agent="depot")
    assert depot.poll().questions == ()

    def answer(agent):
        RpcRequest.objects.filter(agent="default").update(reply='{"answer": "[\\"orders\\"]"}')

    monkeypatch.setattr(queue, "wake_for_request", answer)
    found = rpc_previews.find_existing(member=editor, connection=lake, names=["orders"], agent="depot")
    assert found == ["orders"]

    towpath("connection share lake depot --tenant acme")
    rpc.tell(call, agent="depot")
    assert "lake-password" in str(depot.poll().questions)


def test_only_a_site_admin_shares_and_only_with_the_tenant_s_agents(lake, tenant_admin, site_admin):
    page, form = f"/t/acme/connections/{lake.pk}/change/", {"url": lake.display_url}
    api, shared = make_client(tenant_admin), {"shared_with": ["depot"]}
    assert api.patch("/api/v1/connections/lake/", shared, format="json").status_code == 403
    assert client_for(tenant_admin).post(page, form | {"shared_agents": "depot"}).status_code == 302
    save_agent(name="far")
    assert "no agent `far`" in towpath("connection share lake far --tenant acme", expect=1)
    assert reload(lake).shared_with == []

    client_for(site_admin).post(page, form | {"shared_agents": "depot"})
    client_for(tenant_admin).post(page, form)
    assert api.get("/api/v1/connections/lake/").json()["shared_with"] == ["depot"]

    client_for(site_admin).post(page, form)
    assert reload(lake).shared_with == []


def test_a_new_agent_of_the_same_name_inherits_no_password(depot, lake, acme):
    apply(acme, PINNED)

    remove_agent(agent=depot.agent)

    assert reload(lake).shared_with == []
