"""The fixed cast: the tenant acme with a member in each built-in role, and globex with the outsider."""

import sqlite3
from contextlib import closing
from textwrap import dedent

import pytest
from django.contrib.auth import authenticate
from django.test import RequestFactory

from apps.connections.services import add_connection
from apps.permissions.members import command_line_member, find_member, set_member
from apps.permissions.provision import create_tenant, create_user
from apps.workflows.services import apply_workflow

PASSWORD = "correct horse battery"
PRICES = "sku,name,price\nA-1,Rope,12.50\nA-2,Windlass,30.00\nA-3,Fender,7.25\n"
LOAD_PRICES = """
    name: prices
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: prices.csv}
          to: {connection: warehouse, table: prices, mode: replace}
"""


def join(tenant, username, role):
    user = create_user(username=username, password=PASSWORD)
    set_member(member=command_line_member(tenant), user=user, role=role)
    return find_member(user, tenant)


def find_by_password(username, password):
    return authenticate(RequestFactory().post("/"), username=username, password=password)


def connect(tenant, name, url):
    return add_connection(member=command_line_member(tenant), name=name, url=url)


def apply(tenant, source):
    return apply_workflow(member=command_line_member(tenant), source=dedent(source).lstrip("\n")).workflow


def reload(instance):
    return type(instance).objects.get(pk=instance.pk)


class Warehouse:
    """A SQLite file that tests look into."""

    def __init__(self, path):
        self.path = path

    def query(self, sql):
        with closing(sqlite3.connect(self.path, timeout=20)) as database, database:
            return database.execute(sql).fetchall()


@pytest.fixture
def acme(db):
    return create_tenant(slug="acme", name="Acme")


@pytest.fixture
def globex(db):
    return create_tenant(slug="globex", name="Globex")


@pytest.fixture
def viewer(acme):
    return join(acme, "viewer", "viewer")


@pytest.fixture
def operator(acme):
    return join(acme, "operator", "operator")


@pytest.fixture
def editor(acme):
    return join(acme, "editor", "editor")


@pytest.fixture
def tenant_admin(acme):
    return join(acme, "tenant-admin", "admin")


@pytest.fixture
def outsider(globex):
    return join(globex, "outsider", "admin")


@pytest.fixture
def site_admin(db):
    """A user, not a member."""
    return create_user(username="site-admin", password=PASSWORD, site_admin=True)


@pytest.fixture
def inbox(acme, tmp_path):
    """The folder behind acme's connection `inbox`."""
    folder = tmp_path / "inbox"
    folder.mkdir()
    connect(acme, "inbox", f"file://{folder}")
    return folder


@pytest.fixture
def warehouse(acme, tmp_path):
    """The database behind acme's connection `warehouse`."""
    path = tmp_path / "warehouse.db"
    connect(acme, "warehouse", f"sqlite:///{path}")
    return Warehouse(path)


@pytest.fixture
def prices(acme, inbox, warehouse):
    """A workflow that loads three rows from the inbox into the warehouse."""
    (inbox / "prices.csv").write_text(PRICES)
    return apply(acme, LOAD_PRICES)
