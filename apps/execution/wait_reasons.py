"""Say why active runs wait, and what would end the wait. Pages, the API, commands and alerts all ask here.

Each reason mirrors a rule of `worker/dispatch.py` or of the planner. Times are given as moments, not ages,
so the words stay the same for as long as the wait does.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from typing import NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import Count, Min, Q
from django.utils.functional import cached_property

from apps.core.db.locks import database_now
from apps.core.formats import spell_time
from apps.execution.agents import (
    Health,
    check_health,
    explain_absence,
    is_scheduler_running,
    write_start_command,
)
from apps.execution.backfills.overlap import IS_A_DAY
from apps.execution.restores.detection import needs_reconciling
from apps.execution.worker.queue import FOREGROUND
from apps.locks.models import Lock
from apps.locks.waits import Wait, find_holders
from apps.nodes.models import Node
from apps.permissions.models import Member
from apps.runs.models import Run, Scope, Trigger
from apps.runs.status import ACTIVE, Status
from apps.workflows.models import Agent

# A ready step that no worker has taken for this long is not merely about to start.
PATIENCE = timedelta(seconds=10)
MAX_REASONS = 5
FAULTS = ("suspended", "restored", "no_worker", "agent_absent", "stalled", "worker_lost")
# The most pressing first.
CODES = (
    *FAULTS,
    *("tenant_limit", "no_free_slot", "earlier_run", "backfill"),
    *("lock", "file", "retry", "nested", "starting"),
)


class Audience(Enum):
    """A reader who is not one member."""

    SITE = "site"  # the site console and its API, which see everything
    ANYONE = "anyone"  # whoever may see the run, as for an alert


@dataclass(frozen=True)
class WaitReason:
    code: str
    reason: str
    advice: str = ""
    ahead: Run | None = None  # the run that it waits for, if the reader may see it

    def __str__(self) -> str:
        return f"{self.reason} {self.advice}".strip()

    @property
    def is_fault(self) -> bool:
        return self.code in FAULTS


STARTING = WaitReason("starting", "It is about to start.")
NESTED = WaitReason("nested", "A step of a nested workflow of another type is waiting.")
SUSPENDED = WaitReason("suspended", "Its tenant is suspended.", "A site admin can resume the tenant.")
ABANDONED = WaitReason(
    "worker_lost",
    "The `towpath run` command that was carrying it out has stopped answering.",
    "The scheduler, or the next such command, ends the run. It can then be restarted.",
)
RESTORED = WaitReason(
    "restored",
    "The portal's database has been restored or moved, and nothing starts until it is reconciled.",
    "A site admin can run `towpath reconcile`, which ends this run. It can then be restarted.",
)


class _Facts(NamedTuple):
    """What is read of an active run."""

    pk: int
    status: str
    agent: str
    queued_at: datetime
    attended_until: datetime | None
    follows: int | None
    follows__status: str | None
    backfill: int | None
    tenant: int
    tenant__suspended_at: datetime | None
    tenant__max_running_nodes: int
    tenant__time_zone: str

    def format_time(self, moment: datetime) -> str:
        return spell_time(moment, ZoneInfo(self.tenant__time_zone))


class _Steps(NamedTuple):
    """A summary of a run's active nodes that have the same status, agent and visibility."""

    run: int
    status: str
    agent: str
    nested_types: str
    ready_at: datetime | None
    lease_until: datetime | None
    lost_at: datetime | None
    file: str | None


def attach_waits(reader: Member | Audience, runs: Iterable[Run]) -> None:
    """Set `wait_reasons` on each active run."""
    active = [run for run in runs if run.is_active]
    found = explain_run_waits(reader, [run.pk for run in active])
    for run in active:
        run.wait_reasons = found.get(run.pk, ())


def explain_run_waits(reader: Member | Audience, run_ids: Collection[int]) -> dict[int, list[WaitReason]]:
    """Return each active run's reasons, the most pressing first. A run that only works has none.

    The number of queries does not grow with the runs. The caller has checked that the reader may see them.
    """
    if not run_ids:
        return {}
    rows = Run.objects.active().filter(pk__in=run_ids).exclude(trigger=Trigger.EXTERNAL).order_by()
    return _Explainer(reader, [_Facts(*row) for row in rows.values_list(*_Facts._fields)]).explain_all()


