from pathlib import Path
from urllib.parse import quote

from django.conf import settings
from django.db import transaction

from apps.connections.services import add_connection
from apps.execution.foreground import run_in_foreground
from apps.execution.starting import start_run
from apps.permissions.members import command_line_member
from apps.permissions.provisioning import create_tenant
from apps.portal.demo.logins import Login, create_logins, read_logins
from apps.portal.demo.shop import Shop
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
    for day in range(3):
        for tenant, shop in shops.items():
            shop.trade(orders=shop.random.randint(80, 400))
            shop.count_stock(typo=tenant == chandlery and day == 2)
            shop.send_deliveries(day)
            _run(tenant, "orders", "stock", "deliveries", "revenue")
    return read_logins()


def _open_shop(tenant: Tenant, *, orders: int) -> Shop:
    member = command_line_member(tenant)
    shop = Shop(settings.TOWPATH_HOME / "demo" / tenant.slug)
    shop.open(orders=orders)
    for name, path in {"shop": shop.database, "warehouse": shop.warehouse}.items():
        add_connection(member=member, name=name, url=f"sqlite:///{quote(str(path))}")
    add_connection(member=member, name="inbox", url=shop.inbox.as_uri())
    for path in sorted(WORKFLOWS.glob("*.yaml")):
        apply_workflow(member=member, source=path.read_text(), source_module=f"demo/{path.name}")
    return shop


def _run(tenant: Tenant, *names: str) -> None:
    for name in names:
        workflow = tenant.workflows.get(name=name)
        run_in_foreground(start_run(member=command_line_member(tenant), workflow=workflow, foreground=True))
