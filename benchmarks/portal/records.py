"""The rest of what grows with a site, beside its runs. Import it after Django is set up."""

from django.db import connection, transaction
from django.db.models import F
from django.utils import timezone

from apps.alerts.models import Channel, Delivery, Incident
from apps.execution.models import TableLoad
from apps.nodes.models import Node
from apps.nodes.nested_workflows import NESTED_ERROR, NESTED_FAILED
from apps.permissions.models import AuditEvent
from apps.runs.models import Run
from apps.tenants.models import Tenant
from apps.workflows.models import TableUse, Version, Workflow
from benchmarks.portal import history
from benchmarks.portal.history import insert_rows

WORKFLOWS, TABLES = 2_000, 5_000  # of the big tenant


def generate(runs: int) -> None:
    """Fill an empty site with runs, and with the tables, alerts and audit trail that go with them."""
    history.generate(runs)
    with transaction.atomic(), history.without_indexes(TableLoad, AuditEvent, Incident, Delivery):
        _add_workflows()
        _add_tables()
        _add_rare_errors(runs)
        _add_alerts()
        _add_audit_trail()
    history.analyse()


def _add_workflows() -> None:
    tenant = Tenant.objects.get(slug=history.BIG_TENANT)
    workflows = Workflow.objects.bulk_create(
        Workflow(tenant=tenant, name=f"feed-{number}", type_id="lake", description="Loads a customer's feed")
        for number in range(history.WORKFLOWS, WORKFLOWS)
    )
    versions = Version.objects.bulk_create(
        Version(workflow=one, number=1, source=history.SOURCE.format(one.name)) for one in workflows
    )
    for version in versions:
        version.workflow.version = version
    Workflow.objects.bulk_update(workflows, ["version"], batch_size=500)


def _add_tables() -> None:
    """Each table has a writer and a reader. Each of the big tenant's runs has loaded one."""
    workflows = list(Workflow.objects.filter(tenant__slug=history.BIG_TENANT).order_by("pk"))
    TableUse.objects.bulk_create(
        TableUse(
            workflow=(workflow := workflows[(number + is_read) % len(workflows)]),
            version_id=workflow.version_id,
            identity=f"{number:064x}",
            name=f"warehouse: public.table_{number:04}",
            is_copy=True,
            is_read=is_read,
            used_at=timezone.now(),
        )
        for number in range(TABLES)
        for is_read in (False, True)
    )
    insert_rows(
        TableLoad,
        "nodes_node n JOIN workflows_tableuse u ON u.version_id = n.version_id"
        f" WHERE step = 'load' AND NOT is_read AND identity < '{WORKFLOWS:064x}'",
        node="n.id",
        identity="identity",
    )


def _add_rare_errors(runs: int) -> None:
    """Add an outage long ago, some errors in Russian, and the deadlocks of nested workflows."""
    failed = Run.objects.alias(n=F("id") % 100).filter(status="failed")
    failed.filter(pk__range=(runs // 5, runs // 3)).update(error="No space left on the device.")
    failed.filter(n__in=range(1, 11)).update(error="Превышено время ожидания блокировки.")
    nested = list(failed.filter(n=0).values_list("pk", flat=True))
    Run.objects.filter(pk__in=nested).update(error_code=NESTED_FAILED, error=NESTED_ERROR, error_step="call")
    inner = Node.objects.filter(run__in=nested, step="load")
    inner.update(path="call/load", nested_types="warehouse ", error="A deadlock was detected.")


def _add_alerts() -> None:
    """Each run that went badly has an incident, which was sent to its tenant's channel and to the site's."""
    insert_rows(
        Incident,
        "runs_run WHERE status IN ('failed', 'error', 'warning') ORDER BY id",
        **{name: f"{name}_id" for name in ("tenant", "workflow", "type")},
        run="id",
        kind="CASE WHEN status = 'warning' THEN 'check_warning' ELSE 'failed' END",
        reason="'Run ' || id || ' ended as ' || status || '.'",
        opened_at="finished_at",
        closed_at="finished_at",
        recovery="'A later run succeeded.'",
        is_announced="true",
        has_news="false",
    )
    newest = Incident.objects.order_by("-pk").values_list("workflow", "pk")[:100]
    Incident.objects.filter(pk__in=dict(newest).values()).update(closed_at=None, recovery="")
    owners = [None, *Tenant.objects.all()]
    Channel.objects.bulk_create(Channel(tenant=one, name="on-call", medium="email") for one in owners)
    insert_rows(
        Delivery,
        "alerts_incident i JOIN alerts_channel c ON coalesce(c.tenant_id, i.tenant_id) = i.tenant_id"
        " ORDER BY i.id",
        channel="c.id",
        subject="reason",
        state="CASE WHEN i.id % 500 = 0 THEN 'failed' ELSE 'sent' END",
        attempts="1",
        created_at="opened_at",
    )


def _add_audit_trail() -> None:
    """There is an entry for every second run."""
    json = "jsonb" if connection.vendor == "postgresql" else "text"
    insert_rows(
        AuditEvent,
        "runs_run WHERE id % 2 = 0 ORDER BY id",
        tenant="tenant_id",
        at="queued_at",
        actor="started_by",
        channel="CASE WHEN runs_run.trigger = 'browser' THEN 'browser' ELSE 'api' END",
        action="CASE WHEN restarts > 0 THEN 'run.restart' WHEN note > '' THEN 'run.note'"
        " ELSE 'run.start' END",
        subject="workflow_name || ' #' || id",
        details=f"""CAST('{{"scope": "' || scope || '"}}' AS {json})""",
    )
