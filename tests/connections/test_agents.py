"""A connection that only one agent can reach."""

import signal

import pytest
import yaml
from click.testing import CliRunner

from apps.connections.models import Connection
from apps.connections.services import read_endpoint
from apps.core.errors import Invalid, Refused
from apps.execution.agents import remove_agent
from apps.execution.models import RpcRequest
from apps.execution.worker import queue, rpc
from apps.ops.cli import main
from apps.permissions.members import command_line_member
from apps.workflows.connections import add_connection, change_connection
from apps.workflows.keep_or_reset import Unanswered
from apps.workflows.models import Agent
from tests.provision.conftest import ACME, provision  # noqa: F401
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.orders import LOAD_ORDERS, list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, start, work_off

PRIVATE = "postgresql://etl@127.0.0.1:1/shop"  # Nothing connects to it.


@pytest.fixture
def depot(acme):
    """A remote agent. `yard` is a group of workers, and `far` is another tenant's."""
    Agent.objects.create(name="far", is_remote=True)
    Agent.objects.create(name="yard").tenants.add(acme)
    (agent := Agent.objects.create(name="depot", is_remote=True)).tenants.add(acme)
    return agent


def move(tenant, name, agent, **values):
    connection = tenant.connections.get(name=name)
    values |= {"connection": connection, "url": connection.display_url, "agent": agent}
    return change_connection(member=command_line_member(tenant), **values)


def test_an_editor_adds_what_only_a_granted_agent_can_reach(editor, depot):
    client, body = make_client(editor), {"name": "shop", "url": PRIVATE}
    assert client.post("/api/v1/connections/", body).status_code == 400
    assert "no agent `far`" in client.post("/api/v1/connections/", body | {"agent": "far"}).text

    added = client.post("/api/v1/connections/", body | {"agent": "depot"}).json()

    assert (added["agent"], added["has_password"], Connection.objects.get().is_trusted) == (
        "depot",
        False,
        False,
    )
    assert client.patch("/api/v1/connections/shop/", {"description": "Tills"}).json()["agent"] == "depot"
    # Back on the portal's workers, the guard judges it.
    assert client.patch("/api/v1/connections/shop/", {"agent": ""}).status_code == 400
    with pytest.raises(Refused, match="acme/shop is reached through the agent depot"):
        remove_agent(agent=depot)


def test_a_move_takes_neither_the_password_nor_the_trust_along(acme, editor, depot):
    shop = add_connection(member=command_line_member(acme), name="shop", url=PRIVATE, password="secret")
    client, page = client_for(editor), f"/t/acme/connections/{shop.pk}/change/"
    choices = client.get(page).context["adminform"].form.fields["agent"].choices
    assert [name for name, _ in choices] == ["", "depot", "yard"]
    assert (
        "enter the password again" in client.post(page, {"url": PRIVATE, "agent": "yard"}, follow=True).text
    )
    assert reload(shop).agent == ""

    assert "has been erased" in client.post(page, {"url": PRIVATE, "agent": "depot"}, follow=True).text

    assert (reload(shop).agent, reload(shop).sealed_secrets, reload(shop).is_trusted) == ("depot", "", False)


def test_the_command_line_and_provisioning_set_the_agent(acme, depot, provision, monkeypatch):  # noqa: F811
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)
    result = CliRunner().invoke(main, f"connection add shop {PRIVATE} --agent depot --tenant acme")
    assert f"{PRIVATE} on the agent depot" in result.output
    text = ACME.replace("members: {ada: admin}", "")

    assert "Give its `agent` too" in provision(text, expect=1)
    assert "agent: depot -> yard" in provision(text.replace("password_env", "agent: yard, password_env"))

    shop = Connection.objects.get()
    assert (shop.agent, list(read_endpoint(shop).secrets)) == ("yard", ["password"])


def test_provisioning_makes_an_agent_remote_before_its_connections_need_that(provision):  # noqa: F811
    oauth = "{url: 'https://crm.depot/v2', agent: depot, token_url: 'https://crm.depot/token'}"
    acme = f"{{agents: [depot], connections: {{crm: {oauth}}}}}"
    text = f"agents: {{depot: {{remote: true}}}}\ntenants: {{acme: {acme}}}"

    assert "remote: true" in provision(text)

    provision(text, "--check")
    assert Agent.objects.get(name="depot").is_remote


def test_a_workflow_must_name_its_connections_agent(transactional_db, acme, orders, shop, warehouse, depot):
    run_now(orders)
    for name in ("shop", "warehouse"):
        with pytest.raises(Unanswered, match="on the agent yard instead of"):
            move(acme, name, "yard")
        move(acme, name, "yard", watermarks="keep")
    shop.sell(4)

    assert "Only the agent yard can reach the connection `shop`" in run_now(orders).error
    with pytest.raises(Invalid, match="Change the workflow to `agent: yard`"):
        apply(acme, f"{LOAD_ORDERS}    agent: depot\n")
    start(apply(acme, f"{LOAD_ORDERS}    agent: yard\n"))
    work_off("yard")

    assert list_loaded(warehouse) == [1, 2, 3, 4]


def test_the_wizard_asks_the_agent_and_pins_its_draft(acme, editor, shop, warehouse, depot, monkeypatch):
    asked = []

    def answer(agent):
        asked.append(RpcRequest.objects.get().agent)
        rpc.answer_next_request(agent)

    monkeypatch.setattr(queue, "wake_for_request", answer)
    connect(acme, "portals", f"sqlite:///{warehouse.path}")
    move(acme, "shop", "yard"), move(acme, "warehouse", "yard")
    client, body = make_client(editor), {"connection": "shop", "sources": [{"name": "orders"}]}

    draft = client.post("/api/v1/definitions/draft/", body | {"into": "warehouse"}, format="json").json()

    assert (yaml.safe_load(draft["definition"])["agent"], set(asked)) == ("yard", {"yard"})
    assert (
        "another agent"
        in client.post("/api/v1/definitions/draft/", body | {"into": "portals"}, format="json").text
    )


def test_a_kept_watermark_is_not_looked_for_from_the_new_agent(
    transactional_db, acme, orders, warehouse, depot
):
    run_now(orders)
    move(acme, "warehouse", "yard", watermarks="keep")
    # The same path on the other machine, with a copy of the rows but not of the ledger.
    warehouse.query("DROP TABLE towpath_ledger")

    run = start(apply(acme, f"{LOAD_ORDERS}    agent: yard\n"))
    work_off("yard")

    assert "warehouse-former, which cannot be read (other_agent)" in reload(run).error
    assert list_loaded(warehouse) == [1, 2, 3]


def test_a_replica_is_compared_in_full_after_its_source_has_moved(
    transactional_db, acme, shop, warehouse, depot
):
    step = "{from: {connection: shop}, to: {connection: warehouse}, changes: cursor, cursor: [id]}"
    mirror = f"name: mirror\nsteps: [{{id: shop, replicate: {step}}}]\n"
    run_now(apply(acme, mirror))
    move(acme, "shop", "yard")
    shop.query("UPDATE orders SET item = 'other'")

    start(apply(acme, f"{mirror}agent: yard"))
    work_off("yard")

    assert warehouse.query("SELECT DISTINCT item FROM orders") == [("other",)]
