"""Provisions what belongs to no tenant: workflow types, agents and the site's alert channels."""

from apps.agents.tokens import configure_agent
from apps.alerts.services import list_channels
from apps.ops.provision.changes import Mode, Outcome, compare
from apps.ops.provision.channels import provision_channels
from apps.permissions.models import WorkflowType
from apps.permissions.roles import add_workflow_type, change_workflow_type, install_types
from apps.workflows.models import DEFAULT_AGENT, Agent


def provision_site(outcome: Outcome) -> None:
    site, by = outcome.request.file.site, outcome.request.by
    if outcome.mode is not Mode.COMPARE:
        install_types()  # A site without tenants has none yet, and its rules may name them.
    for name, spec in (site.workflow_types or {}).items():
        found = WorkflowType.objects.filter(name=name).first()
        details = compare({"description": found.description} if found else {}, dict(spec))
        if found and not details:
            continue
        with (
            outcome.attempt("workflow_types", name),
            outcome.change("workflow type", name, "updated" if found else "created", details),
        ):
            if found:
                change_workflow_type(workflow_type=found, description=spec.description or "", by=by)
            else:
                add_workflow_type(name=name, description=spec.description or "", by=by)

    agents = {agent.name: agent for agent in Agent.objects.all()}
    for name, wanted in (site.agents or {}).items():
        agent = agents.pop(name, None)
        stored = {"description": agent.description, "remote": agent.is_remote} if agent else {}
        details = compare(stored, dict(wanted))
        if agent and not details:
            continue
        with (
            outcome.attempt("agents", name),
            outcome.change("agent", name, "updated" if agent else "created", details),
        ):
            configure_agent(name=name, description=wanted.description, is_remote=wanted.remote, by=by)
    if site.agents is not None:
        for name in sorted(agents.keys() - {DEFAULT_AGENT}):
            outcome.may_remove("agent", name, section=site.agents, reason="`towpath agent remove` removes it")

    provision_channels(outcome, by, site.channels, list_channels(by).prefetch_related("rules"))
