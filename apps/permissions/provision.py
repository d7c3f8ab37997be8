"""Create tenants and users. Only site admins and the command line call these services."""

import secrets

from django.contrib.auth.models import User
from django.db import transaction

from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.permissions.roles import install_roles
from apps.permissions.unique_accounts import save_account
from apps.tenants.models import Tenant


@transaction.atomic
def create_tenant(*, slug: str, name: str = "", time_zone: str = "UTC", by: Actor = None) -> Tenant:
    tenant = Tenant(slug=slug, name=name or slug, time_zone=time_zone)
    if "\0" not in slug:  # PostgreSQL raises an error for it, where validation names the cause.
        if Tenant.objects.filter(slug=slug).exclude(deleting_since=None).exists():
            raise Refused(f"The tenant {slug} is still being deleted. Wait for that, or choose another slug.")
        tenant.generation = audit.count_tenant_deletions(slug) + 1
    validate_and_save(tenant)
    install_roles(tenant)
    audit.record(act_as(by, tenant), "tenant.add", slug, **_describe(tenant))
    return tenant


@transaction.atomic
def change_tenant(*, member: Member, name: str, time_zone: str, max_running_nodes: int) -> None:
    member.require_site_admin()
    tenant = Tenant.objects.select_for_update(no_key=True).get(pk=member.tenant_id)
    before = _describe(tenant)
    tenant.name, tenant.time_zone, tenant.max_running_nodes = name, time_zone, max_running_nodes
    validate_and_save(tenant)
    audit.record(member, "tenant.change", tenant.slug, **audit.compare(before, _describe(tenant)))


def _describe(tenant: Tenant) -> dict[str, object]:
    return {"name": tenant.name, "zone": tenant.time_zone, "cap": tenant.max_running_nodes}


def generate_password() -> str:
    return secrets.token_hex(10)


def create_user(*, username: str, password: str, email: str = "", site_admin: bool = False) -> User:
    if not password:
        raise Invalid("The password is empty.")
    user = User(username=username, email=email, is_staff=site_admin, is_superuser=site_admin)
    user.set_password(password)
    save_account(user)
    return user
