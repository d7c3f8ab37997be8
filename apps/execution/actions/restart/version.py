"""Move a run to its workflow's newest version, for a restart. The caller holds the tenant's lock."""

from collections.abc import Container

from django.db.models import Q, TextField, Value
from django.db.models.functions import Concat

from apps.core.errors import Refused
from apps.engine.definition.step import Step
from apps.engine.errors import StepError
from apps.execution.actions.start import check_parameters, reload_for
from apps.execution.orchestration import retry
from apps.execution.orchestration.create_nodes import find_callee
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.nodes.nested_workflows import add_type
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run


def move_to_newest(member: Member, run: Run) -> None:
    """Switch the run's version. Keep the nodes whose steps are in the same place, and retire the others."""
    if run.system_steps:
        raise Refused("This run has no definition of its own to replace. Start it again.")
    workflow = reload_for(member, Action.RUN, run.workflow)
    kept = {name: value for name, value in run.parameters.items() if name in workflow.definition.parameters}
    if workflow.type_id != run.type_id:
        # Nodes of nested workflows keep the run's previous type.
        nested = run.nodes.filter(context__has_key="parameters")
        nested.update(nested_types=Concat("nested_types", Value(f"{run.type_id} "), output_field=TextField()))
    run.version, run.type_id, run.parameters = (
        workflow.version,
        workflow.type_id,
        check_parameters(workflow, kept),
    )
    run.agent, run.workflow_name = workflow.agent, workflow.name
    run.save(update_fields=["version", "type", "parameters", "agent", "workflow_name"])
    current = run.nodes.filter(is_current=True)
    # Finished nodes keep the version that they ran with. Parents move on, since they may get more children.
    has_children = Q(has_begun=True) | Q(iterations_started__gt=0)
    unfinished = current.filter(has_children, kind__in=CONTAINERS, status__in=retry.UNFINISHED).in_bulk()
    for scope in [None, *(unfinished[pk] for pk in sorted(unfinished))]:
        if scope and not current.filter(pk=scope.pk).exists():
            continue
        if scope:
            _update_scope(scope)
        if scope is None or scope.kind != Kind.LOOP:
            _retire_removed_steps(run, scope, unfinished)


def _update_scope(scope: Node) -> None:
    assert scope.version is not None
    scope.version = scope.version.workflow.version
    if scope.is_nested and (parent := scope.parent):
        add_type(scope, scope.definition.type)
        scope.context = {
            **scope.context,
            "parameters": parent.context["call" if parent.callee else "parameters"],
        }
    if scope.callee:
        scope.callee = scope.callee.workflow.version
        try:
            scope.context = {**scope.context, "call": find_callee(scope)[1]}
        except StepError as error:
            hidden = "A nested workflow can no longer be started. Restart with the run's own version."
            raise Refused(hidden if scope.nested_types else error.message) from None
    scope.save(update_fields=["version", "callee", "context", "nested_types"])


def _retire_removed_steps(run: Run, scope: Node | None, unfinished: Container[int]) -> None:
    definition = scope.inner_definition if scope else run.definition
    flow = definition.outline.flows[scope.step if scope and not scope.callee else ""]
    for node in run.nodes.filter(parent=scope, is_current=True, is_blocked=False):
        if node.step not in flow.needs and node.step not in flow.handlers:
            retry.retire(node)
        elif node.kind != Kind.HANDLER and node.pk in unfinished:
            _check_same_shape(node, definition.steps_by_id[node.step])


def _check_same_shape(node: Node, new: Step) -> None:
    """Refuse if a partly run step has changed kind, since starting it afresh would repeat finished work."""
    shapes = [
        (step.kind, step.for_each and step.for_each.name, step.workflow and step.workflow.name)
        for step in (node.spec, new)
    ]
    if shapes[0] != shapes[1]:
        name = "A step of a nested workflow" if node.nested_types else f"The step {node.step}"
        raise Refused(
            f"{name} has partly run, and is another kind of step in the newest version. "
            "Restart with the run's own version, or use Run Now."
        )
