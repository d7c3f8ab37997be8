"""Record what ended runs have brought to inputs. The caller holds the tenant's lock.

The outbox's entry for a run is deleted in the transaction that records its arrivals, so each counts once.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from django.db import transaction
from django.db.models import Exists, Max, OuterRef, Q, QuerySet
from django.utils.functional import cached_property

from apps.core.db.outages import contained
from apps.execution.models import Consumer, RunChange, TableLoad
from apps.execution.orchestration.finish import Outcome, end_run
from apps.execution.orchestration.new_data import COPIES, LOADING_SCOPES
from apps.execution.orchestration.same_work import uses_date
from apps.execution.outbox import find_pending
from apps.nodes.models import Kind
from apps.runs.models import Run, Scope, Trigger
from apps.runs.status import OUTCOME_UNKNOWN, SUCCEEDED, Status
from apps.workflows.after.tables import TableIndex
from apps.workflows.models import DEFAULT_AGENT, Arrival, Input, Schedule, Version, Workflow
from apps.workflows.validity import get_valid_definition

BATCH_SIZE = 100
MAX_KEPT = 50  # arrivals of one input in one state
CYCLE = "trigger_cycle"
COPY_KINDS = ("copy", Kind.LOG)
State = Arrival.State


@dataclass(frozen=True)
class Write:
    writer_id: int  # the run's workflow, or one nested in it
    at: datetime
    is_whole: bool


class Inbox:
    """A tenant's inputs. Their schedules are locked, so that no save, switch or archiving comes between."""

    def __init__(self, tenant_id: int, now: datetime) -> None:
        self.tenant_id, self.now, self.tables = tenant_id, now, TableIndex(tenant_id)
        waiting = Schedule.objects.filter(pk__in=Input.objects.filter(tenant=tenant_id).values("schedule"))
        ids = list(waiting.select_for_update(no_key=True).order_by("pk").values_list("pk", flat=True))
        live = Input.objects.filter(schedule__in=ids, schedule__workflow__archived_at=None)
        self.inputs = list(live.select_related("schedule__workflow"))

    def read_outbox(self) -> bool:
        """Record a batch of the tenant's ended runs, and return whether that was all of them."""
        is_ours = Exists(Run.objects.filter(pk=OuterRef("run_id"), tenant=self.tenant_id))
        pending = list(
            find_pending(Consumer.AFTER).filter(is_ours).values_list("pk", "run_id")[: BATCH_SIZE + 1]
        )
        entries = dict(pending[:BATCH_SIZE])
        runs = Run.objects.select_related("workflow").in_bulk(entries.values()) if self.inputs else {}
        for run in filter(None, map(runs.get, entries.values())):
            with contained(f"find the new data of run {run.pk}"), transaction.atomic():
                self.record(run, self.inputs)
        RunChange.objects.filter(pk__in=entries).delete()
        return len(pending) <= BATCH_SIZE

    def record(self, run: Run, inputs: Iterable[Input]) -> None:
        """Record what a run brought to these inputs. Doing so again changes nothing."""
        if run.scope == Scope.UNDO:
            undone = Run.objects.filter(pk=run.system_steps[0]["undo"]["run"], undone_at__isnull=False)
            self._find_arrivals().filter(run_number__in=undone.values("pk")).update(state=State.USED)
        # A run that was restarted is published again when it ends.
        if run.is_active or run.undone_at or run.scope not in LOADING_SCOPES:
            return
        if run.status in (Status.NO_WORK, Status.SKIPPED):
            return
        writes, looped = _Writes(run), set()
        for one in inputs:
            write = writes.find_table(self.tables, one) if one.connection else writes.find_workflow(one.name)
            if write is None or not _counts(run, one):
                continue
            workflow = one.schedule.workflow
            if workflow.pk not in run.lineage:
                _store(one, run, write)
            elif write.is_whole and workflow not in looped:
                looped.add(workflow)
                _cut_cycle(one, run, self.now)
        if run.status in SUCCEEDED:
            self._complete_partial_loads(run)
            if run.causes and run.restarts:  # A start that was refused has been made by hand.
                own = self._find_arrivals().filter(
                    input__schedule__workflow=run.workflow_id, state=State.READY
                )
                own.filter(run_number__in=run.causes, written_at__lte=run.queued_at).update(state=State.USED)

    def _find_arrivals(self) -> QuerySet[Arrival]:
        return Arrival.objects.filter(input__tenant=self.tenant_id)

    def _complete_partial_loads(self, run: Run) -> None:
        """Count the data of earlier runs that stopped half way, now that their workflows have succeeded."""
        calls = run.nodes.filter(kind=Kind.WORKFLOW, is_current=True, status__in=SUCCEEDED)
        nested = Q(writer__in=calls.values("callee__workflow"))
        done = Q(run_number=run.pk, input__connection__gt="") | Q(run_number=run.pk, writer=run.workflow_id)
        if run.is_regular:
            done |= Q(writer=run.workflow_id) | nested
        partial = self._find_arrivals().filter(done, state=State.PARTIAL, run_number__lte=run.pk)
        if run.backfill_id:  # It does the work of no other day.
            partial = partial.filter(
                Exists(Run.objects.filter(pk=OuterRef("run_number"), for_date=run.for_date))
            )
        partial.update(state=State.READY)


