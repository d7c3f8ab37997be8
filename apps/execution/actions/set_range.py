"""Set Range: run a workflow, and those nested in it, over a window of cursor values."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict, Unpack

from apps.core.db.locks import lock_tenant, retry_on_deadlock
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


class Bounds(TypedDict):
    """A range as it was typed: from `start` up to but not including `end`."""

    start: str | None
    end: str | None
    time_zone: NotRequired[str]  # as in `Window`


@retry_on_deadlock
def start_range(
    *,
    member: Member,
    workflow: Workflow,
    parameters: Mapping[str, object] | None = None,
    foreground: bool = False,
    confirmation: str = "",
    is_checked: bool = False,
    **bounds: Unpack[Bounds],
) -> Run:
    """Queue a run over a window of cursor values.

    A caller inside a transaction calls `check_range` before the transaction begins, and passes `is_checked`.
    """
    if not is_checked:
        check_range(member, workflow, parameters, **bounds)
    with lock_tenant(member.tenant_id) as now:
        workflow = _reload_for_range(member, workflow)
        check_confirmation(confirmation, fingerprint_workflow(workflow))
        values = check_parameters(workflow, parameters)
        return launch(member, workflow, now, foreground=foreground, parameters=values, window=_read(bounds))


def check_range(
    member: Member, workflow: Workflow, parameters: Mapping[str, object] | None, **bounds: Unpack[Bounds]
) -> None:
    """Refuse a range that some step could not load. It may query the sources, so open no transaction."""
    workflow, window = _reload_for_range(member, workflow), _read(bounds)
    given = {f"The range's {end}": typed for end in ("start", "end") if (typed := window[end])}
    if not given:
        raise Invalid("Give the range a start, an end, or both.")
    guess, values = guess_cursor_type(given), check_parameters(workflow, parameters)
    steps = _list_range_steps(workflow)
    cursors = []
    try:
        for one in steps:
            cursors += ask_cursor_types(member, one, steps[one], values if one == workflow else {})
    except Unanswered as error:
        # A single step that cannot take the range fails before it has loaded anything.
        if sum(map(len, steps.values())) > 1:
            raise Refused(f"The range could not be checked against each step's cursor. {error}") from None
    check_values(given, cursors or [guess], bounds.get("time_zone", ""))


def list_cursor_types(member: Member, workflow: Workflow) -> list[CursorType]:
    """Return the cursor types that a range must fit, as far as the watermarks show them."""
    found = (find_cursor_types(member, one, steps) for one, steps in _list_range_steps(workflow).items())
    return [cursor for cursors in found for cursor in cursors.values()]


def explain_no_range(workflow: Workflow) -> str:
    """Return why the workflow cannot run over a range, or "" if it can."""
    copies = workflow.definition.copies
    if not any(copy.takes_range for copy in copies.values()):
        if workflow.definition.replicates:
            return (
                "A replicate step keeps whole tables equal to their source, so it has no range to set. "
                "Reset a table to compare all its rows again."
            )
        return "No step of this workflow reads by a date, number or row version, so it has no range to set."
    if replacing := [step for step, copy in copies.items() if copy.target.mode == "replace"]:
        return f"The step {replacing[0]} replaces its target, so this workflow cannot run over a range."
    return ""


def warn_of_repeats(member: Member, workflow: Workflow) -> str:
    """Return a warning that names the targets to which a range would append rows twice, or "" if none."""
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


def _reload_for_range(member: Member, workflow: Workflow) -> Workflow:
    """Return the workflow as it is now, if the member may run it over a range."""
    workflow = reload_for(member, Action.RESET, workflow)
    member.require(Action.RUN, workflow)
    if reason := explain_no_range(workflow):
        raise Refused(reason)
    for nested in list_nested(workflow):
        if nested.version and nested.version.takes_range and not member.may(Action.RESET, nested.type_id):
            member.deny("reset on a workflow that this one nests")
    return workflow


def _read(bounds: Bounds) -> dict[str, str | None]:
    """Return the range as `Run.window` stores it."""
    start, end = ((typed or "").strip() or None for typed in (bounds["start"], bounds["end"]))
    return {"start": start, "end": end} | ({"time_zone": zone} if (zone := bounds.get("time_zone")) else {})


def _list_range_steps(workflow: Workflow) -> dict[Workflow, list[str]]:
    """Return the steps that take a range, for the workflow and for each workflow nested in it."""
    return {
        one: [step for step, copy in one.definition.copies.items() if copy.takes_range]
        for one in (workflow, *list_nested(workflow))
    }
