"""Set Range: running a workflow, and those nested in it, over a window of cursor values."""

from collections.abc import Mapping

from apps.execution.starting import check_parameters, launch, reload_for
from apps.execution.transitions import transition
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.tenants.errors import Invalid, Refused
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow
from apps.workflows.nesting import list_nested

MAX_BOUND_LENGTH = 200


def start_range(
    *,
    member: Member,
    workflow: Workflow,
    start: str | None,
    end: str | None,
    parameters: Mapping[str, object] | None = None,
    foreground: bool = False,
    confirmation: str = "",
) -> Run:
    """Queue a run over a window of cursor values, from `start` up to but not including `end`."""
    window = {"start": (start or "").strip() or None, "end": (end or "").strip() or None}
    with transition() as now:
        workflow = reload_for(member, Action.RESET, workflow)
        member.require(Action.RUN, workflow)
        if reason := explain_no_range(workflow):
            raise Refused(reason)
        for nested in list_nested(workflow):
            if nested.version and nested.version.takes_range and not member.may(Action.RESET, nested.type_id):
                member.deny("reset on a workflow that this one nests")
        if not any(window.values()):
            raise Invalid("Give the range a start, an end, or both.")
        if any(
            bound and (len(bound) > MAX_BOUND_LENGTH or not bound.isprintable()) for bound in window.values()
        ):
            raise Invalid("Each end of the range must be one date, time, number or row version.")
        check_confirmation(confirmation, fingerprint_workflow(workflow))
        values = check_parameters(workflow, parameters)
        return launch(member, workflow, now, foreground=foreground, parameters=values, window=window)


def explain_no_range(workflow: Workflow) -> str:
    """Why Set Range cannot be used, or nothing if it can."""
    copies = workflow.definition.copies
    if not any(copy.takes_range for copy in copies.values()):
        return "No step of this workflow reads by a date, number or row version, so it has no range to set."
    if replacing := [step for step, copy in copies.items() if copy.target.mode == "replace"]:
        return f"The step {replacing[0]} replaces its target, so this workflow cannot run over a range."
    return ""


def warn_of_repeats(member: Member, workflow: Workflow) -> str:
    """Which targets a range would give the same rows twice, or nothing."""
    targets = [
        f"{copy.target.connection}: {copy.target.table or copy.target.path}"
        if member.may(Action.VIEW, one.type_id)
        else "the target of a nested workflow"
        for one in (workflow, *list_nested(workflow))
        for copy in one.definition.copies.values()
        # A copy of new files ignores the range, and so skips those that it has loaded.
        if copy.target.mode == "append" and (copy.takes_range or not copy.incremental)
    ]
    if not (names := ", ".join(dict.fromkeys(targets))):
        return ""
    return (
        f"Rows that were loaded before will be appended a second time to {names}. "
        "So will rows of the range that lie past the watermark, by the next run."
    )
