import re

import pytest
from click import ClickException
from django.test import Client

from apps.agents.models import AgentToken
from apps.agents.tokens import MAX_TOKENS, create_token
from apps.core.errors import Refused
from apps.execution.agents import Reporter
from apps.ops.cli import processes
from apps.permissions.models import AuditEvent
from apps.workflows.agents import find_agents, save_agent
from tests.agents.caller import Caller, refusal, towpath
from tests.support.api import make_client, make_site_client
from tests.support.cast import reload
from tests.support.pages import client_for

TOKEN = r"tpa_[\w-]{43}"


def test_the_command_prints_only_a_token_and_nothing_stores_it(acme):
    towpath("agent set far --tenant acme")

    output = towpath("agent token far")

    assert re.fullmatch(f"{TOKEN}\n", output)
    assert find_agents().get(name="far").is_remote
    stored = f"{list(AgentToken.objects.values())} {list(AuditEvent.objects.values())}"
    assert "agent_token.add" in stored and output.strip()[10:] not in stored
    assert output[:10] in towpath("agent tokens far")
    assert "no agent named near" in towpath("agent token near", 1)


def test_the_commands_warn_of_a_remote_agent_that_two_tenants_share(depot, globex):
    assert "is open to" not in towpath("agent set depot")
    assert "is open to 2 tenants" in towpath("agent set depot --tenant globex")


def test_a_token_is_replaced_without_a_gap_and_revoked_at_once(depot):
    successor = Caller("depot")
    assert depot.poll().agent == successor.poll().agent == "depot"

    towpath(f"agent revoke depot {depot.token.pk}")

    assert refusal(depot.poll).code == "bad_token"
    assert successor.poll() and reload(successor.token).used_at
    assert AuditEvent.objects.get(action="agent_token.revoke").details == {"token": str(depot.token)}
    assert "Give either" in towpath("agent revoke depot", 2)
    assert "has no token" in towpath(f"agent revoke depot {Caller('other').token.pk}", 1)
    assert "Revoked 1 token " in towpath("agent revoke depot --all")


def test_each_kind_of_token_opens_only_its_own_api(depot, tenant_admin, site_admin, settings):
    settings.TOWPATH_METRICS_TOKEN = "site-secret"
    paths = ("/api/v1/runs/", "/api/v1/site/agents/", "/metrics", "/t/acme/", "/admin/")
    assert [depot.client.get(path).status_code for path in paths] == [401, 401, 401, 302, 302]

    for other in make_client(tenant_admin), make_site_client(site_admin), client_for(site_admin), Client():
        response = other.generic("POST", "/agent/v1/poll", depot.describe(), "application/json")
        assert response.status_code == 401


def test_an_agent_is_remote_or_a_group_of_workers_and_never_both(acme):
    assert "cannot be remote" in towpath("agent token default", 1)
    save_agent(name="far")
    (worker := Reporter("worker", agent="far", concurrency=1)).report()
    assert "has workers" in towpath("agent token far", 1)
    worker.sign_off()

    (far := Caller("far")).poll()

    with pytest.raises(ClickException, match="no worker may join it"):
        processes._join_agent("far")
    assert "has remote processes" in towpath("agent set far --no-remote", 1)
    far.post("sign-off", far.describe())
    assert "towpath worker --agent far" in towpath("agent set far --no-remote")
    assert refusal(far.poll).code == "bad_token"


def test_an_agent_has_only_so_many_tokens(depot):
    for _ in range(MAX_TOKENS - 1):
        create_token(agent=depot.agent)
    with pytest.raises(Refused, match="Revoke those"):
        create_token(agent=depot.agent)


def test_the_console_shows_a_token_once_however_often_its_form_is_sent(site_admin):
    client, url, far = client_for(site_admin), "/admin/agents/far/tokens/", save_agent(name="far")
    form = {"csrfmiddlewaretoken": str(client.get(url).context["csrf_token"])}

    made, again = client.post(url, form), client.post(url, form)

    assert re.search(TOKEN, made.text) and "no-store" in made["Cache-Control"]
    assert "towpath agent run --url http://testserver<" in made.text
    assert not re.search(TOKEN, again.text) and "cannot be shown again" in again.text
    client.post(f"{url}{far.tokens.get().pk}/revoke/")
    client.post(url, form)
    assert not far.tokens.exists()


def test_a_form_opened_before_the_first_token_does_not_revoke_it(site_admin):
    client, far = client_for(site_admin), save_agent(name="far")
    url = f"/admin/agents/{far.pk}/change/"
    assert 'name="initial-is_remote" value="False"' in client.get(url).text
    create_token(agent=far)

    client.post(url, {"description": "Depot", "initial-is_remote": "False"})
    assert (reload(far).description, far.tokens.count()) == ("Depot", 1)

    client.post(url, {"description": "Depot", "initial-is_remote": "True"})
    assert (reload(far).is_remote, far.tokens.count()) == (False, 0)


def test_the_site_api_makes_lists_and_revokes_tokens(depot, site_admin):
    client, url = make_site_client(site_admin), "/api/v1/site/agents/far/tokens/"
    assert client.post("/api/v1/site/agents/", {"name": "far", "is_remote": True}).json()["is_remote"]

    made = client.post(url).json()

    assert re.fullmatch(TOKEN, made["text"])
    assert client.get(url).json()["results"] == [made["token"]]
    assert client.delete(f"{url}{depot.token.pk}/").status_code == 404
    assert client.delete(f"{url}{made['token']['id']}/").status_code == 204
    assert list(AgentToken.objects.all()) == [depot.token]
    assert client.post("/api/v1/site/agents/default/tokens/").status_code == 409
