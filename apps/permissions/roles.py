"""The built-in roles and workflow types."""

from collections.abc import Iterable

from django.db import transaction

from apps.permissions.actions import Action
from apps.permissions.models import Grant, Role, WorkflowType
from apps.tenants.errors import Invalid
from apps.tenants.models import Tenant
from apps.tenants.validation import validate_and_save

BUILT_IN_TYPES = {
    "lake": "Brings raw data in.",
    "warehouse": "Shapes data for analysis.",
    "export": "Sends data out.",
    "external": "Runs in another tool, which reports here.",
}
_OPERATING = [Action.VIEW, Action.VIEW_OBJECTS, Action.RUN, Action.STOP]
BUILT_IN_ROLES = {
    "viewer": [Action.VIEW],
    "operator": _OPERATING,
    "editor": [*_OPERATING, Action.RESET, Action.EDIT],
    "admin": list(Action),
}


def install_roles(tenant: Tenant) -> None:
    """Give a new tenant its own copies of the built-in roles, which its admins may then change."""
    WorkflowType.objects.bulk_create(
        [WorkflowType(name=name, description=text) for name, text in BUILT_IN_TYPES.items()],
        ignore_conflicts=True,
    )
    roles = Role.objects.bulk_create(
        Role(tenant=tenant, name=name, is_admin=name == "admin") for name in BUILT_IN_ROLES
    )
    _grant_defaults(roles, list(WorkflowType.objects.all()))


@transaction.atomic
def add_workflow_type(*, name: str, description: str = "") -> WorkflowType:
    """Add a type to the site. The built-in roles get their usual grants on it, and other roles none."""
    workflow_type = WorkflowType(name=name, description=description)
    validate_and_save(workflow_type)
    _grant_defaults(Role.objects.filter(name__in=BUILT_IN_ROLES), [workflow_type])
    return workflow_type


def find_role(tenant: Tenant, name: str) -> Role:
    roles = {role.name: role for role in tenant.roles.all()}
    if name not in roles:
        raise Invalid(f"There is no role named {name}. Choose from: {', '.join(roles)}.")
    return roles[name]


def _grant_defaults(roles: Iterable[Role], types: list[WorkflowType]) -> None:
    Grant.objects.bulk_create(
        Grant(role=role, type=workflow_type, action=action)
        for role in roles
        for workflow_type in types
        for action in BUILT_IN_ROLES[role.name]
    )
