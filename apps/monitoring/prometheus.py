"""The site's metrics. All come from the database, so every web process gives the same answer."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import product
from typing import Any

from django.db.models import Count, Min, Sum
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from apps.cdc.models import Subscription
from apps.core.db.locks import database_now
from apps.execution.agents import check_health, find_living
from apps.execution.models import Consumer, ProcessHeartbeat
from apps.execution.outbox import find_pending
from apps.monitoring.models import FIGURES, Rollup, Share, to_quarter
from apps.nodes.models import Node
from apps.runs.models import Run
from apps.runs.status import ACTIVE, Status
from apps.tenants.models import Tenant
from apps.verification.models import SchemaChange, Verification
from apps.workflows.models import DEFAULT_AGENT, Agent

ENDED = [status for status in Status if status not in (*ACTIVE, Status.NO_WORK)]
AGENT_GAUGES = {
    "workers": ("workers", "Workers that are answering."),
    "worker_slots": ("concurrency", "Nodes that those workers can run at once."),
    "nodes_queued": ("queued", "Nodes that are ready and wait for a worker."),
    "nodes_running": ("running", "Nodes that a worker holds."),
}


def render_metrics(*others: Collector) -> bytes:
    return b"".join(map(generate_latest, (SiteCollector(), *others)))


class SiteCollector(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = database_now()
        schedulers = find_living(ProcessHeartbeat.Kind.SCHEDULER).count()
        yield make_gauge("clocks", "Schedulers that are answering.", [], {(): schedulers})
        backlog = find_pending(Consumer.ROLLUPS).count()
        yield make_gauge(
            "rollup_backlog", "Changes to runs that the sums do not hold yet.", [], {(): backlog}
        )
        yield from _measure_agents(now)
        yield from _measure_tenants(now)
        yield from _measure_logs()


def _measure_agents(now: datetime) -> Iterator[GaugeMetricFamily]:
    agents = [Agent(name=DEFAULT_AGENT), *Agent.objects.exclude(name=DEFAULT_AGENT)]
    health = check_health(agents, None)
    for name, (attribute, description) in AGENT_GAUGES.items():
        values = {(agent,): getattr(one, attribute) for agent, one in health.items()}
        yield make_gauge(name, description, ["agent"], values)
    silences = {(one.name,): (now - one.seen_at).total_seconds() for one in agents if one.seen_at}
    yield make_gauge("agent_silent_seconds", "How long ago a remote agent last called.", ["agent"], silences)
    wrong = {(one.name,): int(health[one.name].has_wrong_version) for one in agents if one.is_remote}
    yield make_gauge("agent_wrong_version", "1 if a remote agent's version bars it.", ["agent"], wrong)
    ready = Node.objects.filter(ready_at__lte=now).order_by().values_list("agent")
    oldest: dict[str, datetime] = dict(ready.annotate(Min("ready_at")))
    waits = {(agent,): (now - oldest.get(agent, now)).total_seconds() for agent in health}
    yield make_gauge("queue_wait_seconds", "How long the oldest queued node has waited.", ["agent"], waits)


def _measure_tenants(now: datetime) -> Iterator[GaugeMetricFamily]:
    slugs = dict(Tenant.objects.values_list("pk", "slug"))

    def fill_zeros(rows: Iterable[Any], kinds: Iterable[str]) -> dict[tuple[str, ...], float]:
        """Fill in zeros, since an alerting rule cannot tell a missing series from a failed scrape."""
        found = {(tenant, kind): count for tenant, kind, count in rows}
        return {(slugs[pk], str(kind)): found.get((pk, kind), 0) for pk, kind in product(slugs, kinds)}

    runs, labels = Run.objects.order_by().values_list("tenant", "status"), ["tenant", "status"]
    active = runs.filter(status__in=ACTIVE).annotate(Count("pk"))
    yield make_gauge("runs_active", "Runs that have not ended.", labels, fill_zeros(active, ACTIVE))
    # With only one end to the range, SQLite would rather walk an index of all runs.
    hour = (now - timedelta(hours=1), now + timedelta(days=1))
    ended = runs.filter(finished_at__range=hour).annotate(Count("pk"))
    yield make_gauge("runs_ended_1h", "Runs that ended in the last hour.", labels, fill_zeros(ended, ENDED))

    day = (to_quarter(now - timedelta(days=1)), to_quarter(now))
    sums = Rollup.objects.filter(quarter__range=day).values_list("tenant").annotate(*map(Sum, FIGURES))
    rows = ((tenant, *pair) for tenant, *totals in sums for pair in zip(FIGURES, totals, strict=True))
    yield make_gauge(
        "rows_24h",
        "Rows of runs that ended in the last day.",
        ["tenant", "outcome"],
        fill_zeros(rows, FIGURES),
    )
    failures = Share.objects.filter(is_failure=True, quarter__range=day).values_list("tenant")
    failed: dict[int, int] = dict(failures.annotate(Count("workflow", distinct=True)))
    values = {(slug,): failed.get(pk, 0) for pk, slug in slugs.items()}
    yield make_gauge(
        "workflows_failed_24h", "Workflows with a failed run in the last day.", ["tenant"], values
    )

    differing = Verification.objects.outstanding().order_by().values_list("workflow__tenant")
    changes = (
        SchemaChange.objects.filter(at__gt=now - timedelta(days=1)).order_by().values_list("run__tenant")
    )
    for name, description, counted in (
        (
            "tables_differing",
            "Tables that differed from their source when they were last verified.",
            differing.filter(workflow__archived_at=None).annotate(Count("identity", distinct=True)),
        ),
        (
            "schema_changes_24h",
            "Schema changes that loads met in the last day.",
            changes.annotate(Count("pk")),
        ),
    ):
        counts: dict[int, int] = dict(counted)
        yield make_gauge(
            name, description, ["tenant"], {(slug,): counts.get(pk, 0) for pk, slug in slugs.items()}
        )


def _measure_logs() -> Iterator[GaugeMetricFamily]:
    """Only those that follow a log have these, since a lag of 0 would claim that the others are current."""
    subscriptions = list(Subscription.objects.defer("source", "sealed_secrets").select_related("workflow"))
    live = [one for one in subscriptions if not (one.retired_at or one.is_stray)]
    slots = [one for one in subscriptions if one.has_slot]
    # Sorted, so that the greatest of each label's values is kept.
    lags = sorted(
        ((one.tenant_slug, str(one.workflow or one.workflow_name)), one.lag_seconds) for one in live
    )
    description = "The greatest lag of a workflow's steps that follow a log."
    yield make_gauge("cdc_lag_seconds", description, ["tenant", "workflow"], dict(lags))
    retained = sorted(((one.tenant_slug,), one.retained or 0) for one in slots)
    description = "The most WAL that one replication slot retained when it was last measured."
    yield make_gauge("cdc_retained_bytes", description, ["tenant"], dict(retained))
    leftovers = Subscription.objects.leftovers().count()
    yield make_gauge(
        "cdc_leftover_slots", "Replication slots that no step needs any more.", [], {(): leftovers}
    )


def make_gauge(
    name: str, description: str, labels: list[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"towpath_{name}", description, labels=labels)
    for key, value in sorted(values.items()):
        family.add_metric(key, value)
    return family
