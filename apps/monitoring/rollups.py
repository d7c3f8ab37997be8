"""Keep the roll-ups equal to the runs. A run's figures are recomputed, so counting it twice is harmless."""

from collections.abc import Collection, Mapping
from functools import reduce
from operator import or_
from typing import Any

from django.db import transaction
from django.db.models import Count, Exists, Min, OuterRef, Q, Sum

from apps.core.db.locks import Lock, Space, lock
from apps.core.db.outages import contained
from apps.core.time_budget import time_budget
from apps.execution.models import Consumer
from apps.execution.outbox import find_pending
from apps.monitoring.models import FIGURES, NO_SOURCE, ORIGIN, Feed, Rollup, Share, to_quarter
from apps.nodes.models import Kind, Node
from apps.runs.figures import IS_UNDONE, RECORD_FIELDS
from apps.runs.models import Run, Scope
from apps.runs.status import ENDED_BADLY, SUCCEEDED, Status
from apps.workflows.models import Version, Workflow
from apps.workflows.streams import read_bindings

BATCH_RUNS = 200
BUDGET_SECONDS = 0.5
MERGED = 0  # the `run_id` of a share that stands for many runs
COUNTED_SCOPES = (Scope.WORKFLOW, Scope.SINGLE_NODE, Scope.RELOAD, Scope.REPAIR)
COUNTED_STATUSES = (*SUCCEEDED, *ENDED_BADLY, Status.CANCELLED)
SUMS = {f"sum_{name}": Sum(name) for name in FIGURES}


def update_rollups() -> None:
    """Process the roll-ups' outbox entries, for as long as the time budget allows."""
    pending = find_pending(Consumer.ROLLUPS)
    for _ in time_budget(BUDGET_SECONDS):
        if not pending.exists():
            return
        with _lock_rollups():
            changes = list(pending[:BATCH_RUNS])
            _recount_or_split(
                {one.run_id for one in changes}, {one.run_id for one in changes if one.is_deletion}
            )
            # A run that changes again meanwhile gets a new entry, which stays for the next batch.
            pending.filter(pk__in=[one.pk for one in changes]).delete()


def rebuild() -> int:
    """Count every run again, and return how many. The shares of runs that retention removed are kept."""
    last = total = 0
    while ids := list(
        Run.objects.filter(pk__gt=last).order_by("pk").values_list("pk", flat=True)[:BATCH_RUNS]
    ):
        with _lock_rollups():
            _recount_or_split(ids)
        last, total = ids[-1], total + len(ids)
    for workflow in list(Workflow.objects.values_list("pk", flat=True)):
        with _lock_rollups():
            _sum_shares(Q(workflow=workflow))
    return total


def merge_shares(workflow_id: int) -> None:
    """Keep one share a quarter for the removed runs of a stream, which has hundreds. Failures stay apart."""
    orphans = Share.objects.filter(
        ~Exists(Run.objects.filter(pk=OuterRef("run_id"))), workflow=workflow_id, is_failure=False
    ).exclude(run_id__in=find_pending(Consumer.ROLLUPS).values("run_id"))
    for quarter in set(orphans.exclude(run_id=MERGED).values_list("quarter", flat=True).distinct()):
        with _lock_rollups():
            # Another run may be removed between two statements.
            ids = list(orphans.filter(quarter=quarter).values_list("pk", flat=True))
            shares = Share.objects.filter(pk__in=ids)
            # The oldest row stays, since the dashboard finds a workflow's last run by its newest share.
            merged = list(shares.values(*ORIGIN).annotate(first=Min("pk"), **SUMS))
            shares.exclude(pk__in=[one["first"] for one in merged]).delete()
            for one in merged:
                sums = {name: one[f"sum_{name}"] for name in FIGURES}
                shares.filter(pk=one["first"]).update(run_id=MERGED, **sums)


def _lock_rollups() -> Lock:
    return lock([Space.ROLLUPS.key()], idle=30)


def _recount_or_split(ids: Collection[int], deleted: Collection[int] = ()) -> None:
    """Recount a batch of runs. If that fails, retry them one at a time, and leave out those that fail."""
    with contained(f"count {len(ids)} runs, from run {min(ids, default=0)} on"), transaction.atomic():
        _recount(ids, deleted)
        return
    for pk in ids if len(ids) > 1 else ():
        _recount_or_split([pk], [pk] if pk in deleted else [])


