"""Provisions a tenant's roles and members."""

from apps.ops.provision.accounts import provision_user
from apps.ops.provision.changes import Outcome, compare
from apps.ops.provision.problems import name_some
from apps.ops.provision.spec import RoleSpec, TenantSpec
from apps.permissions.last_admin import find_working_admins
from apps.permissions.members import remove_member, set_member
from apps.permissions.models import Member, Role
from apps.permissions.roles import delete_role, save_role


def provision_roles(outcome: Outcome, member: Member, specs: dict[str, RoleSpec]) -> None:
    for name, spec in specs.items():
        role = member.tenant.roles.filter(name=name).prefetch_related("grants").first()
        old = {on: sorted(actions) for on, actions in role.matrix.items()} if role else {}
        new = old if spec.grants is None else {on: sorted(set(to)) for on, to in spec.grants.items() if to}
        stored = {"grants": old, "own_runs_only": role.own_runs_only} if role else {}
        if not (details := compare(stored, {"grants": new, "own_runs_only": spec.own_runs_only})):
            continue
        own_runs_only = (
            bool(role and role.own_runs_only) if spec.own_runs_only is None else spec.own_runs_only
        )
        with (
            outcome.attempt("roles", name),
            outcome.change("role", name, "updated" if role else "created", details),
        ):
            save_role(member=member, role=role, name=name, grants=new, own_runs_only=own_runs_only)


def prune_roles(
    outcome: Outcome, member: Member, specs: dict[str, RoleSpec] | None, present: list[Role]
) -> None:
    for role in (one for one in present if one.name not in (specs or ())):
        reason = "members have it" if role.members.exists() else ""
        if outcome.may_remove("role", role.name, section=specs, reason=reason):
            with outcome.attempt("roles"), outcome.change("role", role.name, "removed"):
                delete_role(member=member, role=role)


def provision_members(outcome: Outcome, member: Member, spec: TenantSpec, present: list[Member]) -> None:
    stored = {one.user.username: one for one in present}
    for name, role in (spec.members or {}).items():
        found = stored.pop(name, None)
        user = provision_user(
            outcome, name, (*outcome.location, "members", name), found.user if found else None
        )
        details = compare({"role": found.role.name} if found else {}, {"role": role})
        if not (user and details) or (*outcome.location, "roles", role) in outcome.request.file.skipped:
            continue
        with (
            outcome.attempt("members", name),
            outcome.change("member", name, "updated" if found else "created", details),
        ):
            set_member(member=member, user=user, role=role)
            # An invitation lets anyone choose a username, so the existing account may be someone else's.
            if not found and (others := _list_unforeseen_tenants(outcome, name)):
                outcome.notes.append(f"{name} is an existing account, which is also in: {name_some(others)}.")
    for name, extra in stored.items():
        reason = _explain_last_admin(extra) if outcome.request.prune and extra.role.is_admin else ""
        if outcome.may_remove("member", name, section=spec.members, reason=reason):
            with outcome.change("member", name, "removed"):
                remove_member(member=member, user=extra.user)


def _list_unforeseen_tenants(outcome: Outcome, name: str) -> list[str]:
    """Return the user's tenants for which the file does not list them."""
    slugs = Member.objects.filter(user__username=name).order_by("pk").values_list("tenant__slug", flat=True)
    tenants = outcome.request.file.tenants
    return [slug for slug in slugs if slug not in tenants or name not in (tenants[slug].members or ())]


def _explain_last_admin(one: Member) -> str:
    """Return why the tenant needs this admin, or "" if it has another."""
    admins, reason = find_working_admins().filter(tenant=one.tenant_id), "the last admin who can sign in"
    if not admins.exists():
        admins, reason = Member.objects.filter(tenant=one.tenant_id, role__is_admin=True), "the last admin"
    return "" if admins.exclude(pk=one.pk).exists() else reason
