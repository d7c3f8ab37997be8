"""Fills an empty portal, in a process of its own. It reads a plan, and prints the tokens.

Each tenant has a token, and so has each agent that a workflow names, which makes that agent remote.
"""

import json
import sys
from typing import Any

from apps.ops.startup import set_up_django


def fill_portal(plan: dict[str, Any]) -> dict[str, str]:
    set_up_django()
    from django.contrib.auth.models import User

    from apps.agents import tokens as agent_tokens
    from apps.connections.services import add_connection
    from apps.ops import database
    from apps.permissions.members import command_line_member, set_member
    from apps.permissions.provision import create_tenant
    from apps.permissions.tokens import create_token
    from apps.workflows.agents import save_agent, set_access
    from apps.workflows.models import DEFAULT_AGENT, Agent
    from apps.workflows.services import apply_workflow

    database.migrate()
    tokens = {}
    for slug, wanted in plan.items():
        member = command_line_member(create_tenant(slug=slug))
        user = User.objects.create_user(f"{slug}-admin")
        set_member(member=member, user=user, role="admin")
        tokens[slug] = create_token(member=member, user=user)[1]
        for name in {one["agent"] for one in wanted["workflows"] if "agent" in one}:
            set_access(member=member, agent=save_agent(name=name), granted=True)
        for name, url in wanted["connections"].items():
            add_connection(member=member, name=name, url=url)
        for definition in wanted["workflows"]:
            apply_workflow(member=member, source=json.dumps(definition))
    for agent in Agent.objects.exclude(name=DEFAULT_AGENT):
        tokens[agent.name] = agent_tokens.create_token(agent=agent)[1]
    return tokens


if __name__ == "__main__":
    json.dump(fill_portal(json.load(sys.stdin)), sys.stdout)
