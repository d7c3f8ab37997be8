"""What short commands load, which is what they spend most of their time on."""

import re

from tests.ops.journey import WORKFLOW
from tests.support.cast import apply, connect
from tests.support.stack import embedded_only

SERVERS = {"celery", "gunicorn", "rest_framework", "apps.ui"}
DRIVERS = {"boto3", "duckdb", "pandas.core", "paramiko", "sqlalchemy", "sqlglot"}


def list_modules(command, *arguments):
    command.env["PYTHONPROFILEIMPORTTIME"] = "1"
    return set(re.findall(r"\| +([\w.]+)$", command.run(*arguments).stderr, flags=re.MULTILINE))


@embedded_only
def test_commands_load_only_what_they_use(portal_command, acme, tmp_path):
    (tmp_path / "prices.csv").write_text("sku,cents\nA-2,40\n")
    connect(acme, "inbox", f"file://{tmp_path}")
    connect(acme, "warehouse", f"sqlite:///{tmp_path}/warehouse.db")
    apply(acme, WORKFLOW)

    modules = list_modules(portal_command, "--help")
    assert "click" in modules
    assert (modules & {"django", "pydantic", "pyarrow"}) == set()

    modules = list_modules(portal_command, "run", "prices", "--tenant", "acme")
    assert "pyarrow" in modules
    assert (modules & (DRIVERS | SERVERS)) == set()

    modules = list_modules(portal_command, "tenant", "list")
    assert "django" in modules
    assert (modules & (DRIVERS | SERVERS)) == set()
    assert (modules & {"pyarrow", "apps.engine.definition.step"}) == set()

    modules = list_modules(portal_command, "status", "--tenant", "acme")
    assert (modules & (DRIVERS | SERVERS | {"pyarrow"})) == set()