class _Explainer:
    """Each property is one read for all the runs, made only if some run needs it."""

    def __init__(self, reader: Member | Audience, runs: list[_Facts]) -> None:
        self.reader, self.runs, self.ids = reader, runs, [run.pk for run in runs]
        self.member = None if isinstance(reader, Audience) else reader
        self.now = database_now()

    def explain_all(self) -> dict[int, list[WaitReason]]:
        found = {}
        for run in self.runs:
            reasons = sorted(dict.fromkeys(self._explain(run)), key=lambda one: CODES.index(one.code))
            found[run.pk] = reasons[:MAX_REASONS] or [STARTING] * (run.status == Status.QUEUED)
        return found

    def _explain(self, run: _Facts) -> Iterator[WaitReason]:
        groups = self.steps[run.pk]
        if run.attended_until and run.attended_until < self.now:
            yield ABANDONED
        if run.follows and not groups:
            if run.follows__status in ACTIVE:
                yield self._explain_turn(run.follows)
            elif self.now - run.queued_at > PATIENCE and not self.has_scheduler:
                yield self._explain_stall()
        is_working = any(steps.lease_until for steps in groups)
        for steps in groups:
            if steps.lost_at or (steps.lease_until and steps.lease_until < self.now):
                yield from self._explain_loss(run, steps)
            if steps.ready_at:
                yield from self._explain_ready(run, steps, steps.ready_at, is_working=is_working)
        if any(steps.status == Status.WAITING for steps in groups):
            for nested_types, wait in self.lock_waits[run.pk]:
                yield self._explain_lock(run, wait) if self._may_see(nested_types) else NESTED

    def _explain_ready(
        self, run: _Facts, steps: _Steps, ready_at: datetime, *, is_working: bool
    ) -> Iterator[WaitReason]:
        is_visible, is_overdue = self._may_see(steps.nested_types), self.now - ready_at > PATIENCE
        if steps.file:
            advice = "It goes on by itself once the file is there. The log gives the deadline."
            reason = f"It is waiting for {steps.file[:300]}."
            yield WaitReason("file", reason, advice) if is_visible else NESTED
        elif steps.status == Status.QUEUED and ready_at > self.now:
            reason = f"A step failed, and is tried again at {run.format_time(ready_at)}."
            advice = "The log has the error. To try sooner, stop the run and restart it."
            yield WaitReason("retry", reason, advice) if is_visible else NESTED
        if run.tenant__suspended_at:
            yield SUSPENDED
        elif is_overdue and not is_working and self.is_unreconciled:
            yield RESTORED
        elif absence := self._explain_absence(run, steps):
            yield absence
        elif is_working or ready_at > self.now:
            return  # While some of a run's steps work, it is usual for others to queue.
        elif self.running["tenant", run.tenant] >= run.tenant__max_running_nodes:
            yield WaitReason(
                "tenant_limit",
                f"The tenant has reached its limit of running steps, {run.tenant__max_running_nodes:,}.",
                "It starts when one of them ends. A site admin can raise the limit.",
            )
        elif steps.agent == FOREGROUND:
            return
        elif self._is_full(steps.agent) or (is_overdue and steps.agent in self.lively_agents):
            reason = f"The workers of the agent {steps.agent} are all busy."
            advice = "It starts when a step ends. A site admin can add a worker, or raise `--concurrency`."
            yield WaitReason("no_free_slot", reason, advice) if self._may_name_agent(run, steps) else NESTED
        elif is_overdue:
            yield self._explain_stall()

    def _explain_absence(self, run: _Facts, steps: _Steps) -> WaitReason | None:
        if steps.agent == FOREGROUND:
            return None
        agent, health = self.agents[steps.agent]
        if not (reason := explain_absence(agent, health, run.format_time)):
            return None
        if not self._may_name_agent(run, steps):
            return NESTED
        if not agent.is_remote:
            advice = f"A site admin can start one with `{write_start_command(agent)}`."
            return WaitReason("no_worker", reason, advice)
        advice = "Check that `towpath agent run` is running on its machine, and can reach the portal."
        return WaitReason("agent_absent", reason, "" if health.has_wrong_version else advice)

    def _explain_stall(self) -> WaitReason:
        if self.has_scheduler:
            reason = "A worker has a free slot, and has not taken it."
            return WaitReason(
                "stalled", reason, "A site admin should check the broker and the workers' logs."
            )
        reason = "Its wake-up was missed, and the scheduler, which would repeat it, is not running."
        return WaitReason("stalled", reason, "A site admin can start it with `towpath beat`.")

    def _explain_loss(self, run: _Facts, steps: _Steps) -> Iterator[WaitReason]:
        if absence := self._explain_absence(run, steps):
            yield absence
        if steps.lost_at or self.has_scheduler:
            advice = "The run goes on once a worker has asked the target whether the step committed."
        else:
            advice = "The scheduler would recover it. A site admin can start that with `towpath beat`."
        yield WaitReason("worker_lost", "The worker of a step has stopped answering.", advice)

    def _explain_turn(self, ahead_id: int) -> WaitReason:
        if (ahead := self.runs_ahead.get(ahead_id)) is None:
            return WaitReason("earlier_run", "It is waiting for an earlier run to end.")
        advice = "It starts when that run has ended or is stopped."
        if ahead.is_a_day:  # type: ignore[attr-defined]
            reason = f"It is waiting for run {ahead.pk}, which loads {ahead.for_date} for a back-fill."
            return WaitReason("backfill", reason, "It goes before the days that have yet to begin.", ahead)
        kinds: dict[str, str] = {Scope.RESET: "resets the workflow", Scope.UNDO: "undoes a load"}
        why = f"which {kinds[ahead.scope]}" if ahead.scope in kinds else "since they run one at a time"
        return WaitReason("earlier_run", f"It is waiting for run {ahead.pk}, {why}.", advice, ahead)

    def _explain_lock(self, run: _Facts, wait: Wait) -> WaitReason:
        holder = None if self.reader is Audience.ANYONE else wait.holder
        if holder and run.backfill and holder.backfill_id == run.backfill:
            return WaitReason("lock", f"The days of its back-fill take turns at {wait.table}.", ahead=holder)
        who = holder or ("A run that you may not see" if self.member else "Another run")
        held = f"{who} has held it since {run.format_time(wait.since)}"
        reason = f"It is waiting for {wait.table}. {held}{', and is releasing it' * wait.is_releasing}."
        advice = "It goes on when that step ends." + " A tenant admin can force the release." * bool(holder)
        return WaitReason("lock", reason, "" if wait.is_releasing else advice, holder)

    def _is_full(self, agent: str) -> bool:
        return self.running["agent", agent] >= self.agents[agent][1].concurrency

    def _may_name_agent(self, run: _Facts, steps: _Steps) -> bool:
        """The agent of a hidden workflow is hidden too."""
        return steps.agent == run.agent or self._may_see(steps.nested_types)

    def _may_see(self, nested_types: str) -> bool:
        if self.member:
            return self.member.may_all("view", nested_types)
        return self.reader is Audience.SITE or not nested_types

    @cached_property
    def steps(self) -> dict[int, list[_Steps]]:
        nodes = Node.objects.filter(run__in=self.ids, status__in=ACTIVE).order_by()
        moments = map(Min, ("ready_at", "lease_until", "lost_at"))
        file = Min("waits_for", filter=Q(status=Status.WAITING) & ~Q(waits_for=""))
        found = defaultdict(list)
        for row in nodes.values_list(*_Steps._fields[:4]).annotate(*moments, file=file):
            found[row[0]].append(_Steps(*row))
        return found

    @cached_property
    def running(self) -> Counter[tuple[str, int | str]]:
        """The number of running nodes of each tenant, and of each agent."""
        counts: Counter[tuple[str, int | str]] = Counter()
        leased = Node.objects.filter(lease_until__isnull=False).order_by()
        for tenant, agent, count in leased.values_list("tenant", "agent").annotate(Count("pk")):
            counts.update({("tenant", tenant): count, ("agent", agent): count})
        return counts

    @cached_property
    def agents(self) -> dict[str, tuple[Agent, Health]]:
        names = {steps.agent for groups in self.steps.values() for steps in groups}
        # The default agent has no row until it is first needed.
        found = {name: Agent(name=name) for name in names} | Agent.objects.in_bulk(names, field_name="name")
        health = check_health(found.values(), None)
        return {name: (agent, health[name]) for name, agent in found.items()}

    @cached_property
    def lively_agents(self) -> set[str]:
        """Those that have just begun or ended a step. Under a backlog, a slot is often free for a moment."""
        since = self.now - PATIENCE
        runs = Run.objects.filter(Q(status__in=ACTIVE) | Q(finished_at__gt=since))
        nodes = Node.objects.filter(Q(started_at__gt=since) | Q(finished_at__gt=since), run__in=runs)
        return set(nodes.exclude(worker="").order_by().values_list("agent", flat=True).distinct())

    @cached_property
    def lock_waits(self) -> dict[int, list[tuple[str, Wait]]]:
        waiting = Lock.objects.filter(node__run__in=self.ids, state=Lock.State.WAITING).select_related("node")
        locks = list(waiting.only("key", "label", "state", "node__run", "node__nested_types"))
        holders, found = find_holders(self.member, locks), defaultdict(list)
        for lock in locks:
            # A run's own steps often take turns at a table, and at a SQLite file.
            if (wait := holders.get(lock.pk)) and not (wait.holder and wait.holder.pk == lock.node.run_id):
                found[lock.node.run_id].append((lock.node.nested_types, wait))
        return found

    @cached_property
    def runs_ahead(self) -> dict[int, Run]:
        if self.reader is Audience.ANYONE:
            return {}
        visible = Run.objects.restrict(self.member) if self.member else Run.objects.all()
        return visible.annotate(is_a_day=IS_A_DAY).in_bulk({run.follows for run in self.runs if run.follows})

    @cached_property
    def has_scheduler(self) -> bool:
        return is_scheduler_running()

    @cached_property
    def is_unreconciled(self) -> bool:
        return needs_reconciling()
