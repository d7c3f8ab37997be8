from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

from django.conf import settings
from django.db import transaction

from apps.connections.services import add_connection
from apps.execution.actions.start import start_run
from apps.execution.actions.stop import stop_run
from apps.execution.actions.verify import start_verify
from apps.execution.worker.foreground import run_in_foreground
from apps.permissions.members import command_line_member
from apps.permissions.provision import create_tenant
from apps.portal.demo.backdate import backdate
from apps.portal.demo.dbt_run import report_dbt_run
from apps.portal.demo.logins import Login, create_logins, read_logins
from apps.portal.demo.marinas import open_marinas
from apps.portal.demo.shop import Shop
from apps.runs.models import Run
from apps.runs.status import Status
from apps.tenants.models import Tenant
from apps.workflows.services import apply_workflow

WORKFLOWS = Path(__file__).parent / "workflows"


def install() -> list[Login]:
    """Set the demo up, unless that has been done, and return its logins."""
    if logins := read_logins():
        return logins
    with transaction.atomic():
        chandlery = create_tenant(slug="chandlery", name="Canal Chandlery", time_zone="Europe/London")
        boatyard = create_tenant(slug="boatyard", name="Lakeside Boatyard", time_zone="America/Chicago")
        shops = {
            chandlery: _open_shop(chandlery, orders=20_000),
            boatyard: _open_shop(boatyard, orders=3_000),
        }
        create_logins()
    age = timedelta(hours=37)
    for day in range(3):
        for tenant, shop in shops.items():
            shop.trade(orders=shop.random.randint(1_500, 4_500))
            shop.count_stock(typo=tenant == chandlery and day == 2)
            shop.send_deliveries(day)
            shop.take_bookings()
            if day == 2:
                shop.migrate()
        for name in ("orders", "stock", "deliveries", "revenue", "mirror"):
            age -= timedelta(hours=2, minutes=24)
            for tenant in shops:
                backdate(_run(tenant, name), age)
    shops[boatyard].edit_replica()
    for tenant in shops:
        member, mirror = command_line_member(tenant), tenant.workflows.get(name="mirror")
        run_in_foreground(start_verify(member=member, workflow=mirror, foreground=True))
    report_dbt_run(chandlery)
    _run_nightly(chandlery, shops[chandlery])
    shops[boatyard].send_rates()
    _run(chandlery, "forecast", on_progress=_stop)
    _run(chandlery, "forecast-by-hand")
    open_marinas()
    return read_logins()


def _open_shop(tenant: Tenant, *, orders: int) -> Shop:
    member = command_line_member(tenant)
    shop = Shop(settings.TOWPATH_HOME / "demo" / tenant.slug)
    shop.open(orders=orders)
    databases = {
        "shop": shop.database,
        "warehouse": shop.warehouse,
        "planning": shop.planning,
        "replica": shop.replica,
    }
    for name, path in databases.items():
        add_connection(member=member, name=name, url=f"sqlite:///{quote(str(path))}")
    add_connection(member=member, name="inbox", url=shop.inbox.as_uri())
    # A workflow must be there before the one that calls it.
    for path in sorted(WORKFLOWS.glob("*.yaml"), key=lambda path: (path.stem == "nightly", path)):
        apply_workflow(member=member, source=path.read_text(), source_module=f"demo/{path.name}")
    return shop


def _run_nightly(tenant: Tenant, shop: Shop) -> None:
    """Deliver the bank's file only after the first attempt to read it, to cause a real retry."""

    def send_late(run: Run) -> None:
        if not (shop.inbox / "rates.csv").exists() and run.nodes.filter(status=Status.FAILED).exists():
            shop.send_rates()

    _run(tenant, "nightly", on_progress=send_late)


def _stop(run: Run) -> None:
    if run.status == Status.RUNNING:
        stop_run(member=command_line_member(run.tenant), run=run)


def _run(tenant: Tenant, name: str, *, on_progress: Callable[[Run], None] = lambda run: None) -> Run:
    workflow = tenant.workflows.get(name=name)
    run = start_run(member=command_line_member(tenant), workflow=workflow, foreground=True)
    return run_in_foreground(run, on_progress=on_progress)
