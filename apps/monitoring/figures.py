"""The dashboards' figures, read from the roll-ups."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, cast

from django.db.models import Count, Exists, Max, OuterRef, Q, QuerySet, Subquery
from django.utils.functional import cached_property

from apps.connections.models import Connection
from apps.engine.catalogue import list_kinds
from apps.monitoring.models import NO_SOURCE, Feed, Rollup, Share, to_quarter
from apps.monitoring.periods import Period
from apps.monitoring.rollups import SUMS
from apps.permissions.models import Member
from apps.runs.models import Run, RunQuerySet
from apps.tenants.models import Tenant
from apps.workflows.models import Workflow
from apps.workflows.streams import read_bindings

CATEGORIES = {"database": "Databases", "files": "Files", "other": "Other"}


@dataclass(frozen=True)
class SourceKind:
    title: str
    category: str


# By a connection's scheme. These are the ones that a copy can read.
KINDS = {kind.scheme: SourceKind(kind.title, kind.category) for kind in list_kinds() if kind.sources}
OTHER = SourceKind("", "other")


@dataclass(kw_only=True)
class Figures:
    received: int = 0
    ingested: int = 0
    skipped: int = 0
    failed: int = 0
    undone: int = 0  # of those ingested
    failing: set[int] = field(default_factory=set)  # the workflows that have a failed run

    def add(self, received: int, ingested: int, skipped: int, failed: int, undone: int) -> None:
        self.received += received
        self.ingested += ingested
        self.skipped += skipped
        self.failed += failed
        self.undone += undone

    @property
    def rate(self) -> float | None:
        """The share of the wanted records that was ingested.

        Nobody knows how many rows a failed run left unread, so beside one the rate is never 100%.
        """
        wanted = self.received - self.skipped
        return None if wanted <= 0 or (self.failing and self.ingested >= wanted) else self.ingested / wanted


@dataclass
class Bar(Figures):
    start: datetime


@dataclass
class Line(Figures):
    """A dashboard row for a source or a workflow. With no tenant, it is an unused kind of source."""

    name: str
    tenant: Tenant | None = None
    kind: SourceKind = OTHER
    workflow_id: int | None = None
    sources: set[str] = field(default_factory=set)
    last_failure: int = 0  # a run's id
    # These come from `Dashboard.add_details`.
    failed_runs: int = 0
    targets: list[str] = field(default_factory=list)
    data_type: str = ""
    last_active: datetime | None = None

    @property
    def failed_workflows(self) -> int:
        return len(self.failing)

    @property
    def has_failures(self) -> bool:
        return bool(self.failing or self.failed)

    @property
    def title(self) -> str:
        return "No source" if self.name == NO_SOURCE else self.name


class Dashboard(ABC):
    """The figures of a period, of every source or of one, or of one category of sources."""

    names_tenants = False

    def __init__(self, period: Period, source: str = "", category: str = "") -> None:
        self.period, self.source, self.category = period, source, category

    @abstractmethod
    def find_visible(self, model: Any) -> QuerySet[Any]: ...

    @abstractmethod
    def find_tenants(self) -> dict[int, Tenant]: ...

    def read(self, model: Any) -> QuerySet[Any]:
        rows = self.find_visible(model)
        if self.source and model in (Feed, Rollup, Share):
            rows = rows.filter(source=self.source)
        if self.category and model in (Feed, Rollup, Share):
            rows = rows.filter(_match_category(self.category))
        return rows

    def find_shares(self) -> QuerySet[Share]:
        return self.read(Share).filter(self.period.condition)

    def list_bars(self, lines: Collection[Line] | None = None) -> list[Bar]:
        """Return the chart of these lines, or of all."""
        bars = [Bar(edge.astimezone(self.period.zone)) for edge in self.period.edges[:-1]]
        edges = [to_quarter(edge) for edge in self.period.edges]
        chosen = Q() if lines is None else _match_lines(lines)
        for quarter, *figures in self._sum_by("quarter", only=chosen):
            bars[bisect_right(edges, quarter) - 1].add(*figures)
        failures = self.find_shares().filter(chosen, is_failure=True)
        for quarter, workflow in failures.values_list("quarter").annotate(Max("workflow")):
            bars[bisect_right(edges, quarter) - 1].failing.add(workflow)
        return bars

    def summarise(self, lines: Collection[Line] | None = None) -> Line:
        """Return the total of these lines, or of all."""
        total = Line("Total")
        for line in self._group("workflow") if lines is None else lines:
            total.add(line.received, line.ingested, line.skipped, line.failed, line.undone)
            total.failing |= line.failing
        return total

    def list_lines(
        self, *, by: str, search: str = "", failures: bool = False, all_kinds: bool = False
    ) -> list[Line]:
        lines = self._group(by)
        if all_kinds and by == "source":
            in_use = {line.kind for line in lines}
            unused = [kind for kind in KINDS.values() if kind not in in_use]
            lines += [Line(kind.title, kind=kind) for kind in unused if self.category in ("", kind.category)]

        def matches(line: Line) -> bool:
            tenant = line.tenant.slug if line.tenant and self.names_tenants else ""
            text = " ".join([line.title, line.kind.title, tenant, *line.sources]).casefold()
            return all(word in text for word in search.casefold().split())

        lines = [line for line in lines if matches(line) and (line.has_failures or not failures)]
        return sorted(
            lines,
            key=lambda line: (
                not line.failing,
                not line.failed,
                not line.tenant,
                not line.received,
                line.title,
            ),
        )

    def add_details(self, lines: Iterable[Line]) -> None:
        """Add the details that are worth looking up only for the rows on the page."""
        lines = list(lines)
        runs = self.read(Run)
        kept = set(runs.filter(pk__in=[line.last_failure for line in lines]).values_list("pk", flat=True))
        for line in lines:
            line.last_failure = line.last_failure if line.last_failure in kept else 0
        by_id = {line.workflow_id: line for line in lines if line.workflow_id}
        failures = self.find_shares().filter(is_failure=True, workflow__in=by_id).values_list("workflow")
        for workflow, count in failures.annotate(Count("run_id", distinct=True)):
            by_id[workflow].failed_runs = count
        shares = self.read(Share).filter(workflow=OuterRef("pk")).order_by("-quarter", "-pk")
        latest = Workflow.objects.filter(pk__in=by_id).values_list(
            "pk", Subquery(shares.values("run_id")[:1])
        )
        ends = runs.filter(pk__in=[run for _, run in latest if run]).values_list("workflow", "finished_at")
        for workflow, finished_at in ends:
            by_id[workflow].last_active = finished_at
        for one in self.read(Workflow).filter(pk__in=by_id).select_related("version"):
            by_id[one.pk].data_type, by_id[one.pk].targets = one.type_id, self._list_targets(one)

    def _list_targets(self, workflow: Workflow) -> list[str]:
        routes = [one for one in read_bindings(workflow.version).values() if not one.is_removed]
        targets = [one.target for one in routes if self.source in ("", one.source[0])]
        return sorted({f"{connection}: {table or path}" for connection, table, path in targets})

    def _sum_by(self, *keys: str, only: Q | None = None) -> list[Any]:
        rollups = self.read(Rollup).filter(self.period.condition, only or Q())
        return list(rollups.values_list(*keys).annotate(**SUMS))

    @cached_property
    def _sums(self) -> list[Any]:
        # With the tenant as a key too, PostgreSQL expects far more groups, and sorts on disk.
        return self._sum_by("workflow", "source")

    @cached_property
    def _failures(self) -> list[Any]:
        failures = self.find_shares().filter(is_failure=True)
        return list(failures.values_list("workflow", "source").annotate(Max("run_id")))

    def _find_former_names(self, tenants: Iterable[int]) -> dict[int, str]:
        """Return names, by id, for workflows that moved to a hidden type. Their earlier runs still count."""
        hidden = Workflow.objects.filter(tenant__in=tenants).exclude(pk__in=self.read(Workflow).values("pk"))
        runs = cast(RunQuerySet, self.read(Run)).of_outer_workflow()
        names = hidden.values_list("pk", Subquery(runs.values("workflow_name")[:1]))
        return {pk: name or "A former workflow" for pk, name in names}

    def _group(self, by: str) -> list[Line]:
        # Read the figures before the names, so that a workflow added meanwhile has its name.
        sums, failures = self._sums, self._failures
        feeds = list(self.read(Feed).values_list("workflow", "source").distinct())
        tenants = self.find_tenants()
        # Only what the member's own figures name is taken from these two.
        workflows = Workflow.objects.filter(tenant__in=tenants).values_list("pk", "tenant", "name")
        former_names = self._find_former_names(tenants)
        places = {pk: (tenant, former_names.get(pk, name)) for pk, tenant, name in workflows}
        connections = Connection.objects.filter(tenant__in=tenants).values_list("tenant", "name", "scheme")
        kinds = {(tenant, name): KINDS.get(scheme, OTHER) for tenant, name, scheme in connections}
        lines: dict[object, Line] = {}

        def find_line(workflow: int, source: str) -> Line:
            tenant, name = places[workflow]
            kind = kinds.get((tenant, source), OTHER)
            key = (tenant, source) if by == "source" else workflow
            if key not in lines and by == "source":
                lines[key] = Line(source, tenants[tenant], kind)
            elif key not in lines:
                lines[key] = Line(name, tenants[tenant], workflow_id=workflow)
            lines[key].sources |= {source} - {NO_SOURCE}
            return lines[key]

        for workflow, source, *figures in sums:
            find_line(workflow, source).add(*figures)
        for workflow, source, run in failures:
            line = find_line(workflow, source)
            line.failing.add(workflow)
            line.last_failure = max(line.last_failure, run)
        for feed in feeds:
            find_line(*feed)
        return list(lines.values())


def _match_category(category: str) -> Q:
    connections = Connection.objects.filter(tenant=OuterRef("tenant"), name=OuterRef("source"))
    if category == OTHER.category:  # That includes connections that are gone.
        known = [scheme for scheme, kind in KINDS.items() if kind.category != category]
        return ~Q(Exists(connections.filter(scheme__in=known)))
    return Q(
        Exists(
            connections.filter(scheme__in=[one for one, kind in KINDS.items() if kind.category == category])
        )
    )


def _match_lines(lines: Iterable[Line]) -> Q:
    workflows, sources = [], defaultdict(list)
    for line in lines:
        if line.workflow_id:
            workflows.append(line.workflow_id)
        elif line.tenant:
            sources[line.tenant.pk].append(line.name)
    by_source = (Q(tenant=tenant, source__in=names) for tenant, names in sources.items())
    return Q(Q(workflow__in=workflows), *by_source, _connector=Q.OR)


class MemberDashboard(Dashboard):
    def __init__(self, member: Member, period: Period, source: str = "", category: str = "") -> None:
        super().__init__(period, source, category)
        self.member = member

    def find_visible(self, model: Any) -> QuerySet[Any]:
        rows: QuerySet[Any] = model.objects.restrict(self.member)
        return rows

    def find_tenants(self) -> dict[int, Tenant]:
        return {self.member.tenant_id: self.member.tenant}


class SiteDashboard(Dashboard):
    """Every tenant's figures, for the site console alone."""

    names_tenants = True

    def find_visible(self, model: Any) -> QuerySet[Any]:
        rows: QuerySet[Any] = model.objects.all()
        return rows

    def find_tenants(self) -> dict[int, Tenant]:
        return Tenant.objects.in_bulk()
