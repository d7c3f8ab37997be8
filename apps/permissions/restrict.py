"""`restrict`, which limits every query on tenants' rows to what a member may see or do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeVar

from django.core.exceptions import ImproperlyConfigured
from django.db import models

if TYPE_CHECKING:
    from apps.permissions.models import Member

M = TypeVar("M", bound=models.Model)


@dataclass(frozen=True)
class Ownership:
    """The lookup paths from a model to the tenant, type and users that decide who may see its rows."""

    tenant: str
    type: str | None = None  # without a workflow type, a row is for tenant admins alone
    starter: str | None = None  # the user who started the run, for roles limited to their own runs
    user: str | None = None  # the user to whom an untyped row belongs, and who may see it too
    node: str | None = None  # the lookup prefix of the row's node, whose nested types count as well


class RestrictedQuerySet(models.QuerySet[M]):
    def restrict(self, member: "Member", action: str = "view") -> Self:
        """Return only the rows of the member's tenant on which the member may take the action."""
        ownership = getattr(self.model, "ownership", None)
        if not isinstance(ownership, Ownership):
            raise ImproperlyConfigured(f"{self.model.__name__} does not declare its ownership.")
        rows = self.filter(**{ownership.tenant: member.tenant_id})
        if not member.may_attempt(action):
            return rows.none()
        if member.role.is_admin:
            return rows
        if ownership.type is None:
            return rows.filter(**{ownership.user: member.user_id}) if ownership.user else rows.none()
        if ownership.starter and member.role.own_runs_only:
            rows = rows.filter(**{ownership.starter: member.user_id})
        types = sorted(member.find_types(action))
        if ownership.node is not None:
            rows = rows.filter(allow_nested(ownership.node, types))
        return rows.filter(**{f"{ownership.type}__in": types})


def allow_nested(node: str, types: list[str]) -> models.Q:
    field = f"{node}nested_types"
    # Names of types are slugs, so they need no escaping.
    allowed = models.Q((field, "")) | models.Q((f"{field}__regex", f"^({' |'.join(types)} )*$"))
    return allowed | models.Q((f"{node}isnull", True)) if node else allowed
