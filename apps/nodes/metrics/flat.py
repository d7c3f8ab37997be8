"""Flat metrics: a line for each step of each workflow in a run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from typing import Any

from django.db.models import Count, Max, Min, Q, QuerySet, Sum

from apps.core.db.search import fold_case
from apps.core.formats import format_watermark
from apps.engine.definition.workflow import MetricsSpec
from apps.nodes.metrics.search import match_nodes, read_number, split_words
from apps.nodes.models import CONTAINERS, Kind, Node
from apps.permissions.models import Member
from apps.runs.figures import Records
from apps.runs.models import Run
from apps.runs.status import ACTIVE, ENDED_BADLY, LABELS, SUCCEEDED, Status
from apps.workflows.models import Version
from apps.workflows.validity import get_valid_definition

COPY = "copy"
# The first of these that any iteration has is the status of their sum.
PRECEDENCE = (
    *(Status.STOPPING, Status.RUNNING, Status.WAITING, Status.QUEUED, Status.ERROR, Status.FAILED),
    *(Status.CANCELLED, Status.WARNING, Status.SUCCESS, Status.NO_WORK, Status.SKIPPED),
)
DEFERRED_FIELDS = ("trace", "outputs", "context", "doubted_claims")


@dataclass
class Metric:
    workflow: str
    step: str
    node: int  # in a sum, the iteration whose message is shown
    executions: int
    started_at: datetime | None
    finished_at: datetime | None
    duration: timedelta | None
    extracted: int
    loaded: int
    status: str
    watermark: str
    warning: str
    error: str
    is_replicate: bool  # each execution is a table
    is_sql: bool
    undo_status: str | None

    @property
    def display_status(self) -> str:
        return self.undo_status or self.status

    @property
    def records(self) -> Records:
        return Records(sql_rows=self.loaded) if self.is_sql else Records(self.extracted, self.loaded)

    def matches(self, word: str) -> bool:
        labels = (LABELS[self.display_status], format_watermark(self.watermark))
        texts = (
            self.workflow,
            self.step,
            self.display_status,
            self.watermark,
            self.warning,
            self.error,
            *labels,
        )
        is_count = read_number(word) in (self.extracted, self.loaded)
        return is_count or any(fold_case(word) in fold_case(text) for text in texts)


def has_flat_metrics(run: Run, member: Member) -> bool:
    nodes = Node.objects.restrict(member).filter(run=run)
    if nodes.filter(kind__in=(COPY, Kind.LOG)).exists():
        return True
    if run.received or run.loaded:
        return _find_leaves(nodes).filter(Q(received__gt=0) | Q(loaded__gt=0)).exists()
    called = Version.objects.filter(pk__in=nodes.filter(kind=Kind.WORKFLOW).values("callee"))
    versions = [*called, *([run.version] if run.version else [])]
    return any(_read_options(version).all_steps for version in versions) and nodes.exists()


class FlatMetrics:
    """A run's metric lines. The few summed lines come first; per-iteration lines are read on demand."""

    def __init__(self, run: Run, member: Member, search: str = "") -> None:
        nodes = _find_leaves(Node.objects.restrict(member).filter(run=run))
        steps = _total_steps(nodes)
        ids = {run.version_id, *(version for version, _ in steps)} - {None}
        versions = Version.objects.select_related("workflow").in_bulk(ids)
        self._names = {
            None: run.workflow_name,
            **{pk: _name_workflow(one, run, member) for pk, one in versions.items()},
        }
        options = {pk: _read_options(version) for pk, version in versions.items()}

        summed: list[list[dict[str, Any]]] = []
        split: defaultdict[int | None, list[str]] = defaultdict(list)
        for (version, step), totals in steps.items():
            chosen = [options[pk] for pk in (run.version_id, version) if pk in options]
            moves_rows = any(one[name] for one in totals for name in ("copies", "logs", "received", "loaded"))
            if not (moves_rows or any(one.all_steps for one in chosen)):
                continue
            if any(one.split_iterations for one in chosen):
                split[version].append(step)
            else:
                summed.append(totals)

        samples = nodes.defer(*DEFERRED_FIELDS).in_bulk([one["last"] for one in chain(*summed)])
        words = split_words(search)
        lines = (self._sum(totals, samples) for totals in summed)
        self._summed = [line for line in lines if line and all(map(line.matches, words))]

        found = Q(pk__in=[])
        for version, names in split.items():
            rest = (word for word in words if word.casefold() not in self._names[version].casefold())
            found |= Q(match_nodes(" ".join(rest)), version=version, step__in=names)
        order = ("version_id", "pk") if len(split) > 1 else ("pk",)
        self._split = nodes.filter(found).defer(*DEFERRED_FIELDS).order_by(*order)

    def read(self, start: int, stop: int) -> list[Metric]:
        before = len(self._summed)
        nodes = self._split[max(start - before, 0) : max(stop - before, 0)]
        return [*self._summed[start:stop], *map(self._describe, nodes)]

    def __iter__(self) -> Iterator[Metric]:
        return chain(self._summed, map(self._describe, self._split.iterator()))

    def _describe(self, node: Node) -> Metric:
        return Metric(
            workflow=self._names[node.version_id],
            step=node.path,
            node=node.pk,
            executions=1,
            started_at=node.started_at,
            finished_at=node.finished_at,
            duration=node.elapsed,
            extracted=node.received,
            loaded=node.loaded,
            status=node.status,
            watermark=node.watermark_after,
            warning=node.warning,
            error=node.error,
            is_replicate=node.is_replicate,
            is_sql=node.is_sql,
            undo_status=node.undo_status,
        )

    def _sum(self, totals: list[dict[str, Any]], samples: dict[int, Node]) -> Metric | None:
        nodes = [samples[one["last"]] for one in totals if one["last"] in samples]
        if not nodes:
            return None  # A restart has just superseded these nodes.
        line = self._describe(min(nodes, key=lambda node: (not node.error, not node.warning, -node.pk)))
        line.executions = sum(one["count"] for one in totals) or 1
        if line.executions == 1 and not any(one["logs"] for one in totals):
            return line
        statuses = {one["status"] for one in totals}
        is_active = not statuses.isdisjoint(ACTIVE)
        line.step = nodes[0].step
        if line.is_replicate:
            table = samples[line.node].label
            line.warning, line.error = (text and f"{table}: {text}" for text in (line.warning, line.error))
        line.status = next((one for one in PRECEDENCE if one in statuses), line.status)
        if is_active and not statuses.isdisjoint(ENDED_BADLY):
            line.status = Status.RUNNING_ERROR
        undone = (one["undone"] for one in totals if one["undone"] and line.status in SUCCEEDED)
        line.undo_status = next(undone, None)
        line.started_at = min((one["start"] for one in totals if one["start"]), default=None)
        ends = [one["end"] for one in totals if one["end"] and not is_active]
        line.finished_at = max(ends, default=None)
        line.duration = sum((one["time"] for one in totals if one["time"]), timedelta())
        line.extracted, line.loaded = (sum(one[name] for one in totals) for name in ("received", "loaded"))
        marked = [node for node in nodes if node.watermark_after and not node.is_replicate]
        line.watermark = max(marked, key=lambda node: node.pk).watermark_after if marked else ""
        return line


