"""What suspending and deleting a tenant do to its replication slots."""

import psycopg
import pytest
from click.testing import CliRunner

from apps.cdc.models import Subscription
from apps.connections.models import Connection
from apps.ops.cli import main
from apps.ops.tenants.deletion import advance_deletion, delete_tenant
from apps.ops.tenants.summary import describe_deletion
from apps.ops.tenants.suspension import suspend_tenant
from apps.permissions.models import AuditEvent
from apps.tenants.models import Tenant
from tests.execution.cdc.test_slots import list_made
from tests.support.pages import client_for
from tests.support.running import run_now
from tests.support.slots import guard_slots


@pytest.fixture
def slot(mirror, shop):
    run_now(mirror)
    [name] = set(list_made(shop))
    return name


def test_the_guard_keeps_a_suspended_tenants_slot_within_its_limit(acme, shop, slot):
    suspend_tenant(tenant=acme)
    guard_slots()
    assert list_made(shop) == [slot, slot]

    shop.execute("DELETE FROM orders")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apps.cdc.guard.review", lambda subscription: None)  # It would restore the limit.
        Subscription.objects.update(max_retained=1)
        guard_slots()
    assert list_made(shop) == []


def test_deleting_a_tenant_drops_its_slot_and_publication(acme, shop, slot):
    assert describe_deletion(tenant=acme).slots == [slot]

    assert not delete_tenant(tenant=acme, slug="acme")
    assert Tenant.objects.get().deletion_note == "Waiting for its replication slots to be dropped."
    guard_slots()

    assert advance_deletion(acme.pk, seconds=60)
    assert (list_made(shop), Subscription.objects.count()) == ([], 0)
    assert list(AuditEvent.objects.values_list("action", flat=True)) == ["tenant.delete"]


def test_a_source_that_is_down_is_named_with_the_sql_and_the_guard_goes_on_trying(
    acme, shop, slot, postgres_server, site_admin
):
    allow = f"ALTER DATABASE {Connection.objects.get(name='shop').database} ALLOW_CONNECTIONS "
    with psycopg.connect(postgres_server.url("postgres"), autocommit=True) as server:
        server.execute(allow + "false")
        try:
            result = CliRunner().invoke(main, "tenant delete acme --yes", catch_exceptions=False)
        finally:
            server.execute(allow + "true")

    assert (result.exit_code, Tenant.objects.count(), list_made(shop)) == (0, 0, [slot, slot])
    for text in result.stderr, client_for(site_admin).get("/admin/slots/").text:
        assert ("not currently accepting" in text, "pg_drop_replication_slot" in text) == (True, True)
    assert "mirror" not in repr(Subscription.objects.values().get())

    guard_slots()
    assert (list_made(shop), Subscription.objects.count()) == ([], 0)
