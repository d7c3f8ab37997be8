"""Roles and workflow types."""

from collections.abc import Iterable, Mapping

from django.db import transaction

from apps.core.db.prepared import insert_all
from apps.core.errors import Invalid, Refused
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.actors import Actor
from apps.permissions.models import Grant, Member, Role, WorkflowType
from apps.tenants.models import Tenant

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


def install_types() -> None:
    WorkflowType.objects.bulk_create(
        [WorkflowType(name=name, description=text) for name, text in BUILT_IN_TYPES.items()],
        ignore_conflicts=True,
    )


def install_roles(tenant: Tenant) -> None:
    """Give a new tenant its own copies of the built-in roles, which its admins may then change."""
    install_types()
    roles = Role.objects.bulk_create(
        Role(tenant=tenant, name=name, is_admin=name == "admin") for name in BUILT_IN_ROLES
    )
    _grant_defaults(roles, list(WorkflowType.objects.all()))


@transaction.atomic
def add_workflow_type(*, name: str, description: str = "", by: Actor = None) -> WorkflowType:
    """Add a type to the site. Built-in roles get their usual grants on it, unless they have been narrowed."""
    others = list(WorkflowType.objects.values_list("name", flat=True))
    workflow_type = WorkflowType(name=name, description=description)
    validate_and_save(workflow_type)
    roles = [
        role
        for role in Role.objects.filter(name__in=BUILT_IN_ROLES).prefetch_related("grants")
        if all(set(BUILT_IN_ROLES[role.name]) <= set(role.matrix.get(other, ())) for other in others)
    ]
    _grant_defaults(roles, [workflow_type])
    audit.record_on_site(by, "type.add", workflow_type, description=description)
    return workflow_type


@transaction.atomic
def change_workflow_type(*, workflow_type: WorkflowType, description: str, by: Actor = None) -> None:
    before = (
        WorkflowType.objects.select_for_update(no_key=True).values("description").get(pk=workflow_type.pk)
    )
    workflow_type.description = description
    validate_and_save(workflow_type)
    audit.record_on_site(
        by, "type.change", workflow_type, **audit.compare(before, {"description": description})
    )


@transaction.atomic
def save_role(
    *,
    member: Member,
    role: Role | None = None,
    name: str,
    grants: Mapping[str, Iterable[str]],
    own_runs_only: bool = False,
) -> Role:
    """Add a role, or replace all the settings of `role`. `grants` lists actions by workflow type."""
    member.require_admin()
    saved = _lock_role(member, role) if role else Role(tenant=member.tenant)
    before = {"before": _describe(saved)} if role else {}
    saved.name, saved.own_runs_only = name, own_runs_only
    pairs = _read_grants(grants)
    validate_and_save(saved)
    saved.grants.all().delete()
    Grant.objects.bulk_create(Grant(role=saved, type_id=on, action=action) for on, action in pairs)
    audit.record(member, "role.change" if role else "role.add", saved, **_describe(saved), **before)
    return saved


@transaction.atomic
def delete_role(*, member: Member, role: Role) -> None:
    member.require_admin()
    role = _lock_role(member, role)
    if count := role.members.count():
        holders = "1 member has" if count == 1 else f"{count} members have"
        raise Refused(f"{holders} the role {role}. Give them another under Members first.")
    audit.record(member, "role.delete", role, **_describe(role))
    role.delete()


def find_role(tenant: Tenant, name: str) -> Role:
    roles = {role.name: role for role in tenant.roles.all()}
    if name not in roles:
        raise Invalid(f"There is no role named {name}. Choose from: {', '.join(roles)}.")
    return roles[name]


def _lock_role(member: Member, role: Role) -> Role:
    found = Role.objects.restrict(member, Action.EDIT).select_for_update().filter(pk=role.pk).first()
    if found is None:
        raise Refused(f"This tenant has no role {role}.")
    if found.is_admin:
        raise Refused("The admin role may do everything. It cannot be changed or deleted.")
    return found


def _describe(role: Role) -> dict[str, object]:
    return {"name": role.name, "grants": role.matrix, "own_runs_only": role.own_runs_only}


def _read_grants(grants: Mapping[str, Iterable[str]]) -> set[tuple[str, str]]:
    types = list(WorkflowType.objects.values_list("name", flat=True))
    pairs = {(on, action) for on, actions in grants.items() for action in actions}
    for on, action in sorted(pairs):
        if on not in types:
            raise Invalid(f"There is no workflow type {on}. Choose from: {', '.join(types)}.")
        if action not in Action.values:
            raise Invalid(f"There is no action {action}. Choose from: {', '.join(Action.values)}.")
        if (on, Action.VIEW) not in pairs:
            raise Invalid(f"Nothing on {on} counts without view. Grant view too, or take {action} away.")
    return pairs


def _grant_defaults(roles: Iterable[Role], types: list[WorkflowType]) -> None:
    grants = [
        Grant(role_id=role.pk, type_id=workflow_type.pk, action=action)
        for role in roles
        for workflow_type in types
        for action in BUILT_IN_ROLES[role.name]
    ]
    insert_all(grants)
