"""Walks every address in access_table.py as every kind of user."""

import re
from string import Formatter

import pytest
from django.contrib.auth.models import User
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import connection, transaction
from django.http import QueryDict
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.urls import URLResolver, get_resolver
from django.utils import timezone
from rest_framework.test import APIClient

from apps.agents import tokens as agent_tokens
from apps.alerts.incidents import open_incident
from apps.alerts.models import Channel, Incident
from apps.connections.models import Allowance, Connection
from apps.connections.uploads import save_upload
from apps.engine.job import Table
from apps.exports.services import start_export
from apps.locks.models import Lock
from apps.permissions.actions import Action
from apps.permissions.invitations import invite
from apps.permissions.members import find_member
from apps.permissions.provision import create_user
from apps.permissions.roles import save_role
from apps.permissions.tokens import create_site_token, create_token, revoke_site_token
from apps.portal.web.layouts import add_page
from apps.portal.web.middleware.tenant import get_urlconf
from apps.runs.web.exports import RunSource
from apps.ui import webparts
from apps.workflows.agents import save_agent
from apps.workflows.watermarks import record_table_uses
from tests.portal.access_table import API, CONSOLE, ROOT, SITE_API, TENANT
from tests.support.api import make_client, make_site_client
from tests.support.cast import apply, join
from tests.support.pages import add_log, add_node, add_run, client_for
from tests.support.slots import add_subscription

ROLES = ["viewer", "operator", "editor", "tenant_admin", "lake_only"]
SITES = {"/t/acme/": TENANT, "/api/v1/": API, "/api/v1/site/": SITE_API, "/admin/": CONSOLE, "/": ROOT}
WORKFLOW = """
    name: %s
    type: %s
    schedule: {every: 1h}
    steps:
      - id: load
        copy:
          from: {connection: warehouse, table: source}
          to: {connection: warehouse, table: prices, mode: append}
          incremental: {column: id}
"""


@pytest.fixture(autouse=True)
def no_waiting_for_workers(monkeypatch):
    monkeypatch.setattr("apps.execution.worker.rpc.PICK_UP_SECONDS", 0)


@pytest.fixture
def lake_only(acme, tenant_admin):
    save_role(member=tenant_admin, name="lake-only", grants={"lake": Action.values})
    return join(acme, "lake-only", "lake-only")


@pytest.fixture
def ids(acme, inbox, warehouse, operator, tenant_admin, site_admin):
    """What the routes name. The workflow payroll, of the type warehouse, has one of everything too."""
    found, workflows = {}, []
    for prefix, name, kind, state in (
        ("hidden_", "payroll", "warehouse", "held"),
        ("", "prices", "lake", "waiting"),
    ):
        workflow = apply(acme, WORKFLOW % (name, kind))
        run = add_run(workflow, "failed", error=f"{name} broke")
        node = add_node(run, "load", "failed", version=workflow.version)
        add_log(run, f"{name} broke", node=node)
        # A run of its own workflow would make a reset wait.
        busy = apply(acme, WORKFLOW % (f"{name}-busy", kind))
        active = add_run(busy, "waiting")
        holder = add_node(active, "load", "waiting", version=busy.version)
        lock = Lock.objects.create(
            node=holder, key="k", label="stock", state=state, requested_at=timezone.now()
        )
        own = {"workflow": name, "run": run.pk, "active_run": active.pk, "node": node.pk, "lock": lock.pk}
        now = timezone.now()
        days = {"first_day": now.date(), "last_day": now.date(), "queued_at": now}
        own["backfill"] = workflow.backfills.create(tenant=acme, type_id=kind, **days).pk
        table = Table(name, name, name=name)
        record_table_uses(workflow.version, [table], timezone.now())
        own["table"] = table.digest
        found |= {prefix + key: value for key, value in own.items()}
        open_incident(workflow, "failed", "It failed.", timezone.now(), run)
        found[f"{prefix}incident"] = Incident.objects.get(run=run).pk
        workflows.append(workflow.pk)
        add_subscription(workflow)
    for prefix, tenant in ("", acme), ("site_", None):
        channel = Channel.objects.create(tenant=tenant, name="standby", medium="email")
        found |= {f"{prefix}channel": channel.pk, f"{prefix}rule": channel.rules.create().pk}
    role = save_role(member=tenant_admin, name="standby", grants={})
    return found | {
        "workflow_id": workflows[0],
        "workflow_ids": ",".join(map(str, workflows)),
        "connection": Connection.objects.get(tenant=acme, name="inbox").pk,
        "connection_name": "inbox",
        "upload": save_upload(member=tenant_admin, file=ContentFile(b"id", "sent.csv")).pk,
        "upload_name": "sent.csv",
        "member": operator.pk,
        "invitation": invite(member=tenant_admin, email="ana@example.com", role="viewer").invitation.pk,
        "user": operator.user_id,
        "tenant": acme.pk,
        "role": role.pk,
        "role_name": role.name,
        "token": create_token(member=operator)[0].pk,
        "site_token": create_site_token(user=site_admin)[0].pk,
        "page": add_page(member=tenant_admin, title="All parts", parts=list(webparts.registry)).slug,
        "allowance": Allowance.objects.create(tenant=acme, kind="folder", value=str(inbox)).pk,
        "agent": save_agent(name="far").pk,
        "agent_token": agent_tokens.create_token(agent=save_agent(name="far"))[0].pk,
        "export": add_export(operator).pk,
        "subscription": add_subscription(None, is_stray=True).pk,
    }


