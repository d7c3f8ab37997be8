import pytest

from tests.support.api import make_site_client
from tests.support.cast import connect
from tests.support.pages import add_workflow


@pytest.fixture
def client(site_admin):
    return make_site_client(site_admin)


@pytest.fixture
def both(acme, globex, tmp_path):
    """A workflow named orders in acme, and one in globex."""
    for tenant in acme, globex:
        connect(tenant, "warehouse", f"sqlite:///{tmp_path}/{tenant.slug}.db")
    return [add_workflow(tenant, "orders") for tenant in (acme, globex)]
