"""Apply the planner's decisions to a run: create, retry and end nodes. The caller holds the run's lock."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import QuerySet

from apps.core.db.prepared import fetch, prepared, store
from apps.engine.definition.durations import to_seconds
from apps.execution.orchestration import loops, replicas, retry
from apps.execution.orchestration.create_nodes import (
    begin,
    follow,
    make_attempt,
    make_iteration,
    make_log_node,
    make_node,
)
from apps.execution.orchestration.finish import Outcome, end_node, end_run
from apps.execution.orchestration.no_work import check_for_changes, repeats_a_success, trim_idle_run
from apps.execution.orchestration.planner import State, plan_loop, plan_steps
from apps.execution.orchestration.run_status import refresh_status, summarise, summarise_loop
from apps.execution.worker import queue
from apps.nodes.logs import log
from apps.nodes.models import Kind, Node
from apps.runs.models import Run, Scope
from apps.runs.status import ACTIVE, ENDED_BADLY, SUCCEEDED, Status

# A loop whose iterations end at once must not hold the run's lock for long. Past this many new nodes it
# pauses, and a worker takes it further.
NODES_PER_PASS = 250


class PlanningPass:
    """Plans under some nodes, and then under each parent or child that this changes."""

    def __init__(self, run: Run, now: datetime, *, after_success: bool = False) -> None:
        self.run, self.now = run, now
        # The ids of the nodes to plan under, each with the time before which its new nodes must not start.
        self._pending: dict[int | None, datetime] = {}
        self._created = 0
        # After a plain success that queues more work, a running run's status cannot have changed.
        self._went_well = after_success
        self._queued: Counter[str] = Counter()

    def plan(self, scopes: Iterable[Node | None]) -> None:
        self._add(scopes, self.now)
        while self._pending and self.run.is_active:
            pk, at = self._pending.popitem()
            scope = None if pk is None else self._fetch(pk)
            if scope is None:
                self._plan_run(at)
            elif scope.is_active:
                (self._plan_loop if scope.kind == Kind.LOOP else self._plan_steps)(scope, at)
        if not (self._went_well and self._queued and self.run.status == Status.RUNNING):
            refresh_status(self.run)
        for agent, count in self._queued.items():
            queue.wake_workers(agent, count)

    def finish(self, node: Node, outcome: Outcome, *, again: bool = False) -> None:
        self._went_well &= outcome.status == Status.SUCCESS
        if outcome.status == Status.FAILED and self._may_retry(node):
            self._retry(node, outcome)
            return
        if outcome.status == Status.FAILED and node.may_be_ignored:
            outcome = replace(outcome, status=Status.WARNING, warning=outcome.error)
            retry.find_below(self.run, node).filter(status__in=ENDED_BADLY).update(is_excused=True)
        if node.is_log and outcome.status == Status.FAILED:
            outcome = replicas.blame_table(node, outcome, self.now)
        end_node(node, outcome, self.now)
        if again:
            self._repeat(node, self.now, retries=node.retries, losses=node.losses + 1)
        if not self._unblocks_nothing(node):
            self._pending.setdefault(node.parent_id, self.now)

    def _unblocks_nothing(self, node: Node) -> bool:
        """Whether planning can be skipped. It reads every sibling, which is costly in a wide fan-out."""
        if node.status != Status.SUCCESS or node.iteration or node.kind in (Kind.HANDLER, Kind.PROBE):
            return False
        flow = node.definition.outline.places[node.step].chain[-1][0]
        return node.step not in flow.needed and bool(_peek_active(self.run.pk, node.parent_id))

    @property
    def _is_stopping(self) -> bool:
        return self.run.status == Status.STOPPING

    def _is_automatic(self, scope: Node | None) -> bool:
        """Whether new attempts under a node are automatic retries, and not a person's restart."""
        return self.run.own_restarts > 0 or (scope is not None and scope.is_automatic)

    def _add(self, scopes: Iterable[Node | None], at: datetime) -> None:
        self._pending.update({scope.pk if scope else None: at for scope in scopes})

    def _fetch(self, pk: int) -> Node:
        node = fetch(Node, pk)
        node.run = self.run
        if node.version_id == self.run.version_id:
            node.version = self.run.version
        return node

    def _find_children(self, scope: Node | None) -> QuerySet[Node]:
        return _find_children(self.run.pk, scope.pk if scope else None)

    def _begin(self, node: Node, at: datetime) -> None:
        begin(node, self.now, at)
        self._created += 1
        if not node.is_active:
            self._went_well = False
            self._pending.setdefault(node.parent_id, at)
        elif node.ready_at is None:
            self._add([node], at)
        elif at <= self.now:
            self._queued[node.agent] += 1

    def _plan_run(self, at: datetime) -> None:
        run = self.run
        if not self._is_stopping and run.follows and run.follows.is_active:
            return
        if not run.is_probing or self._conclude_probe():
            self._plan_steps(None, at)

    def _conclude_probe(self) -> bool:
        """Start or remove the node that looks for work. Returns whether the steps may be planned."""
        run = self.run
        probe = self._find_children(None).first()
        if probe is None and not self._is_stopping and repeats_a_success(run):
            probe = make_node(run, None, "Checking for work", Kind.PROBE, self.now)
            self._begin(probe, self.now)
        if probe and probe.is_active:
            return False
        run.nodes.all().delete()
        store(run, is_probing=False, found_no_work=bool(probe and probe.status == Status.NO_WORK))
        if run.found_no_work and not run.definition.outline.checks:
            self._end_run(Outcome(Status.NO_WORK))
        return run.is_active

    def _plan_steps(self, scope: Node | None, at: datetime) -> None:
        definition = scope.inner_definition if scope else self.run.definition
        flow = definition.outline.flows[scope.step if scope and not scope.callee else ""]
        rows = _read_states(self.run.pk, scope.pk if scope else None)
        # A table that cannot be verified keeps no other from it, unless a failed step's result may be needed.
        may_fail = self.run.scope == Scope.VERIFY and not definition.verify_plan.has_inputs
        states = {step: State(status, blocked, bool(code), may_fail) for step, status, blocked, code in rows}
        plan = plan_steps(flow, states, stopping=self._is_stopping)

        def make(name: str) -> Node:
            step = definition.steps_by_id.get(name)
            kind = Kind.HANDLER if step is None else Kind.LOOP if step.loop else step.kind
            return make_node(self.run, scope, name, kind, self.now)

        blocked = [make(name) for name in plan.block]
        for node in blocked:
            node.skip_reason, node.is_blocked = plan.block[node.step], True
            node.mark_ended(Status.SKIPPED, self.now)
        Node.objects.bulk_create(blocked)
        for node in map(make, plan.start):
            if not node.is_nested and node.step in (definition.after_loads or ()):
                check_for_changes(self.run)
            if self.run.restarts and (previous := self._find_earlier(scope, node.step)):
                follow(node, previous)
                node.is_automatic = self._is_automatic(scope)
            self._begin(node, at)
        if not plan.outcome:
            return
        outcome = summarise(self._find_children(scope), plan.outcome)
        if scope:
            self.finish(scope, replace(outcome, counts=scope.counts))
        else:
            self._end_run(outcome)

    def _find_earlier(self, scope: Node | None, step: str) -> Node | None:
        return self.run.nodes.filter(parent=scope, step=step, is_current=False).last()

    def _plan_loop(self, loop: Node, at: datetime) -> None:
        if loop.iterations is None:
            if loop.has_begun:
                replicas.queue_listing(loop, at)
                if at <= self.now:
                    self._queued[loop.agent] += 1
            return  # a worker has yet to list its items
        spec = loops.get_loop(loop)
        redo = self._list_redos(loop, spec.parallel)
        unstarted = loop.iterations - loop.iterations_started
        stops_on_error = spec.stop_on_error and self.run.scope != Scope.VERIFY
        left, active = len(redo) + unstarted, len(_list_active(self.run.pk, loop.pk))
        starting = plan_loop(
            left=left,
            active=active,
            parallel=spec.parallel,
            halted=self._is_stopping or (stops_on_error and bool(_peek_failed(self.run.pk, loop.pk))),
        )
        if starting is None:
            self._conclude_loop(loop, at)
        elif starting and self._created >= NODES_PER_PASS:
            store(loop, ready_at=at)
            self._queued[loop.agent] += 1
        elif starting:
            for node in redo[:starting]:
                node.run = self.run
                self._repeat(node, at, is_counted=False, is_automatic=self._is_automatic(loop))
            self._start_iterations(loop, starting - len(redo[:starting]), at)

    def _conclude_loop(self, loop: Node, at: datetime) -> None:
        """End a loop whose iterations have ended, unless it has yet to apply a log."""
        children = self._find_children(loop)
        logs = _read_log_node(self.run.pk, loop.pk) if loop.listed_tables and loop.iterations else []
        last_log = logs[0] if logs else None
        is_log_due = bool(loop.listed_tables) and (last_log is None or last_log.awaits_redo)
        if is_log_due and not self._is_stopping:
            self._start_log(loop, last_log, at)
            return
        if unstarted := (loop.iterations or 0) - loop.iterations_started:
            log(self.run.pk, loop, f"{unstarted:,} {loop.iteration_noun}s did not start.", logging.WARNING)
        outcome = summarise_loop(loop, children, is_cut_short=bool(unstarted) or is_log_due)
        self.finish(loop, replicas.conclude(loop, children, outcome) if loop.is_replicate else outcome)

    def _start_log(self, loop: Node, previous: Node | None, at: datetime) -> None:
        if previous:
            previous.run = self.run
            self._repeat(previous, at, is_counted=False, is_automatic=self._is_automatic(loop))
        else:
            node = make_log_node(loop, self.now)
            store(loop, iterations=node.iteration, iterations_started=node.iteration)
            self._begin(node, at)

    def _list_redos(self, loop: Node, limit: int) -> list[Node]:
        if not _peek_redo(loop.pk):
            return []
        redos = Node.objects.filter(parent=loop, awaits_redo=True).exclude(kind=Kind.LOG)
        return list(redos.order_by("id")[:limit])

    def _start_iterations(self, loop: Node, count: int, at: datetime) -> None:
        if not count:
            return
        first = loop.iterations_started
        store(loop, iterations_started=first + count)
        for index, item in enumerate(loops.read_items(loop, first, count), first):
            self._begin(make_iteration(loop, index, item, self.now), at)

    def _may_retry(self, node: Node) -> bool:
        if self._is_stopping or node.kind in (Kind.HANDLER, Kind.PROBE) or node.retries >= node.spec.retries:
            return False
        if not retry.can_reopen(node):
            return True
        # A loop's retries are for each of its iterations.
        return node.kind != Kind.LOOP and retry.is_safe_to_resume(self.run, node)

    def _retry(self, node: Node, outcome: Outcome) -> None:
        seconds = node.spec.find_retry_delay(node.retries)
        end_node(node, outcome, self.now)
        notice = f"Retry {node.retries + 1} of {node.spec.retries} starts in {seconds:g} s."
        log(self.run.pk, node, notice, logging.WARNING)
        self._repeat(
            node, self.now + timedelta(seconds=seconds), retries=node.retries + 1, losses=node.losses
        )

    def _repeat(
        self,
        node: Node,
        at: datetime,
        *,
        retries: int = 0,
        losses: int = 0,
        is_counted: bool = True,
        is_automatic: bool = True,
    ) -> None:
        if is_counted:
            self.run.restarts += 1
            self.run.save(update_fields=["restarts"])
        if retry.can_reopen(node) and node.status in retry.UNFINISHED:
            self._created += 1
            self._add(retry.reopen(node, self.now, is_automatic=is_automatic, retries=retries), at)
            return
        retry.retire(node)
        attempt = make_attempt(node, self.now)
        attempt.retries, attempt.losses, attempt.is_automatic = retries, losses, is_automatic
        self._begin(attempt, at)

    def _end_run(self, outcome: Outcome) -> None:
        run = self.run
        if outcome.status == Status.FAILED and self._may_restart_itself():
            delay = run.definition.restart_delay
            notice = f"Restart {run.own_restarts + 1} of {run.definition.restart_count} starts in {delay}."
            log(run.pk, None, notice, logging.WARNING)
            run.restarts, run.own_restarts = run.restarts + 1, run.own_restarts + 1
            run.save(update_fields=["restarts", "own_restarts"])
            reopened = retry.resume(run, None, self.now, is_automatic=True)
            self._add([None, *reopened], self.now + timedelta(seconds=to_seconds(delay)))
            return
        if outcome.status in SUCCEEDED:
            check_for_changes(run)
        if run.found_no_work and outcome.status == Status.SUCCESS and not run.restarts:
            outcome = Outcome(Status.NO_WORK)
            trim_idle_run(run)
        end_run(run, outcome, self.now)

    def _may_restart_itself(self) -> bool:
        run = self.run
        if (
            self._is_stopping
            or run.scope != Scope.WORKFLOW
            or run.own_restarts >= run.definition.restart_count
        ):
            return False
        if not (is_safe := retry.is_safe_to_resume(run, None)):
            log(run.pk, None, "Not restarted, since that could do a step's work twice.", logging.WARNING)
        return is_safe