def _name_workflow(version: Version, run: Run, member: Member) -> str:
    """Return the workflow's name, unless it has moved to a hidden type, where it may have been renamed."""
    if member.may("view", version.workflow.type_id):
        return version.workflow.name
    return run.workflow_name if version.workflow_id == run.workflow_id else "A nested workflow"


def _read_options(version: Version) -> MetricsSpec:
    definition = get_valid_definition(version)
    return definition.metrics if definition else MetricsSpec()


def _find_leaves(nodes: QuerySet[Node]) -> QuerySet[Node]:
    # An external job's counts include those of its child jobs.
    left_out = Q(kind__in=(*CONTAINERS, Kind.PROBE)) | Q(kind=Kind.EXTERNAL, parent__isnull=False)
    return nodes.filter(is_current=True).exclude(left_out)


def _total_steps(nodes: QuerySet[Node]) -> dict[tuple[int | None, str], list[dict[str, Any]]]:
    """Return each step's totals by status, with workflows and their steps in order of starting."""
    totals = nodes.values("version", "step", "status").annotate(
        count=Count("pk", filter=~Q(kind=Kind.LOG)),
        copies=Count("pk", filter=Q(kind=COPY)),
        logs=Count("pk", filter=Q(kind=Kind.LOG)),
        first=Min("pk"),
        last=Max("pk"),
        start=Min("started_at"),
        end=Max("finished_at"),
        time=Sum("duration"),
        received=Sum("received"),
        loaded=Sum("loaded"),
        undone=Max("undo_status"),
    )
    workflows: dict[int | None, dict[str, list[dict[str, Any]]]] = {}
    for total in totals.order_by("first"):
        workflows.setdefault(total["version"], {}).setdefault(total["step"], []).append(dict(total))
    return {(version, step): found for version, steps in workflows.items() for step, found in steps.items()}
