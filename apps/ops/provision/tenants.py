"""Provisions one tenant, in the order in which its parts depend on each other."""

from typing import Any

from apps.connections.models import Connection
from apps.core.errors import Invalid
from apps.engine.definition.base import suggest
from apps.engine.definition.variables import Variables
from apps.ops.provision.changes import Change, Differs, Mode, Outcome, compare, show
from apps.ops.provision.channels import provision_channels
from apps.ops.provision.connections import provision_allowances, provision_connections, prune_connections
from apps.ops.provision.members import provision_members, provision_roles, prune_roles
from apps.ops.provision.problems import name_some
from apps.ops.provision.spec import AllowancesSpec, TenantSpec
from apps.ops.provision.stored import Stored, read_tenants
from apps.ops.retention import PERIODS, set_retention
from apps.permissions.last_admin import report_lost_admins
from apps.permissions.members import act_as
from apps.permissions.models import Member
from apps.permissions.provision import change_tenant, create_tenant
from apps.signin.requirements import list_stopped_tokens, set_requirement
from apps.tenants.models import Tenant
from apps.workflows.agents import set_access
from apps.workflows.apply import FileSet, InvalidFiles, apply_files
from apps.workflows.models import DEFAULT_AGENT, Agent, Workflow
from apps.workflows.validity import get_valid_definition

# Workflows are marked with this source, as by `apply --source`, so the checkout may move.
SOURCE = "provision"
ANY_SIGN_IN = "any"


def provision_tenant(outcome: Outcome, stored: Stored | None = None) -> None:
    """A comparison passes what it has read ahead. Otherwise the tenant is locked, and read here."""
    request, slug = outcome.request, outcome.slug
    spec = request.file.tenants[slug]
    stored = stored or read_tenants([slug], lock=True).get(slug, Stored())
    found = stored.tenant
    if found and found.deleting_since:
        outcome.report(outcome.location, f"{found.explain_inactive()} Take it out of the file.")
        return
    if found and found.suspended_at:
        outcome.notes.append(found.explain_inactive())
    is_writing = outcome.mode is not Mode.COMPARE
    with report_lost_admins([found] if found and is_writing else []) as warnings:
        member = _provision_settings(outcome, found, spec)
        provision_roles(outcome, member, spec.roles or {})
        provision_members(outcome, member, spec, stored.members)
    outcome.notes += warnings
    if not found and member.tenant.generation > 1:
        _report_deleted(outcome)
    provision_allowances(outcome, member, spec.allowances or AllowancesSpec(), stored.allowances)
    other_agents = _grant_agents(outcome, member, spec.agents or (), stored.agents)
    other_connections = provision_connections(outcome, member, spec.connections or {}, stored.connections)
    provision_channels(outcome, member, spec.channels, stored.channels)
    # With a connection missing, the workflows would only repeat its problem.
    if (
        slug in request.file.workflows
        and not outcome.problems
        and outcome.location not in request.file.skipped
    ):
        _apply_workflows(outcome, member, spec)
    prune_connections(outcome, member, other_connections, spec.connections)
    _prune_agents(outcome, member, other_agents, spec.agents)
    prune_roles(outcome, member, spec.roles, stored.roles)


def _report_deleted(outcome: Outcome) -> None:
    """A file that still lists a former customer must not start reading their data again."""
    deleted = f"An earlier tenant {outcome.slug} was deleted."
    if outcome.request.file.workflows.get(outcome.slug):
        advice = (
            f"Take it out of the file or, to start afresh, run `towpath tenant add {outcome.slug}` first."
        )
        outcome.report(outcome.location, f"{deleted} {advice}")
    else:
        outcome.notes.append(f"{deleted} This one starts empty.")