def _find_children(run_id: int, parent_id: int | None) -> QuerySet[Node]:
    return Node.objects.filter(run=run_id, parent=parent_id, is_current=True)


@prepared
def _read_states(run_id: int, parent_id: int | None) -> QuerySet[Node, tuple[str, str, bool, str]]:
    children = _find_children(run_id, parent_id).order_by()
    return children.values_list("step", "status", "is_blocked", "error_code")


@prepared
def _list_active(run_id: int, loop_id: int) -> QuerySet[Node, int]:
    return _find_children(run_id, loop_id).filter(status__in=ACTIVE).order_by().values_list("pk", flat=True)


@prepared
def _peek_active(run_id: int, parent_id: int | None) -> QuerySet[Node, int]:
    active = _find_children(run_id, parent_id).filter(status__in=ACTIVE)
    return active.order_by().values_list("pk", flat=True)[:1]


@prepared
def _read_log_node(run_id: int, loop_id: int) -> QuerySet[Node]:
    return _find_children(run_id, loop_id).filter(kind=Kind.LOG)


@prepared
def _peek_failed(run_id: int, loop_id: int) -> QuerySet[Node, int]:
    failed = _find_children(run_id, loop_id).filter(status__in=ENDED_BADLY, is_excused=False)
    return failed.order_by().values_list("pk", flat=True)[:1]


@prepared
def _peek_redo(loop_id: int) -> QuerySet[Node, int]:
    return Node.objects.filter(parent=loop_id, awaits_redo=True).order_by().values_list("pk", flat=True)[:1]
