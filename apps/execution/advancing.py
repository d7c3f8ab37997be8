"""Carrying out the planner's decisions. Callers are inside a transition."""

import logging
from datetime import datetime, timedelta

from apps.execution import hints
from apps.execution.planner import State, plan_steps
from apps.nodes.logs import log
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE, ENDED_BADLY, Status

PROBE = "probe"  # the kind of the node that looks for work before a run's steps start
NO_WORK_KEPT = timedelta(hours=1)


def advance(run: Run, now: datetime) -> None:
    """Queue the steps that have become ready, skip those that cannot run, and end the run if none is left."""
    if run.status != Status.STOPPING and run.follows and run.follows.is_active:
        return
    if run.is_probing and not _conclude_probe(run, now):
        return
    definition = run.definition
    rows = run.nodes.filter(is_current=True).values_list("step", "status", "is_blocked")
    states = {step: State(status, is_blocked) for step, status, is_blocked in rows}
    plan = plan_steps(definition.needs, states, stopping=run.status == Status.STOPPING)
    steps = definition.steps_by_id
    skipped = {"status": Status.SKIPPED, "is_blocked": True, "finished_at": now}
    nodes = Node.objects.bulk_create(
        [
            *(_make_node(run, step, steps[step].kind, now, ready_at=now) for step in plan.start),
            *(
                _make_node(run, step, steps[step].kind, now, skip_reason=why, **skipped)
                for step, why in plan.block.items()
            ),
        ]
    )
    if plan.start:
        hints.hint_work(nodes[0].agent, len(plan.start))
    if plan.outcome:
        _end_run(run, plan.outcome, now)
    else:
        refresh_status(run)


def refresh_status(run: Run) -> None:
    """Show on an active run what its nodes are doing."""
    if run.status == Status.STOPPING or not run.is_active:
        return
    nodes = Node.objects.filter(run=run, is_current=True)
    if nodes.filter(status__in=ENDED_BADLY).exists():
        status = Status.RUNNING_ERROR
    elif nodes.filter(status=Status.WAITING).exists() and not nodes.filter(status=Status.RUNNING).exists():
        status = Status.WAITING
    else:
        status = Status.RUNNING if run.started_at else Status.QUEUED
    if status != run.status:
        run.status = status
        run.save(update_fields=["status", *_copy_first_error(run)])


def _conclude_probe(run: Run, now: datetime) -> bool:
    """See to the node that looks for work. True once the steps may be planned. It leaves no trace."""
    probe = run.nodes.filter(is_current=True).first()
    if probe is None and run.status != Status.STOPPING:
        probe = _make_node(run, "Checking for work", PROBE, now, ready_at=now)
        probe.save()
        hints.hint_work(probe.agent)
    if probe and probe.is_active:
        return False
    run.nodes.all().delete()
    run.is_probing = False
    run.save(update_fields=["is_probing"])
    if probe and probe.status == Status.NO_WORK:
        run.workflow.runs.filter(status=Status.NO_WORK, finished_at__lt=now - NO_WORK_KEPT).delete()
        _end_run(run, Status.NO_WORK, now)
    return run.is_active


def _make_node(run: Run, step: str, kind: str, now: datetime, **fields: object) -> Node:
    return Node(
        run=run,
        tenant_id=run.tenant_id,
        version_id=None if run.chores else run.version_id,
        step=step,
        kind=kind,
        path=step,
        agent=hints.FOREGROUND if run.attended_until else hints.DEFAULT_AGENT,
        queued_at=now,
        **fields,
    )


def _end_run(run: Run, status: Status, now: datetime) -> None:
    assert status not in ACTIVE
    if status == Status.CANCELLED and run.error_code:
        status = Status.ERROR  # Towpath stopped it, and has said why
    run.attended_until = None
    warned = run.nodes.filter(is_current=True, status=Status.WARNING).first()
    run.warning = f"{warned.path}: {warned.warning}" if warned else ""
    run.save(
        update_fields=[*run.mark_ended(status, now), *_copy_first_error(run), "attended_until", "warning"]
    )
    log(
        run.pk,
        None,
        f"The run ended: {status.label}.",
        logging.ERROR if status in ENDED_BADLY else logging.INFO,
    )
    for follower in run.followers.filter(status=Status.QUEUED):
        advance(follower, now)


def _copy_first_error(run: Run) -> list[str]:
    """Lists show a run's error without reading its nodes. The first is the likeliest cause of any others."""
    if run.status not in (*ENDED_BADLY, Status.RUNNING_ERROR):
        return []
    failures = run.nodes.filter(is_current=True, status__in=ENDED_BADLY).exclude(error_code="")
    if first := failures.order_by("finished_at", "id").first():
        run.error_step, run.error_code, run.error, run.trace = (
            first.path,
            first.error_code,
            first.error,
            first.trace,
        )
    return ["error_step", "error_code", "error", "trace"]