def add_export(member):
    export = start_export(source=RunSource(member.user, member), format="xlsx", query=QueryDict())
    export.state, export.attempt = "ready", 1
    export.save()
    default_storage.save(export.path, ContentFile(b"rows"))
    return export


def fill(value, ids):
    if isinstance(value, dict):
        return {key: fill(item, ids) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item, ids) for item in value]
    return value.format(**ids) if isinstance(value, str) else value


def send(client, prefix, row, ids):
    """Whatever the request changes is undone, so that no row of the table depends on another."""
    method, route, _, *body = row
    cookies = client.cookies.output(header="", attrs=[])
    with transaction.atomic():
        response = getattr(client, method.lower())(prefix + fill(route, ids), *fill(body, ids))
        response.body = response.getvalue().decode(errors="replace")
        transaction.set_rollback(True)
    response.notices = [str(one) for one in getattr(response.wsgi_request, "_messages", ())]
    client.cookies.clear()
    client.cookies.load(cookies)
    return response


def list_keys(row):
    return {key for _, key, _, _ in Formatter().parse(row[1]) if key}


def list_served(resolver, above=""):
    """Each address's pattern, with each method that its view is known to serve, and with None."""
    for pattern in resolver.url_patterns:
        route = above + str(pattern.pattern).removeprefix("^")
        if isinstance(pattern, URLResolver):
            yield from list_served(pattern, route)
            continue
        view = pattern.callback
        if hasattr(view, "actions"):
            methods = set(view.actions) - {"head"}
        elif hasattr(view, "view_class"):
            allowed = set(view.view_class.http_method_names) - {
                "options",
                "head",
                "put",
            }  # a form's PUT is its POST
            methods = {name for name in allowed if hasattr(view.view_class, name)}
        else:
            methods = {"get", "post"} if re.search(r"/(add|change|delete)/$", route) else set()
        # The admin also sends OBJECT/ on to OBJECT/change/.
        if not route.endswith("<path:object_id>/"):
            yield from ((route, method) for method in [None, *methods])


def test_the_table_holds_every_address_and_method(ids):
    resolver = get_resolver(get_urlconf("acme"))
    listed = {
        (resolver.resolve(prefix + fill(route, ids)).route, name)
        for prefix, rows in SITES.items()
        for method, route, *_ in rows
        for name in (None, method.lower())
    }

    assert set(list_served(resolver)) - listed == set()


@pytest.mark.parametrize("role", ROLES)
def test_each_role_gets_what_the_table_says(request, ids, role):
    member, wrong, naming = request.getfixturevalue(role), [], []

    for prefix, client in ("/t/acme/", client_for(member)), ("/api/v1/", make_client(member)):
        for row in SITES[prefix]:
            response = send(client, prefix, row, ids)
            if response.status_code != row[2][ROLES.index(role)]:
                wrong.append(f"{row[0]} {prefix}{row[1]} gave {response.status_code}")
            if "payroll" in f"{response.body} {response.notices} {response.headers}":
                naming.append(f"{row[0]} {prefix}{row[1]}")

    assert wrong == []
    assert naming == [] if role == "lake_only" else len(naming) > 10


def test_a_hidden_row_is_like_one_that_does_not_exist(ids, lake_only):
    hidden = {key.removeprefix("hidden_"): value for key, value in ids.items() if key.startswith("hidden_")}
    absent = dict.fromkeys(hidden, 999_999)

    for prefix, client in ("/t/acme/", client_for(lake_only)), ("/api/v1/", make_client(lake_only)):
        for row in SITES[prefix]:
            if list_keys(row) & set(hidden):
                there, nowhere = (send(client, prefix, row, ids | other) for other in (hidden, absent))
                assert there.status_code == nowhere.status_code in (403, 404), row
                assert "payroll" not in there.body, row


