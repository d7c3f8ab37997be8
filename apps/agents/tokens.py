"""Remote agents' tokens. An agent may have several, so that one can be replaced while it works."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from apps.agents.models import AgentToken
from apps.core.db.prepared import prepared
from apps.core.errors import Refused
from apps.engine.worker.wire import TOKEN_PREFIX
from apps.execution.agents import find_living
from apps.execution.models import ProcessHeartbeat
from apps.permissions import audit
from apps.permissions.actors import Actor
from apps.permissions.tokens import USED_AT_INTERVAL, digest, generate
from apps.workflows.agents import save_agent
from apps.workflows.models import DEFAULT_AGENT, Agent

MAX_TOKENS = 20  # for each agent


@transaction.atomic
def create_token(*, agent: Agent, by: Actor = None) -> tuple[AgentToken, str]:
    """Create a token, which makes the agent remote. Return it with its text."""
    set_remote(agent=agent, is_remote=True, by=by)
    if agent.tokens.count() >= MAX_TOKENS:
        raise Refused(f"The agent {agent} has {MAX_TOKENS} tokens. Revoke those that it does not use.")
    token = AgentToken(agent=agent)
    text, token.prefix, token.digest = generate(TOKEN_PREFIX)
    token.save()
    audit.record_on_site(by, "agent_token.add", agent, token=str(token))
    return token, text


@transaction.atomic
def revoke_tokens(*, tokens: QuerySet[AgentToken], by: Actor = None) -> int:
    """Refuse the tokens from their next call on. Return how many there were."""
    found = list(tokens.select_related("agent").select_for_update(of=["self"]))
    for token in found:
        audit.record_on_site(by, "agent_token.revoke", token.agent, token=str(token))
        token.delete()
    return len(found)


def authenticate(text: str) -> Agent | None:
    """Return the agent that a token belongs to, or None."""
    for token in _read_token(digest(text)):
        now = timezone.now()
        if token.used_at is None or now - token.used_at > USED_AT_INTERVAL:
            AgentToken.objects.filter(pk=token.pk).update(used_at=now)
        return token.agent
    return None


@prepared
def _read_token(digest: str) -> QuerySet[AgentToken]:
    return AgentToken.objects.select_related("agent").filter(digest=digest).order_by()


@transaction.atomic
def configure_agent(*, is_remote: bool | None = None, by: Actor = None, **fields: Any) -> Agent:
    """Add or change an agent as `save_agent` does, and choose its kind unless `is_remote` is None."""
    agent = save_agent(by=by, **fields)
    if is_remote is not None:
        set_remote(agent=agent, is_remote=is_remote, by=by)
    return agent


@transaction.atomic
def set_remote(*, agent: Agent, is_remote: bool, by: Actor = None) -> None:
    """Choose whether remote processes or trusted workers serve an agent. It never has both."""
    locked = Agent.objects.select_for_update().filter(pk=agent.pk)
    if (current := locked.first()) is None:
        raise Refused(f"The agent {agent} has been removed.")
    if current.is_remote != is_remote:
        if agent.name == DEFAULT_AGENT:
            raise Refused(
                "The default agent serves every tenant, so it cannot be remote. "
                "Add another with `towpath agent set NAME --tenant SLUG`."
            )
        if find_living(ProcessHeartbeat.Kind.WORKER).filter(agent=agent.name).exists():
            running = "workers" if is_remote else "remote processes"
            raise Refused(
                f"The agent {agent} has {running}, and an agent is either remote or a group of workers. "
                "Stop them first, or add another agent."
            )
        revoke_tokens(tokens=agent.tokens.all(), by=by)
        ProcessHeartbeat.objects.filter(agent=agent.name).delete()
        locked.update(is_remote=is_remote, version="", seen_at=None)
        audit.record_on_site(
            by, "agent.change", agent, is_remote=is_remote, before={"is_remote": not is_remote}
        )
    agent.refresh_from_db()
