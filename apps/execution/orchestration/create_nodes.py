"""Create a run's nodes. The caller holds the run's lock."""

import logging
from datetime import date, datetime
from typing import Any

from apps.core.db.prepared import insert
from apps.core.errors import Refused
from apps.engine.definition.flow import read_date
from apps.engine.definition.formulas import evaluate
from apps.engine.definition.parameters import read_parameters
from apps.engine.definition.placeholders import fill
from apps.engine.errors import StepError
from apps.engine.limits import make_storable
from apps.execution.backfills.overlap import explain_day_taken
from apps.execution.orchestration import loops, verify_runs
from apps.execution.orchestration.same_work import make_work_key
from apps.execution.orchestration.variables import gather_variables
from apps.execution.worker import queue
from apps.nodes.logs import log
from apps.nodes.models import Kind, Node
from apps.nodes.nested_workflows import add_type, find_cause
from apps.runs.models import COMPARING_SCOPES, Run, Scope
from apps.runs.status import ENDED_BADLY, OUTCOME_UNKNOWN, Status
from apps.workflows.agents import explain_no_agent, is_remote
from apps.workflows.models import Version, Workflow

MAX_DEPTH = 100  # of the tree, with loops and nested workflows
LABEL_LENGTH = 200
LOG_LABEL = "change log"  # No table is named so: in a source that has a log, each name has a schema.
NOTHING_NEW = "There was nothing new to load."


def make_node(run: Run, parent: Node | None, step: str, kind: str, now: datetime) -> Node:
    """Return an unsaved node with the fields that it inherits from its run and parent."""
    node = Node(run=run, tenant_id=run.tenant_id, step=step, kind=kind, path=step.lstrip(":"), queued_at=now)
    if parent is None:
        node.version = None if run.system_steps else run.version
    else:
        node.parent, node.ancestors = parent, [*parent.ancestors, parent.pk]
        node.path = f"{parent.path}/{node.path}"
        node.version, node.context, node.nested_types = parent.version, parent.context, parent.nested_types
        if parent.callee:
            add_type(node, parent.callee.definition.type)
            node.version, node.context = parent.callee, {"parameters": parent.context["call"]}
            if "call_date" in parent.context:
                node.context["date"] = parent.context["call_date"]
    node.agent = choose_agent(run, parent)
    return node


def choose_agent(run: Run, parent: Node | None) -> str:
    """Return who runs a node. A foreground command stands in for workers, but not for a remote agent."""
    if parent and parent.callee and parent.callee.definition.agent:
        agent = parent.callee.definition.agent
    else:
        inherits = parent and (run.attended_until or parent.agent != queue.FOREGROUND)
        agent = parent.agent if parent and inherits else run.agent
    if run.attended_until and (agent == queue.FOREGROUND or not is_remote(agent)):
        return queue.FOREGROUND
    return agent


def make_iteration(loop: Node, index: int, item: Any, now: datetime) -> Node:
    spec = loops.get_loop(loop)
    key = loops.find_key(spec, item)
    node = make_node(loop.run, loop, loop.step, loop.spec.node_kind, now)
    node.iteration, node.is_replicate = index + 1, loop.is_replicate
    node.label = make_storable(key if node.is_table else key[:LABEL_LENGTH])
    # Items of a loop can repeat, so only tables can be told apart by name.
    node.path = f"{loop.path}[{node.label if node.is_table else node.iteration}]"
    items = {**loop.context.get("items", {}), spec.name: item}
    node.context = {**loop.context, "items": items, "keys": [*loop.context.get("keys", []), key]}
    return node


def make_log_node(loop: Node, now: datetime) -> Node:
    """Return an unsaved node that applies the log. It has no item, so its stream is the step's."""
    node = make_node(loop.run, loop, loop.step, Kind.LOG, now)
    node.iteration, node.is_replicate = loop.iterations_started + 1, True
    node.label, node.path = LOG_LABEL, f"{loop.path}[{LOG_LABEL}]"
    return node


def make_attempt(previous: Node, now: datetime) -> Node:
    """Return an unsaved node for another attempt at the same step or iteration."""
    parent = previous.parent
    node = make_node(previous.run, parent, previous.step, previous.kind, now)
    node.path, node.iteration, node.label = previous.path, previous.iteration, previous.label
    node.is_replicate = previous.is_replicate and bool(previous.iteration)
    if previous.iteration and not previous.is_log:
        node.kind = node.spec.node_kind
        node.context = {**node.context, **{key: previous.context[key] for key in ("items", "keys")}}
    follow(node, previous)
    return node


def follow(node: Node, previous: Node) -> None:
    node.attempt, node.previous = previous.attempt + 1, previous
    # Should such a claim turn out to have committed, the new attempt must not write the rows again.
    if previous.status not in (Status.SUCCESS, Status.WARNING):
        is_doubted = previous.error_code == OUTCOME_UNKNOWN
        node.doubted_claims = [*previous.doubted_claims, *([str(previous.claim)] if is_doubted else [])]