def test_an_outsider_cannot_tell_a_tenant_from_none(ids, outsider):
    client = client_for(outsider)
    unknown = client.get("/t/nobody/")

    for row in TENANT:
        response = send(client, "/t/acme/", row, ids)
        assert (response.status_code, response.content) == (404, unknown.content), row


def test_an_outsider_reaches_nothing_through_their_own_tenant(ids, outsider):
    for prefix, rows, client in (
        ("/t/globex/", TENANT, client_for(outsider)),
        ("/api/v1/", API, make_client(outsider)),
    ):
        for row in rows:
            response = send(client, prefix, row, ids)
            if list_keys(row) and not row[1].startswith("locks/"):  # a lock's page says that it has gone
                assert response.status_code in (403, 404), row
            if "{workflow}" not in str(row[3:]) and row[:2] != ("POST", "workflows/"):  # these echo a name
                assert not re.search(
                    "payroll|prices|Acme|standby|All parts", response.body + str(response.notices)
                ), row


def test_anonymous_users_must_sign_in(ids):
    client = Client()

    for prefix in "/t/acme/", "/t/nobody/", "/admin/":
        for row in SITES.get(prefix, TENANT[:1]):
            assert send(client, prefix, row, ids).url.startswith(f"/sign-in/?next={prefix}"), row
    for row in API:
        assert send(APIClient(), "/api/v1/", row, ids).status_code == (
            404 if row[1] == "nothing/" else 401
        ), row
    for row in ROOT:
        assert send(client, "/", row, ids).status_code == row[2][0], row


def test_the_console_is_for_site_admins(request, ids, site_admin):
    client = client_for(site_admin)
    found = {row[:2]: send(client, "/admin/", row, ids).status_code for row in CONSOLE}
    assert found == {row[:2]: row[2] for row in CONSOLE}

    for member in map(request.getfixturevalue, [*ROLES, "outsider"]):
        member.user.is_staff = True
        member.user.save()
        client = client_for(member)
        assert {send(client, "/admin/", row, ids).status_code for row in CONSOLE} == {403}
        assert [send(client, "/", row, ids).status_code for row in ROOT] == [row[2][1] for row in ROOT]


def test_the_site_api_is_for_site_tokens(ids, acme, tenant_admin, site_admin):
    def list_statuses(client):
        return {row[:2]: send(client, "/api/v1/site/", row, ids).status_code for row in SITE_API}

    in_browser = APIClient()
    in_browser.force_login(site_admin)
    others = [create_user(username=name, password="-", site_admin=True) for name in ("demoted", "off")]
    demoted, switched_off = map(make_site_client, others)
    expired, revoked = (make_site_client(site_admin, name=name) for name in ("expired", "revoked"))
    User.objects.filter(username="demoted").update(is_superuser=False)
    User.objects.filter(username="off").update(is_active=False)
    site_admin.tokens.filter(name="expired").update(expires_at=timezone.now())
    revoke_site_token(token=site_admin.tokens.get(name="revoked"))

    assert list_statuses(make_site_client(site_admin)) == {row[:2]: row[2] for row in SITE_API}
    assert list_statuses(make_site_client(site_admin, read_only=True)) == {
        row[:2]: row[2] if row[0] == "GET" else 403 for row in SITE_API
    }
    for member in tenant_admin, find_member(site_admin, acme):
        assert set(list_statuses(make_client(member)).values()) == {403}
    for client in APIClient(), in_browser, expired, revoked, demoted, switched_off:
        assert set(list_statuses(client).values()) == {401}


def test_a_site_token_is_a_site_admins_token_of_the_tenant_that_it_names(ids, acme, site_admin):
    own, of_site = make_client(find_member(site_admin, acme)), make_site_client(site_admin, "acme")
    for row in API:
        expected = send(own, "/api/v1/", row, ids).status_code
        assert send(of_site, "/api/v1/", row, ids).status_code == expected, row


def test_a_read_only_site_token_changes_nothing_in_a_tenant(ids, site_admin):
    client, written = make_site_client(site_admin, "acme", read_only=True), {}
    # Every call is counted, and notes that its token was used.
    write = r'(?:INSERT INTO|UPDATE|DELETE FROM) "(?!portal_callcount|permissions_token" SET "used_at)(\w+)'
    for row in API:
        with CaptureQueriesContext(connection) as queries:
            send(client, "/api/v1/", row, ids)
        if tables := {found[1] for one in queries if (found := re.match(write, one["sql"]))}:
            written[row[:2]] = tables

    recorded = {"exports_export", "permissions_auditevent"}
    assert written == {("GET", "runs/export.csv"): recorded, ("GET", "audit/export.csv"): recorded}
