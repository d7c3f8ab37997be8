"""Set Range: running a workflow, and those nested in it, over a window of cursor values."""

from collections.abc import Mapping

from apps.core.db.locks import (
    lock_tenant,
    retry_on_deadlock,
)
from apps.core.errors import Invalid, Refused
from apps.execution.actions.cursor_types import (
    CursorType,
    ask_cursor_types,
    check_values,
    find_cursor_types,
    guess_cursor_type,
)
from apps.execution.actions.start import check_parameters, launch, reload_for
from apps.execution.worker.rpc import Unanswered
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.confirmations import check_confirmation, fingerprint_workflow
from apps.workflows.models import Workflow
from apps.workflows.nested import list_nested


@retry_on_deadlock
def start_range(
    *,
    member: Member,
    workflow: Workflow,
    start: str | None,
    end: str | None,
    parameters: Mapping[str, object] | None = None,
    time_zone: str = "",
    foreground: bool = False,
    confirmation: str = "",
    is_checked: bool = False,
) -> Run:
    """Queue a run over a window of cursor values, from `start` up to but not including `end`.

    `time_zone` is as in `Window`. A caller that is inside a transaction calls `check_range` before that
    begins, and passes `is_checked`.
    """
    window = {"start": (start or "").strip() or None, "end": (end or "").strip() or None}
    window |= {"time_zone": time_zone} if time_zone else {}
    if not is_checked:
        check_range(
            member=member, workflow=workflow, start=start, end=end, parameters=parameters, time_zone=time_zone
        )
    with lock_tenant(member.tenant_id) as now:
        workflow = _admit(member, workflow)
        check_confirmation(confirmation, fingerprint_workflow(workflow))
        values = check_parameters(workflow, parameters)
        return launch(member, workflow, now, foreground=foreground, parameters=values, window=window)


def check_range(
    *,
    member: Member,
    workflow: Workflow,
    start: str | None,
    end: str | None,
    parameters: Mapping[str, object] | None = None,
    time_zone: str = "",
) -> None:
    """Refuse a range that some step could not load. It may ask the sources, so no transaction may be open."""
    workflow = _admit(member, workflow)
    ends = {"The range's start": (start or "").strip(), "The range's end": (end or "").strip()}
    if not (given := {what: typed for what, typed in ends.items() if typed}):
        raise Invalid("Give the range a start, an end, or both.")
    guess, values = guess_cursor_type(given), check_parameters(workflow, parameters)
    steps = {one: _list_steps(one) for one in (workflow, *list_nested(workflow))}
    cursors = []
    try:
        for one in steps:
            cursors += ask_cursor_types(member, one, steps[one], values if one == workflow else {})
    except Unanswered as error:
        # A single step that cannot take the range fails before it has loaded anything.
        if sum(map(len, steps.values())) > 1:
            raise Refused(f"The range could not be checked against each step's cursor. {error}") from None
    check_values(given, cursors or [guess], time_zone)


def list_cursor_types(member: Member, workflow: Workflow) -> list[CursorType]:
    """Those that a range would have to fit, as far as the watermarks show them."""
    return [
        cursor
        for one in (workflow, *list_nested(workflow))
        for cursor in find_cursor_types(member, one, _list_steps(one)).values()
    ]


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


def _admit(member: Member, workflow: Workflow) -> Workflow:
    workflow = reload_for(member, Action.RESET, workflow)
    member.require(Action.RUN, workflow)
    if reason := explain_no_range(workflow):
        raise Refused(reason)
    for nested in list_nested(workflow):
        if nested.version and nested.version.takes_range and not member.may(Action.RESET, nested.type_id):
            member.deny("reset on a workflow that this one nests")
    return workflow


def _list_steps(workflow: Workflow) -> list[str]:
    return [step for step, copy in workflow.definition.copies.items() if copy.takes_range]
