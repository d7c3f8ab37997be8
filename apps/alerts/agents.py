"""Open an incident for each workflow whose remote agent is silent or of the wrong version, and close it."""

from datetime import datetime, timedelta

from apps.alerts.incidents import close, find_open, open_incident
from apps.alerts.models import Kind, Round
from apps.core.db.locks import lock_alerts
from apps.engine.worker.wire import is_compatible
from apps.execution.agents import check_health, explain_absence
from apps.workflows.models import Agent, Workflow
from apps.workflows.validity import get_valid_definition

SILENT_AFTER = timedelta(minutes=1)
CONFIRMED_WITHIN = timedelta(minutes=2)


def check_agents(now: datetime) -> None:
    absent = _find_absent(now)
    if not (absent or find_open(Kind.AGENT_SILENT).exists()):
        return
    reasons = {one: reason for agent, reason in absent.items() for one in _list_pinned(agent)}
    with lock_alerts():
        recovery = "Its agent is working again, or the workflow no longer uses that agent."
        close(find_open(Kind.AGENT_SILENT).exclude(workflow__in=reasons), recovery, now)
        if reasons and _is_confirmed(now):
            for workflow, reason in reasons.items():
                open_incident(workflow, Kind.AGENT_SILENT, f"{reason} Runs wait until it is back.", now)


def _find_absent(now: datetime) -> dict[Agent, str]:
    """Return the reason for each absent agent. One that has never called is still being set up."""
    suspects = [
        agent
        for agent in Agent.objects.filter(is_remote=True)
        if agent.seen_at and (now - agent.seen_at > SILENT_AFTER or not is_compatible(agent.version))
    ]
    health = check_health(suspects, None) if suspects else {}
    return {agent: reason for agent in suspects if (reason := explain_absence(agent, health[agent.name]))}


def _list_pinned(agent: Agent) -> list[Workflow]:
    workflows = Workflow.objects.filter(tenant__in=agent.tenants.all(), archived_at=None)
    mentioning = workflows.filter(version__source__contains=agent.name)  # which saves parsing the others
    valid = filter(get_valid_definition, mentioning.select_related("version"))
    return [one for one in valid if one.agent == agent.name]


def _is_confirmed(now: datetime) -> bool:
    """Return whether the last check found an absence too. After an outage, every agent looks silent."""
    is_second = Round.objects.filter(name="agents", due_at__gte=now).exists()
    Round.objects.update_or_create(name="agents", defaults={"due_at": now + CONFIRMED_WITHIN})
    return is_second
