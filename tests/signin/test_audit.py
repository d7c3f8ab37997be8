import pytest
from django.db import IntegrityError, connection, transaction

from apps.permissions.models import AuditEvent
from tests.support.api import make_client
from tests.support.pages import client_for
from tests.support.sign_in import NEW_PASSWORD, enter, turn_on_totp


def test_the_database_refuses_to_change_the_trail(acme):
    table = AuditEvent._meta.db_table
    other = f"REPLACE INTO {table} SELECT * FROM" if connection.vendor == "sqlite" else "TRUNCATE"
    connection.check_constraints()
    for statement in (f"UPDATE {table} SET actor = 'x'", f"DELETE FROM {table}", f"{other} {table}"):
        with pytest.raises(IntegrityError, match="append-only"), transaction.atomic():
            connection.cursor().execute(statement)


def test_a_tenant_reads_and_exports_its_own_sign_ins(tenant_admin, viewer, outsider):
    enter("viewer")
    enter("outsider")
    client, query = client_for(tenant_admin), "action=user.sign_in"

    page = client.get(f"/t/acme/audit/?{query}").text
    file = client.post("/t/acme/audit/export/", {"format": "csv", "query": query}).getvalue().decode()
    [entry] = make_client(tenant_admin, read_only=True).get(f"/api/v1/audit/?{query}").json()["results"]

    assert "Address:</span> 127.0.0.1" in page
    assert "outsider" not in page
    assert [line.split(",")[3] for line in file.splitlines()] == ["Who", "viewer"]
    assert (entry["actor"], entry["details"]["method"]) == ("viewer", "password")


def test_what_a_site_admin_changes_is_recorded(site_admin, viewer):
    client = enter("site-admin").client
    client.post("/admin/types/add/", {"name": "mart"})
    client.post("/admin/agents/add/", {"name": "far"})
    passwords = {"password1": NEW_PASSWORD, "password2": NEW_PASSWORD, "usable_password": "true"}
    client.post(f"/admin/users/{viewer.user_id}/password/", passwords)

    assert set(AuditEvent.objects.filter(actor="site-admin").values_list("tenant__slug", "action")) == {
        (None, "user.sign_in"),
        (None, "type.add"),
        (None, "agent.add"),
        ("acme", "user.change"),
    }
    assert b"type.add" in client.post("/admin/audit/export/", {"format": "csv"}).getvalue()


def test_wrong_passwords_and_codes_are_recorded_but_not_what_was_typed(viewer):
    turn_on_totp(enter("viewer").client)
    enter("viewer", "a guess")
    enter("a password in the wrong field")
    enter("viewer").client.post("/sign-in/code/", {"code": "000000x"})

    failures = AuditEvent.objects.filter(action="user.sign_in_failed").order_by("id")
    assert list(failures.values_list("tenant__slug", "subject", "details")) == [
        ("acme", "viewer", {"method": method, "address": "127.0.0.1"}) for method in ("password", "code")
    ]
