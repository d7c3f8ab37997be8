from apps.connections.models import Allowance
from apps.permissions.members import find_member
from tests.support.api import make_client
from tests.support.cast import reload

RANGE = {"kind": "network", "value": "10.20.0.0/16"}


def test_a_site_admins_token_manages_its_own_tenant_and_no_other(acme, globex, site_admin, outsider):
    api = make_client(find_member(site_admin, acme))
    theirs = Allowance.objects.create(tenant=globex, **RANGE)

    assert api.patch("/api/v1/tenant/", {"time_zone": "Europe/Paris"}).json()["name"] == "Acme"
    assert api.patch("/api/v1/tenant/", {"time_zone": "Paris"}).status_code == 400
    assert reload(acme).time_zone == "Europe/Paris"
    assert api.post("/api/v1/members/", {"username": "outsider", "role": "viewer"}).status_code == 201
    assert find_member(outsider.user, acme).role.name == "viewer"
    ours = api.post("/api/v1/allowances/", RANGE).json()
    assert api.get("/api/v1/allowances/").json()["results"] == [ours]
    assert api.delete(f"/api/v1/allowances/{theirs.pk}/").status_code == 404
    assert api.delete(f"/api/v1/allowances/{ours['id']}/").status_code == 204


def test_a_tenant_admin_or_a_read_only_token_changes_none_of_that(acme, site_admin, tenant_admin):
    for api in make_client(tenant_admin), make_client(find_member(site_admin, acme), read_only=True):
        assert api.patch("/api/v1/tenant/", {"max_running_nodes": 99}).status_code == 403
        assert api.post("/api/v1/allowances/", RANGE).status_code == 403