def read_whole_outbox(tenant_id: int, now: datetime) -> Inbox:
    """Record all the tenant's ended runs at once, and leave it to the scheduler to start what they allow."""
    inbox = Inbox(tenant_id, now)
    if inbox.inputs:
        while not inbox.read_outbox():
            pass
        Schedule.objects.filter(pk__in={one.schedule_id for one in inbox.inputs}).update(check_at=now)
    return inbox


def _counts(run: Run, awaited: Input) -> bool:
    # Another tool reports times by its own clock.
    if not run.is_external and run.finished_at and run.finished_at < awaited.created_at:
        return False
    # One run for one date would leave the back-fill's other days undone, and might load that date twice.
    return not (run.backfill_id and uses_date(awaited.schedule.workflow.version))


def _store(awaited: Input, run: Run, write: Write) -> None:
    known = awaited.arrivals.filter(run_number=run.pk).first()
    if known and known.state == State.USED and (run.is_external or write.at <= known.written_at):
        return
    state = State.READY if write.is_whole else State.PARTIAL
    arrival = known or Arrival(input=awaited, run_number=run.pk)
    arrival.state, arrival.written_at, arrival.writer_id = state, write.at, write.writer_id
    arrival.save()
    drop_oldest(awaited, state)


def drop_oldest(awaited: Input, state: str) -> None:
    newest_first = awaited.arrivals.filter(state=state).order_by("-pk")
    if old := list(newest_first.values_list("pk", flat=True)[MAX_KEPT:]):
        Arrival.objects.filter(pk__in=old).delete()


def _cut_cycle(awaited: Input, run: Run, now: datetime) -> None:
    workflow = awaited.schedule.workflow
    what = f"the table `{awaited}`" if awaited.connection else "a workflow in `after`"
    how = "its own run" if run.workflow_id == workflow.pk else "a run that this workflow had set off"
    message = (
        f"It was not started: the new data in {what} comes from {how}, so the runs would go round in a "
        "cycle. Take that input out of `after`, or the step that writes it."
    )
    record_refusal(workflow, now, CYCLE, message, causes=[run.pk], for_date=run.for_date)


def record_refusal(workflow: Workflow, now: datetime, code: str, message: str, **fields: object) -> None:
    """Record a start that could not be made as a run that ended in error, so that it alerts like one."""
    definition = get_valid_definition(workflow)
    run = Run.objects.create(
        tenant_id=workflow.tenant_id,
        workflow=workflow,
        version_id=workflow.version_id,
        type_id=workflow.type_id,
        agent=(definition and definition.agent) or DEFAULT_AGENT,
        trigger=Trigger.AFTER,
        queued_at=now,
        work_key="",
        **fields,
    )
    end_run(run, Outcome(Status.ERROR, error_code=code, error=message), now)


