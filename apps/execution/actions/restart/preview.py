"""Preview a restart: the nodes that would run again, and the work that might be done twice."""

from dataclasses import dataclass

from django.db.models import QuerySet

from apps.engine.definition.placeholders import dump, find_formulas
from apps.execution.actions.restart.restored import can_run_twice
from apps.execution.actions.restart.service import list_redone
from apps.execution.actions.start import name_run
from apps.execution.orchestration.retry import find_below, pick_one_of_each_step
from apps.execution.orchestration.same_work import uses_date
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run, Scope
from apps.runs.status import OUTCOME_UNKNOWN, SUCCEEDED
from apps.workflows.validity import get_valid_definition

NODES_SHOWN = 15


@dataclass(frozen=True)
class RestartPreview:
    nodes: list[Node]
    has_more: bool
    warnings: list[str]


def preview_restart(run: Run, node: Node | None = None, *, member: Member) -> RestartPreview:
    redone = list_redone(run, node)
    unknown = run.nodes.filter(is_current=True, error_code=OUTCOME_UNKNOWN).exclude(kind__in=CONTAINERS)

    def is_shown(one: Node) -> bool:
        return member.may_all(Action.VIEW, one.nested_types)

    warnings = [
        f"The outcome of {one.path if is_shown(one) else 'a nested step'} is unknown. "
        "Look at its target first, or its work may be done twice."
        for one in pick_one_of_each_step(unknown)
    ]
    if run.scope != Scope.TEST:
        groups: list[QuerySet[Node]] = [run.nodes.filter(pk__in=[one.pk for one in redone])]
        groups += [find_below(run, one) for one in redone if one.kind in CONTAINERS]
        for group in groups:
            done = group.filter(status__in=SUCCEEDED).exclude(kind__in=[*CONTAINERS, Kind.PROBE])
            for one in pick_one_of_each_step(done):
                if harm := _describe_repeat(one):
                    warnings.append(
                        harm if is_shown(one) else "A nested step will do its work a second time."
                    )
        if later := _find_later_success(run):
            warnings.append(
                f"{name_run(member, later).capitalize()} has succeeded since. If it did the same work, "
                "a restart does that a second time, and appended rows are doubled."
            )
        if newer := _find_newer_load(run):
            warnings.append(
                f"{name_run(member, newer).capitalize()} has loaded newer data since. "
                "A restart may overwrite what it loaded with this run's older rows."
            )
    shown = list(filter(is_shown, redone))[:NODES_SHOWN]
    return RestartPreview(shown, len(redone) > len(shown), list(dict.fromkeys(warnings)))


def _find_later_success(run: Run) -> Run | None:
    """Return a later run that may have done this run's work, if repeating that work would do harm."""
    if run.payload or run.system_steps or run.status in SUCCEEDED or can_run_twice(run.version):
        return None
    later = run.workflow.runs.filter(
        pk__gt=run.pk, scope=Scope.WORKFLOW, status__in=SUCCEEDED, undone_at=None
    )
    same = later.filter(parameters=run.parameters)
    return (same.filter(for_date=run.for_date) if uses_date(run.version) else same).first()


def _find_newer_load(run: Run) -> Run | None:
    """Return a run that loaded a later webhook body or day into a target that this run overwrites."""
    later = run.workflow.runs.whole().filter(status__in=SUCCEEDED, undone_at=None)
    if run.payload and _list_shared_modes(run) - {"append"}:
        return later.filter(pk__gt=run.pk).first()
    if run.is_whole and uses_date(run.version) and "replace" in _list_shared_modes(run):
        return later.filter(for_date__gt=run.for_date).first()
    return None


def _list_shared_modes(run: Run) -> set[str]:
    """Return the modes of the copies that write the same target in every run."""
    if definition := get_valid_definition(run):  # Otherwise the restart itself is refused.
        targets = (copy.target for copy in definition.copies.values())
        return {target.mode for target in targets if not find_formulas(dump(target))}
    return set()


def _describe_repeat(node: Node) -> str:
    """Return a warning about running a successful node again, or "" if that is harmless."""
    step = node.spec
    if copy := step.copy_:
        # A watermark keeps rows from being read again, except over a range.
        if copy.target.mode != "append" or (copy.incremental and not (node.run.window and copy.takes_range)):
            return ""
        target = f"{copy.target.connection}: {copy.target.table or copy.target.path}"
        return f"{node.step} will append its rows a second time to {target}."
    if step.replicate or step.idempotent or step.is_read_only:
        return ""
    return f"{node.step} has already succeeded, and will do its work a second time."