def _provision_settings(outcome: Outcome, found: Tenant | None, spec: TenantSpec) -> Member:
    request, slug = outcome.request, outcome.slug
    stored = _read_settings(found or Tenant(name=slug))
    wanted: dict[str, Any] = {key: getattr(spec, key) for key in stored}
    wanted |= {key: wanted[key] or "forever" for key in spec.model_fields_set.intersection(PERIODS)}
    differing = {key: value for key, value in wanted.items() if value not in (None, stored[key])}
    if found and not differing:
        return act_as(request.by, found)
    details = compare(stored if found else {}, differing)
    with outcome.change("tenant", slug, "updated" if found else "created", details):
        general = {key: differing.get(key, stored[key]) for key in ("name", "time_zone", "max_running_nodes")}
        line = next((key for key in ("time_zone", "name") if key in differing), "max_running_nodes")
        tenant = found
        if not tenant:
            with outcome.attempt(line):
                tenant = create_tenant(
                    slug=slug, name=general["name"], time_zone=general["time_zone"], by=request.by
                )
        # A stand-in lets the rest of a refused tenant be checked. The problem rolls it back.
        member = act_as(request.by, tenant or create_tenant(slug=slug))
        if tenant and any(getattr(tenant, key) != value for key, value in general.items()):
            with outcome.attempt(line):
                change_tenant(member=member, **general)
        if periods := {key: getattr(spec, key) for key in PERIODS if key in differing}:
            with outcome.attempt(max(periods, key=lambda key: periods[key] or 0)):
                set_retention(member=member, **periods)
        if rule := differing.get("required_sign_in"):
            with outcome.attempt("required_sign_in"):
                _require_sign_in(outcome, member, "" if rule == ANY_SIGN_IN else rule)
        if differing:
            member.tenant.refresh_from_db()
    return member


def _read_settings(tenant: Tenant) -> dict[str, Any]:
    return {
        **{key: getattr(tenant, key) for key in ("name", "time_zone", "max_running_nodes")},
        "required_sign_in": tenant.required_sign_in or ANY_SIGN_IN,
        **{key: getattr(tenant, key) or "forever" for key in PERIODS},
    }


def _require_sign_in(outcome: Outcome, member: Member, requirement: str) -> None:
    set_requirement(member=member, requirement=requirement)
    if stopped := [
        f"{show(one.name)} ({one.user})" for one in list_stopped_tokens(member.tenant, requirement)
    ]:
        outcome.notes.append(f"The sign-in rule stops these API tokens: {name_some(stopped)}.")


def _grant_agents(
    outcome: Outcome, member: Member, names: tuple[str, ...], present: list[Agent]
) -> list[Agent]:
    """Let the tenant use these agents, and return the others that it may use."""
    granted = {agent.name: agent for agent in present}
    for name in dict.fromkeys(names):
        if (
            granted.pop(name, None)
            or name == DEFAULT_AGENT
            or ("agents", name) in outcome.request.file.skipped
        ):
            continue
        with outcome.attempt("agents", names.index(name)), outcome.change("access to agent", name, "created"):
            if not (agent := Agent.objects.filter(name=name).first()):
                advice = suggest(name, list(Agent.objects.values_list("name", flat=True)))
                raise Invalid(
                    f"There is no agent {name[:100]}. Add it under the top-level `agents`. {advice}"
                )
            set_access(member=member, agent=agent, granted=True)
    return list(granted.values())


def _prune_agents(outcome: Outcome, member: Member, others: list[Agent], section: object) -> None:
    for agent in others:
        workflows = Workflow.objects.restrict(member).filter(
            archived_at=None, version__source__contains=agent.name
        )
        pinned = (
            one for one in workflows if (found := get_valid_definition(one)) and found.agent == agent.name
        )
        reason = next((f"the workflow {one} uses it" for one in pinned), "")
        if not reason and (
            connection := Connection.objects.restrict(member).filter(agent=agent.name).first()
        ):
            reason = f"the connection {connection} uses it"
        if outcome.may_remove("access to agent", agent.name, section=section, reason=reason):
            with outcome.change("access to agent", agent.name, "removed"):
                set_access(member=member, agent=agent, granted=False)


def _apply_workflows(outcome: Outcome, member: Member, spec: TenantSpec) -> None:
    request = outcome.request
    try:
        applied = apply_files(
            members=[member],
            files=FileSet(request.file.workflows[outcome.slug], label=SOURCE),
            variables=Variables(spec.variables, {}),
            prune=request.prune,
            watermarks=request.watermarks,
            dry_run=outcome.mode is Mode.COMPARE,
        )
    except InvalidFiles as error:
        for _, text in error.by_tenant:
            outcome.report((*outcome.location, "workflows"), text)
        return
    for one in applied:
        if one.kind != "unchanged" and outcome.mode is Mode.COMPARE:
            raise Differs
        if one.kind != "unchanged":
            outcome.changes.append(Change(outcome.slug, "workflow", one.name, one.kind, (), one.difference))
    others = Workflow.objects.restrict(member).filter(archived_at=None, version__isnull=False)
    for name in others.exclude(name__in=[one.name for one in applied]).values_list("name", flat=True):
        outcome.may_remove("workflow", name, section=spec.workflows, reason="it was not provisioned")
