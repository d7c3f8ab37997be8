"""Erase a tenant's rows in batches. They are found by following foreign keys, so no model needs listing."""

from collections.abc import Iterator
from typing import Any

from axes.models import AccessAttempt, AccessFailureLog, AccessLog
from django.contrib.auth.models import User
from django.db import connection, models
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.deletion import get_candidate_relations_to_delete

from apps.alerts.routes import forget_tenant
from apps.core.db.locks import lock_tenant
from apps.execution.models import RpcRequest, RunChange
from apps.exports.models import Export
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow

BATCH_ROWS = 500
# PROTECT and RESTRICT guard against deleting a row by itself. What refers to it is still the tenant's.
OWNING = (models.CASCADE, models.PROTECT, models.RESTRICT)


def find_sole_users(tenant: Tenant) -> QuerySet[User]:
    """Return the tenant's members whose accounts go with it: they have no other use on the site."""
    elsewhere = Member.objects.filter(user=OuterRef("pk")).exclude(tenant=tenant)
    return User.objects.filter(~Exists(elsewhere), memberships__tenant=tenant, is_superuser=False)


def erase_rows(tenant: Tenant) -> Iterator[None]:
    """Delete every row that belongs to the tenant, and yield after each batch."""
    is_own = Exists(Run.objects.filter(pk=OuterRef("run_id"), tenant=tenant))
    yield from _erase(tenant, RunChange.objects.filter(is_own))
    # Most rows are reached through these two by an index, and only through them.
    for model in (Run, Workflow):
        yield from _erase(tenant, model.objects.filter(tenant=tenant))
    yield from _erase(tenant, RpcRequest.objects.filter(tenant_id=tenant.pk))  # It has no foreign key.
    while _erase_member(tenant):
        yield
    for rows in _list_dependents(Tenant, [tenant.pk]):
        yield from _erase(tenant, rows)


def erase_tenant(tenant: Tenant) -> None:
    """Delete the tenant's own row. If anything still refers to it, the database refuses."""
    forget_tenant(tenant.slug)
    # Any file that the console has exported may hold its rows, even one made during the deletion.
    Export.objects.filter(tenant=None).defer("packed_ids").delete()
    # QuerySet.delete() would search every table once more, while SQLite's other writers wait.
    with lock_tenant(tenant.pk), connection.cursor() as cursor:
        cursor.execute(f"DELETE FROM {Tenant._meta.db_table} WHERE id = %s", [tenant.pk])


def _erase(tenant: Tenant, rows: QuerySet[Any]) -> Iterator[None]:
    """Delete a batch's dependents before the batch, so that no cascade is ever larger than a batch."""
    while ids := list(rows.order_by().values_list("pk", flat=True)[:BATCH_ROWS]):
        for dependents in _list_dependents(rows.model, ids):
            yield from _erase(tenant, dependents)
        with lock_tenant(tenant.pk):
            rows.model._base_manager.filter(pk__in=ids).delete()  # Its signals discard the rows' files.
        yield


def _list_dependents(model: type[models.Model], ids: list[Any]) -> Iterator[QuerySet[Any]]:
    relations: Any = get_candidate_relations_to_delete(model._meta)
    for relation in relations:
        if relation.on_delete in OWNING:
            yield relation.related_model._base_manager.filter(**{f"{relation.field.name}__in": ids})


def _erase_member(tenant: Tenant) -> bool:
    """Delete one membership, with its account if that has no other use. Return whether there was one."""
    with lock_tenant(tenant.pk):
        if (member := tenant.members.first()) is None:
            return False
        # This waits for another tenant that is adding the user, or deleting them too.
        user = User.objects.select_for_update().get(pk=member.user_id)
        if find_sole_users(tenant).contains(user):
            _erase_user(user)
        else:
            member.delete()
    return True


def _erase_user(user: User) -> None:
    """Delete an account with its sign-in records, except those under a name that another account has too."""
    user.delete()
    for name in filter(None, {user.username, user.email}):
        if not User.objects.filter(Q(username__iexact=name) | Q(email__iexact=name)).exists():
            for log in (AccessAttempt, AccessFailureLog, AccessLog):
                log.objects.filter(username__iexact=name).delete()
