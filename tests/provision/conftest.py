from pathlib import Path
from textwrap import dedent

import pytest
from click.testing import CliRunner
from django.apps import apps

from apps.connections.endpoints import load_endpoints
from apps.execution.models import SiteState
from apps.ops.cli import main
from apps.tenants.models import Tenant

SECRET = "s3cret-Tiller"
# Nothing connects to it.
SHOP = "postgresql://etl@127.0.0.1:1/shop"
ACME = f"""
    tenants:
      acme:
        name: Acme
        time_zone: Europe/Paris
        members: {{ada: admin}}
        connections:
          shop: {{url: "{SHOP}", password_env: SHOP_PASSWORD}}
"""
ASK = "name: ask\nsteps: [{id: a, sql: {connection: shop, run: SELECT 1}}]\n"


def dump_site():
    models = set(apps.get_models(include_auto_created=True)) - {SiteState}  # Every command advances it.
    return {model: list(model._base_manager.order_by("pk").values()) for model in models}


def read_secrets(slug, name):
    return load_endpoints(Tenant.objects.get(slug=slug).pk, [name])[name].secrets


@pytest.fixture
def mails(settings, mailoutbox):
    settings.TOWPATH_MAIL, settings.TOWPATH_URL = {"EMAIL_PORT": 1}, "http://testserver"
    return mailoutbox


@pytest.fixture
def provision(db, tmp_path, monkeypatch):
    """Run the command on a text, and return all that it prints. That never holds the secret."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHOP_PASSWORD", SECRET)

    def call(text, *options, expect=0):
        Path("site.yaml").write_bytes(text if isinstance(text, bytes) else dedent(text).lstrip("\n").encode())
        result = CliRunner().invoke(main, ["provision", "site.yaml", *options], catch_exceptions=False)
        assert result.exit_code == expect, result.output
        assert "Tiller" not in result.output
        return result.output

    return call