class _Writes:
    """What one ended run has written."""

    def __init__(self, run: Run) -> None:
        self.run, self.has_succeeded = run, run.status in SUCCEEDED

    def find_table(self, index: TableIndex, table: Input) -> Write | None:
        identities = index.find_identities(table) if self._tables else ()
        return _find_latest(write for identity in identities for write in self._tables.get(identity, ()))

    def find_workflow(self, name: str) -> Write | None:
        run = self.run
        if name != run.workflow.name:
            return _find_latest(self._calls.get(name, ()))
        if run.scope == Scope.SINGLE_NODE:
            return None  # The next whole run finishes the work, and takes over its `new_data_at`.
        at = run.finished_at if run.is_external and self.has_succeeded else run.new_data_at
        if run.causes or not self.has_succeeded:
            at = at or max((one.at for writes in self._tables.values() for one in writes), default=None)
        return Write(run.workflow_id, at, self.has_succeeded) if at else None

    @cached_property
    def _calls(self) -> dict[str, list[Write]]:
        """The nested workflows that brought new data, by name."""
        calls = self.run.nodes.filter(kind=Kind.WORKFLOW, callee__isnull=False, new_data_at__isnull=False)
        groups = calls.order_by().values_list("callee__workflow__name", "callee__workflow", "status")
        found = defaultdict(list)
        for name, pk, status, at in groups.annotate(Max("new_data_at")):
            found[name].append(Write(pk, at, self.has_succeeded and status in SUCCEEDED))
        return found

    @cached_property
    def _tables(self) -> dict[str, list[Write]]:
        found = defaultdict(list)
        for identity, writer_id, at in self._list_loads():
            found[identity].append(Write(writer_id or self.run.workflow_id, at, self.has_succeeded))
        return found

    def _list_loads(self) -> Iterator[tuple[str, int | None, datetime]]:
        run, loads = self.run, TableLoad.objects.filter(node__run=self.run).order_by()
        fields = ("identity", "node__version__workflow")
        copied = loads.filter(node__kind__in=COPY_KINDS, node__new_data_at__isnull=False)
        yield from copied.values_list(*fields).annotate(Max("node__new_data_at"))
        # SQL and programs do not say what they changed. They bring nothing new if their run's copies did not,
        # unless other new data started the run.
        if self.has_succeeded and not (run.new_data_at or run.causes) and run.nodes.filter(COPIES).exists():
            return
        others = loads.exclude(node__kind__in=COPY_KINDS).filter(node__finished_at__isnull=False)
        written = others.filter(node__status__in=SUCCEEDED, node__error_code="")
        yield from written.values_list(*fields).annotate(Max("node__finished_at"))
        if self.has_succeeded:
            return
        doubted = loads.filter(node__error_code=OUTCOME_UNKNOWN)
        yield from doubted.values_list(*fields).annotate(Max("node__finished_at"))
        failed = others.exclude(node__status__in=SUCCEEDED).values_list(
            *fields, "node__version", "node__step"
        )
        for identity, writer_id, version_id, step, at in failed.annotate(Max("node__finished_at")):
            if not _rolls_back(version_id, step):
                yield identity, writer_id, at


def _rolls_back(version_id: int | None, step: str) -> bool:
    if version_id is None:
        return True  # A program reported it, as dbt does a model that it could not build.
    definition = get_valid_definition(Version.objects.get(pk=version_id))
    action = definition.steps_by_id[step].action if definition else None
    return bool(action and action.transactional)


def _find_latest(writes: Iterable[Write]) -> Write | None:
    return max(writes, key=lambda one: one.at, default=None)
