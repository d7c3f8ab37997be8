"""How quickly Ctrl-K and the lists' searches answer with a million runs, 2,000 workflows and 5,000 tables."""

from benchmarks.big_site import make_parser, open_big_site, sign_in, time_pages
from benchmarks.harness import print_table
from benchmarks.lists import DAY

WORKFLOWS, TABLES = 2_000, 5_000
TEXTS = (
    *("o", "ord", "orders-05", "stock failed", "70000", "ticket-7000", "timed out", "finance"),
    *("table_4999", "nowhere", "Zürich", "deadlock", "orders zq", "ошибка", str(DAY)),
)
LISTS = (
    *("runs/?q=nowhere", "runs/?q=deadlock", "runs/?q=Zürich", "workflows/?q=timed out"),
    *("workflows/?q=failing", "tables/?q=feed-1999"),
)


def generate(runs: int) -> None:
    """Add workflows and tables to the big tenant. One failure in 100 is a nested workflow's deadlock."""
    from django.db import connection
    from django.db.models import F
    from django.utils import timezone

    from apps.nodes.models import Node
    from apps.nodes.nested_workflows import NESTED_ERROR, NESTED_FAILED
    from apps.runs.models import Run
    from apps.tenants.models import Tenant
    from apps.workflows.models import TableUse, Version, Workflow
    from benchmarks import history

    history.generate(runs)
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
    TableUse.objects.bulk_create(
        TableUse(
            workflow=(version := versions[(number + is_read) % len(versions)]).workflow,
            version=version,
            identity=f"{number:064x}",
            name=f"warehouse: public.table_{number}",
            is_copy=True,
            is_read=is_read,
            used_at=timezone.now(),
        )
        for number in range(TABLES)
        for is_read in (False, True)
    )
    nested = list(
        Run.objects.alias(n=F("id") % 100).filter(status="failed", n=0).values_list("pk", flat=True)
    )
    Run.objects.filter(pk__in=nested).update(error_code=NESTED_FAILED, error=NESTED_ERROR, error_step="call")
    inner = Node.objects.filter(run__in=nested, step="load")
    inner.update(path="call/load", nested_types="warehouse ", error="A deadlock was detected.")
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")


def main() -> None:
    options = make_parser(__doc__).parse_args()
    with open_big_site(options, generate=generate) as server:
        from benchmarks.history import ANALYST, BIG_TENANT, SITE_ADMIN

        analyst, admin, home = sign_in(server, ANALYST), sign_in(server, SITE_ADMIN), f"/t/{BIG_TENANT}/"
        cases = [(f"tenant: {text}", analyst, f"{home}search/?q={text}") for text in TEXTS]
        cases += [(f"console: {text}", admin, f"/admin/search/?q={text}") for text in TEXTS]
        cases += [(route, analyst, home + route) for route in LISTS]
        rows = time_pages(cases, options.repeats)
    print_table(["search", "median, ms", "p95, ms"], rows)


if __name__ == "__main__":
    main()
