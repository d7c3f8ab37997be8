import pytest
from playwright.sync_api import expect

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.permissions.members import find_member
from apps.permissions.models import AuditEvent, Role
from apps.permissions.roles import delete_role, save_role
from tests.support.api import make_client
from tests.support.cast import LOAD_PRICES, join, reload
from tests.support.pages import client_for, sign_in


def test_an_admin_fills_the_matrix_from_the_keyboard(page, live_server, acme, tenant_admin, viewer):
    sign_in(page, f"{live_server.url}/t/acme/roles/add/", tenant_admin)
    page.get_by_label("Name").fill("night-shift")
    page.keyboard.press("Tab")
    expect(page.get_by_label("export: View", exact=True)).to_be_focused()
    for key in "ArrowDown", "ArrowDown", "ArrowRight", "ArrowRight", "Space":
        page.keyboard.press(key)
    expect(page.get_by_label("lake: View", exact=True)).to_be_checked()
    page.get_by_role("button", name="Everything on warehouse").press("Enter")
    expect(page.get_by_label("warehouse: Delete")).to_be_checked()
    page.get_by_label("warehouse: View", exact=True).press("Space")
    page.keyboard.press("Tab")
    expect(page.get_by_label("Only runs that the user started")).to_be_focused()
    page.keyboard.press("Space")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("row", name="night-shift")).to_contain_text("View, run: lake.")

    page.goto(f"{live_server.url}/t/acme/members/{viewer.pk}/change/")
    page.get_by_label("Role").select_option(label="night-shift")
    page.get_by_role("button", name="Save").click()
    expect(page.get_by_role("row", name="viewer")).to_contain_text("night-shift")
    role = reload(viewer).role
    assert (role.matrix, role.own_runs_only) == ({"lake": ["view", "run"]}, True)


def test_roles_change_through_the_api_and_act_at_once(acme, prices, tenant_admin):
    admin = make_client(tenant_admin)
    admin.post("/api/v1/roles/", {"name": "guest", "grants": {"lake": ["view"]}})
    guest = make_client(join(acme, "guest", "guest"))
    assert guest.post("/api/v1/workflows/prices/run/").status_code == 403

    changed = admin.patch("/api/v1/roles/guest/", {"grants": {"lake": ["run", "view"]}})

    assert changed.json()["grants"] == {"lake": ["view", "run"]}
    assert guest.post("/api/v1/workflows/prices/run/").status_code == 202
    assert AuditEvent.objects.get(action="role.change").details["before"]["grants"] == {"lake": ["view"]}
    assert "1 member has the role" in admin.delete("/api/v1/roles/guest/").json()["detail"]
    reader = make_client(tenant_admin, read_only=True)
    assert reader.get("/api/v1/roles/").status_code == 200
    assert reader.patch("/api/v1/roles/guest/", {"grants": {}}).status_code == 403


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"grants": {"pond": ["view"]}}, "no workflow type pond"),
        ({"grants": {"lake": ["fly"]}}, "not a valid choice"),
        ({"grants": {"lake": ["run"]}}, "without view"),
        ({"name": "editor"}, "already has a role"),
        ({"is_admin": True}, "Unknown"),
    ],
)
def test_a_bad_role_is_refused_and_nothing_changes(tenant_admin, viewer, body, cause):
    before = viewer.role.matrix

    response = make_client(tenant_admin).patch("/api/v1/roles/viewer/", body)

    assert (response.status_code, cause in response.json()["detail"]) == (400, True)
    assert reload(viewer.role).matrix == before


def test_the_admin_role_stays_whole(tenant_admin):
    with pytest.raises(Refused, match="cannot be changed"):
        save_role(member=tenant_admin, role=tenant_admin.role, name="admin", grants={})
    with pytest.raises(Refused, match="cannot be changed"):
        delete_role(member=tenant_admin, role=tenant_admin.role)
    client, url = client_for(tenant_admin), f"/t/acme/roles/{tenant_admin.role_id}/change/"
    assert "Do everything" in client.get(url).text
    assert client.post(url, {"name": "less"}).status_code == 403


def test_a_new_type_is_not_opened_to_a_role_that_was_narrowed(tenant_admin, viewer, operator, site_admin):
    save_role(member=tenant_admin, role=viewer.role, name="viewer", grants={"lake": ["view"]})

    client_for(site_admin).post("/admin/types/add/", {"name": "finance"})

    assert reload(operator).may("run", "finance")
    assert not reload(viewer).may("view", "finance")


def test_a_limited_connection_is_for_the_chosen_roles(acme, prices, tenant_admin, editor, operator):
    inbox = Connection.objects.get(name="inbox")
    url, form = f"/t/acme/connections/{inbox.pk}/change/", {"url": inbox.display_url}
    client_for(editor).post(url, {**form, "is_limited": "on"})
    assert not reload(inbox).is_limited

    client_for(tenant_admin).post(url, {**form, "is_limited": "on", "role_names": ["operator"]})

    assert [client_for(who).get(url).status_code for who in (operator, editor)] == [200, 404]
    refusal = make_client(editor).post("/api/v1/workflows/", {"definition": LOAD_PRICES}).json()["detail"]
    assert "no connection `inbox` that you may use" in refusal
    assert AuditEvent.objects.get(action="connection.limit").details == {
        "roles": ["operator"],
        "before": {"roles": None},
    }

    operator.delete()
    delete_role(member=tenant_admin, role=Role.objects.get(tenant=acme, name="operator"))
    assert not Connection.objects.restrict(find_member(editor.user, acme)).contains(inbox)
    client_for(tenant_admin).post(url, form)
    assert client_for(editor).get(url).status_code == 200
