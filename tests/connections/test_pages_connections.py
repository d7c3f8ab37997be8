from apps.connections.encryption import decrypt
from apps.connections.models import Allowance, Connection
from apps.permissions.models import AuditEvent
from tests.support.pages import client_for

# Saving a connection checks its address but does not connect.
URL = "postgresql://loader@10.20.0.5:5432/shop"


def read_password():
    return decrypt(Connection.objects.get().sealed_secrets, owner="shop")["password"]


def test_a_password_goes_in_and_never_comes_out(acme, editor, operator):
    Allowance.objects.create(tenant=acme, kind="network", value="10.20.0.0/16")
    client = client_for(editor)

    client.post("/t/acme/connections/add/", {"name": "shop", "url": URL, "password": " s3cret$ "})
    change = f"/t/acme/connections/{Connection.objects.get(tenant=acme).pk}/change/"
    client.post(change, {"url": URL, "description": "The till"})

    assert (Connection.objects.get().description, read_password()) == ("The till", " s3cret$ ")
    for who, url in (editor, "/t/acme/connections/"), (editor, change), (operator, change):
        text = client_for(who).get(url).text
        assert URL in text
        assert "s3cret" not in text

    response = client.post(change, {"url": URL.replace(".5:", ".6:")})
    assert "enter the password again" in response.text
    assert Connection.objects.get().host == "10.20.0.5"


def test_a_refusal_shows_on_the_form_until_a_site_admin_allows_the_folder(acme, editor, site_admin, tmp_path):
    client, form = client_for(editor), {"name": "drop", "url": f"file://{tmp_path}"}

    response = client.post("/t/acme/connections/add/", form)
    assert "site admin" in response.context["errors"].as_text()
    assert f'value="file://{tmp_path}"' in response.text
    assert not Connection.objects.exists()

    allowance = {"tenant": acme.pk, "kind": "folder", "value": tmp_path}
    client_for(site_admin).post("/admin/allowed/add/", allowance)
    client.post("/t/acme/connections/add/", form)
    assert not Connection.objects.get().is_trusted
    assert "already has a connection" in client.post("/t/acme/connections/add/", form).text


def test_the_console_changes_connections_and_allowances_through_the_audit_trail(acme, site_admin):
    client = client_for(site_admin)

    client.post("/admin/connections/add/", {"tenant": acme.pk, "name": "shop", "url": URL})
    client.post(f"/admin/connections/{Connection.objects.get().pk}/delete/", {"post": "yes"})
    client.post("/admin/allowed/add/", {"tenant": acme.pk, "kind": "network", "value": "10.20.0.0/16"})
    allowance = Allowance.objects.get()
    assert client.get(f"/admin/allowed/{allowance.pk}/change/").status_code == 200
    client.post(f"/admin/allowed/{allowance.pk}/delete/", {"post": "yes"})

    actions = AuditEvent.objects.filter(actor="site-admin").order_by("id").values_list("action", flat=True)
    assert list(actions) == ["connection.add", "connection.delete", "allowance.add", "allowance.remove"]
    assert not Connection.objects.exists()
    assert not Allowance.objects.exists()


def test_a_typed_password_survives_a_form_error(acme, editor):
    response = client_for(editor).post("/t/acme/connections/add/", {"url": "wrong", "password": "typed-once"})

    assert 'value="typed-once"' in response.text
