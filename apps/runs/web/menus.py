"""What pages offer to do to one run."""

from dataclasses import dataclass

from django.utils.http import urlencode

from apps.execution.actions.delete import explain_no_delete
from apps.execution.actions.restart.service import explain_no_restart
from apps.execution.actions.stop import explain_no_stop
from apps.execution.actions.undo import explain_no_undo
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.ui.sites import tenant_url


@dataclass(frozen=True)
class RunAction:
    label: str
    icon: str
    url: str  # of a page, or of a confirmation that posts to itself
    refusal: str = ""  # empty if the member may take it now


def list_actions(member: Member, run: Run, *, next_url: str = "") -> list[RunAction]:
    """An action that is refused stays in the list, to show why. It takes queries, so it is for one run."""
    query = f"?{urlencode({'next': next_url})}" if next_url else ""
    return [
        RunAction(label, icon, tenant_url(member.tenant.slug, page, run.pk) + query, explain(member, run))
        for label, icon, page, explain in (
            ("Restart", "replay", "restart", explain_no_restart),
            ("Stop", "stop", "stop", explain_no_stop),
            ("Undo", "undo", "undo", explain_no_undo),
            ("Delete", "delete", "delete_run", explain_no_delete),
        )
        if page != "undo" or (run.version and run.version.undo and run.scope != Scope.UNDO)
    ]


def list_menu(member: Member, run: Run, *, next_url: str) -> list[RunAction]:
    page = tenant_url(member.tenant.slug, "run", run.pk)
    no_diagram = "" if run.version_id else "This run has no definition to draw."
    return [
        RunAction("View", "visibility", page),
        *list_actions(member, run, next_url=next_url),
        RunAction("Diagram", "account_tree", f"{page}?view=diagram", no_diagram),
    ]