def _recount(ids: Collection[int], deleted: Collection[int] = ()) -> None:
    fields = ("tenant", "workflow", "version", "type", "starter", "status", "scope", "finished_at", "trigger")
    runs = list(Run.objects.filter(pk__in=ids).only(*fields, *RECORD_FIELDS))
    old = Share.objects.filter(run_id__in=[*deleted, *(run.pk for run in runs)])
    new = _make_shares(
        [one for one in runs if one.scope in COUNTED_SCOPES and one.status in COUNTED_STATUSES]
    )
    cells = {*old.values_list("workflow", "quarter"), *((one.workflow_id, one.quarter) for one in new)}
    old.delete()
    Share.objects.bulk_create(new)
    origins = {tuple(getattr(one, name) for name in ORIGIN) for one in new if one.source != NO_SOURCE}
    feeds = [Feed(**dict(zip(ORIGIN, origin, strict=True))) for origin in origins]
    Feed.objects.bulk_create(feeds, ignore_conflicts=True)
    if cells:
        _sum_shares(reduce(or_, (Q(workflow=one, quarter=quarter) for one, quarter in cells)))


def _sum_shares(cells: Q) -> None:
    Rollup.objects.filter(cells).delete()
    sums = Share.objects.filter(cells).values(*ORIGIN, "quarter").annotate(**SUMS)
    Rollup.objects.bulk_create(
        (Rollup(**{name.removeprefix("sum_"): value for name, value in row.items()}) for row in sums),
        batch_size=1000,
    )


def _make_shares(runs: list[Run]) -> list[Share]:
    shares: dict[int, dict[tuple[str, str], Share]] = {run.pk: {} for run in runs}
    by_id = {run.pk: run for run in runs}

    def find_share(run: Run, source: str, nested_types: str) -> Share:
        assert run.finished_at is not None
        blank = Share(
            run_id=run.pk,
            tenant_id=run.tenant_id,
            workflow_id=run.workflow_id,
            type=run.type_id,
            starter=run.starter_id or 0,
            quarter=to_quarter(run.finished_at),
            source=source,
            nested_types=nested_types,
        )
        return shares[run.pk].setdefault((source, nested_types), blank)

    for copy, source in _sum_copies(by_id):
        run = by_id[copy["run"]]
        share = find_share(run, source, copy["nested_types"])
        share.is_failure |= run.status in ENDED_BADLY and copy["failures"] > 0
        for name in FIGURES:
            setattr(share, name, getattr(share, name) + copy[f"sum_{name}"])
    for run in runs:
        if run.is_external:  # It has no copies, and reads through no connection.
            share = find_share(run, NO_SOURCE, "")
            share.received, share.loaded, share.skipped = (
                run.records.received,
                run.records.loaded,
                run.records.skipped,
            )
        # Whoever may see a run must find it, and its failure, even if all its copies are hidden from them.
        open_to_all = [one for one in shares[run.pk].values() if not one.nested_types]
        if run.status in ENDED_BADLY and not any(one.is_failure for one in open_to_all):
            find_share(run, NO_SOURCE, "").is_failure = True
        elif not open_to_all:
            find_share(run, NO_SOURCE, "")
    return [share for found in shares.values() for share in found.values()]


def _sum_copies(runs: Mapping[int, Run]) -> list[tuple[Any, str]]:
    """Sum the latest attempts at each step that reads a source, and name that source."""
    is_leaf = Q(kind__in=("copy", Kind.LOG))
    sums = {f"sum_{name}": Sum(name, filter=is_leaf, default=0) for name in FIGURES if name != "undone"}
    # A replicate step whose source is down fails before it has a node for any table.
    nodes = Node.objects.filter(is_leaf | Q(is_replicate=True), run__in=list(runs), is_current=True)
    copies = list(
        nodes.order_by()
        .values("run", "version", "step", "nested_types")
        .annotate(
            **sums,
            sum_undone=Sum("loaded", filter=is_leaf & IS_UNDONE, default=0),
            failures=Count("pk", filter=Q(status__in=ENDED_BADLY, is_excused=False)),
        )
    )
    # The step that loads rejected rows again has no version of its own.
    steps: list[Any] = [(one["version"] or runs[one["run"]].version_id, one["step"]) for one in copies]
    sources = {
        (version.pk, step): route.source[0] or NO_SOURCE
        for version in Version.objects.filter(pk__in={version for version, _ in steps}).only("routes")
        for step, route in read_bindings(version).items()
    }
    return [(one, sources.get(step, NO_SOURCE)) for one, step in zip(copies, steps, strict=True)]