def begin(node: Node, now: datetime, ready_at: datetime) -> None:
    """Save a new node as skipped, as failed, as open for children, or as queued for a worker."""
    items = None
    if node.kind == "copy" and node.run.scope == Scope.VERIFY:
        node.kind = Kind.VERIFY
    if node.kind == Kind.LOOP:
        node.is_replicate = node.spec.replicate is not None
    try:
        if reason := _explain_skip(node):
            node.skip_reason = reason
            node.mark_ended(Status.SKIPPED, now)
            if reason == NOTHING_NEW and node.kind == "copy":
                node.outputs = {"status": Status.SUCCESS.value}  # for a check's `if`, as after an empty load
        elif node.kind == Kind.LOOP and loops.get_loop(node).items is not None:
            items = loops.list_given_items(node)
            _open(node, now)
        elif node.kind in (Kind.GROUP, Kind.WORKFLOW, Kind.HANDLER):
            _prepare_children(node)
            _open(node, now)
        else:
            node.ready_at = ready_at
    except StepError as error:
        node.error_code, node.error = error.code, make_storable(error.message)
        node.mark_ended(Status.FAILED, now)
        if node.may_be_ignored:
            node.status, node.warning = Status.WARNING, node.error
    insert(node)
    if node.error:
        log(node.run_id, node, node.error, logging.ERROR)
    if items is not None:
        loops.store_items(node, items)
        node.save(update_fields=["iterations"])


def find_callee(node: Node) -> tuple[Workflow, dict[str, Any]]:
    """Return the workflow that a node calls, and the parameters of the call."""
    call = node.spec.workflow
    assert call is not None
    workflow = (
        Workflow.objects.filter(tenant=node.tenant_id, name=call.name, archived_at=None)
        .select_related("version")
        .first()
    )
    if workflow is None:
        raise StepError("workflow_missing", f"There is no workflow named {call.name}.")
    given = fill({"values": call.parameters}, gather_variables(node))["values"]
    try:
        return workflow, read_parameters(workflow.definition.parameters, given)
    except (ValueError, Refused) as error:
        may_show = isinstance(error, ValueError) or workflow.type_id == node.run.type_id
        reason = error if may_show else "Its definition is no longer valid."
        raise StepError("bad_call", f"{_name_callee(node, workflow)} cannot be started. {reason}") from None


def find_call_date(node: Node) -> date:
    """Return the date that a node gives the workflow that it calls: by default, its own."""
    call = node.spec.workflow
    if call is None or call.date is None:
        return node.for_date
    try:
        return read_date(fill(call.date, gather_variables(node)))
    except ValueError as error:
        raise StepError("bad_call", str(error)) from None


def check_callee(node: Node, callee: Version) -> None:
    """Raise StepError if the steps of the workflow that a node nests may not start now."""
    workflow = callee.workflow
    if workflow.runs.active().filter(scope__in=[Scope.RESET, Scope.UNDO]).exists():
        name = _name_callee(node, workflow)
        raise StepError("being_reset", f"{name} is being reset or undone. Restart this run afterwards.")
    if node.run.scope in (Scope.WORKFLOW, Scope.SINGLE_NODE):
        work_key = make_work_key(callee.definition, node.context["call"], "")
        if reason := explain_day_taken(workflow.pk, node.call_date, work_key):
            raise StepError("being_backfilled", f"{_name_callee(node, workflow)} cannot start. {reason}")
    if reason := explain_no_agent(node.tenant_id, callee.definition.agent):
        raise StepError("bad_call", reason)


def _name_callee(node: Node, workflow: Workflow) -> str:
    """Name the called workflow, unless it is of another type, which some readers may not see."""
    return workflow.name if workflow.type_id == node.run.type_id else "The workflow that it calls"


def _open(node: Node, now: datetime) -> None:
    node.status, node.started_at, node.has_begun = Status.RUNNING, now, True


def _prepare_children(node: Node) -> None:
    if node.depth >= MAX_DEPTH:
        raise StepError("nested_too_deep", f"A run may nest {MAX_DEPTH} levels deep at most.")
    if node.kind == Kind.WORKFLOW:
        workflow, parameters = find_callee(node)
        node.context = {**node.context, "call": parameters}
        if (day := find_call_date(node)) != node.run.for_date:
            node.context["call_date"] = str(day)
        assert workflow.version is not None
        check_callee(node, workflow.version)
        node.callee = workflow.version
    if node.kind == Kind.HANDLER:
        failures = node.run.nodes.filter(parent=node.parent, is_current=True).exclude(error_code="")
        owner = node.step.partition(":")[0]
        failures = failures.filter(step=owner) if owner else failures.filter(status__in=ENDED_BADLY)
        failed = find_cause(failures.order_by("finished_at", "id")[0])
        error = {"step": failed.error_step or failed.path, "code": failed.error_code, "message": failed.error}
        node.context = {**node.context, "error": error}


def _explain_skip(node: Node) -> str:
    if node.kind in (Kind.HANDLER, Kind.PROBE):
        return ""
    run, step = node.run, node.spec
    if run.scope in COMPARING_SCOPES and (reason := verify_runs.explain_skip(node)):
        return reason
    if node.iteration:
        return ""
    if run.only_steps and not node.is_nested and node.step not in run.only_steps:
        return "It is not among the steps that were chosen."
    outline = node.definition.outline
    if run.found_no_work and node.step not in outline.checks and not outline.places[node.step].handles:
        return NOTHING_NEW
    if run.scope == Scope.TEST and (
        step.kind == Kind.QUEUE or (step.action and not step.action.transactional)
    ):
        return "It cannot be rolled back, so a test leaves it out."
    if step.condition and not evaluate(step.condition, gather_variables(node)):
        return verify_runs.CONDITION_FALSE
    return ""
