import pytest

from apps.permissions.models import AuditEvent
from apps.tenants.models import Tenant
from tests.support.api import make_client, make_site_client
from tests.support.cast import reload
from tests.support.pages import add_run
from tests.support.running import start
from tests.support.site_api import SITE, list_api_entries, pick, read_all


def test_a_tenant_is_added_and_changed(client, tenant_admin):
    added = client.post(
        f"{SITE}tenants/", {"slug": "initech", "time_zone": "Asia/Tokyo", "max_running_nodes": 2}
    )
    changed = client.patch(f"{SITE}tenants/initech/", {"name": "Initech", "required_sign_in": "totp"})

    assert added.status_code == 201
    assert changed.json() == added.json() | {"name": "Initech", "required_sign_in": "totp"}
    assert pick(
        read_all(client, "tenants/?limit=1"), "slug", "max_running_nodes", "member_count", "has_admin"
    ) == [
        ("acme", 8, 1, True),
        ("initech", 2, 0, False),
    ]
    assert Tenant.objects.get(slug="initech").roles.count() == 4
    assert list_api_entries()[0] == ("initech", "tenant.add")
    assert client.patch(f"{SITE}tenants/initech/", {"slug": "other"}).status_code == 400


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"slug": "acme"}, "already exists"),
        ({"slug": "Big Shop"}, "lower-case letters"),
        ({"slug": "new", "time_zone": "Paris"}, "name of a time zone"),
        ({"slug": "new", "required_sign_in": "oidc"}, "no OpenID Connect provider"),
    ],
)
def test_a_bad_tenant_is_not_added(client, acme, body, message):
    assert message in client.post(f"{SITE}tenants/", body).json()["detail"]
    assert list(Tenant.objects.all()) == [acme]


def test_suspending_stops_runs_and_resuming_names_them(client, both, tenant_admin, site_admin):
    ours, theirs = map(start, both)
    member, admin = make_client(tenant_admin), make_site_client(site_admin, "acme")

    assert client.post(f"{SITE}tenants/acme/suspend/").json() == {"stopped_runs": 1}

    assert (reload(ours).status, reload(theirs).status) == ("cancelled", "queued")
    assert pick(read_all(client, "tenants/?state=suspended&state=deleting"), "slug") == ["acme"]
    assert (member.get("/api/v1/runs/").status_code, admin.get("/api/v1/runs/").status_code) == (403, 200)
    assert "suspended" in admin.post("/api/v1/workflows/orders/run/").json()["detail"]
    [outcome] = client.post(f"{SITE}runs/restart/", {"ids": [ours.pk]}).json()["results"]
    assert "suspended" in outcome["refusal"]

    assert client.post(f"{SITE}tenants/acme/resume/").json()["stopped_runs"] == [ours.pk]

    assert member.get("/api/v1/runs/").status_code == 200
    assert list_api_entries() == [("acme", "tenant.suspend"), ("acme", "tenant.resume")]


def test_a_deletion_is_described_and_confirmed(transactional_db, client, both, tenant_admin, unhurried):
    url = f"{SITE}tenants/acme/delete/"
    add_run(both[0])

    summary = client.get(url).json()
    assert (summary["counts"]["runs"], summary["users"]) == (1, ["tenant-admin"])
    assert [client.post(url, body).status_code for body in ({}, {"slug": "globex"})] == [400, 400]
    assert client.delete(f"{SITE}tenants/acme/").status_code == 405
    assert client.get(f"{SITE}tenants/acme/").json()["state"] == "active"

    assert client.post(url, {"slug": "acme"}).status_code == 204

    assert (
        pick(read_all(client, "tenants/"), "slug")
        == pick(read_all(client, "workflows/"), "tenant")
        == ["globex"]
    )
    assert AuditEvent.objects.get(channel="api").subject == "acme"


def test_a_deletion_that_must_wait_says_why(client, both, site_admin, unhurried):
    add_run(both[0], "stopping")

    response = client.post(f"{SITE}tenants/acme/delete/", {"slug": "acme"})

    assert response.status_code == 202
    assert pick([response.json()], "state", "deletion_note") == [
        ("deleting", "Waiting for its runs to stop.")
    ]
    for refused in (
        client.post(f"{SITE}tenants/acme/resume/"),
        client.patch(f"{SITE}tenants/acme/", {"name": "Back"}),
        make_site_client(site_admin, "acme").get("/api/v1/runs/"),
    ):
        assert (refused.status_code, "being deleted" in refused.json()["detail"]) == (409, True)
