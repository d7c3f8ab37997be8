"""The links in a run's menu and on its page."""

from dataclasses import dataclass

from django.utils.http import urlencode

from apps.execution.actions.registry import list_run_actions
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.ui.sites import tenant_url


@dataclass(frozen=True)
class Link:
    label: str
    icon: str
    url: str  # of a page, or of a confirmation that posts to itself
    refusal: str = ""  # why the link is disabled, if it is


def link_actions(member: Member, run: Run, *, next_url: str = "") -> dict[str, Link]:
    """Return a link for each action by name, refused ones included. This makes queries: avoid it in lists."""
    query = f"?{urlencode({'next': next_url})}" if next_url else ""
    return {
        action.name: Link(
            action.label,
            action.icon,
            tenant_url(member.tenant.slug, f"{action.name}_run", run.pk) + query,
            action.explain_refusal(member, run),
        )
        for action in list_run_actions()
        if action.applies_to(run)
    }


def list_menu(member: Member, run: Run, *, next_url: str) -> list[Link]:
    page = tenant_url(member.tenant.slug, "run", run.pk)
    no_diagram = "" if run.version_id else "This run has no definition to draw."
    return [
        Link("View", "visibility", page),
        *link_actions(member, run, next_url=next_url).values(),
        Link("Diagram", "account_tree", f"{page}?view=diagram", no_diagram),
    ]
