"""The step kind of docs/extending.md, installed as it is written there."""

import json
import re
import subprocess
import sys

import pytest

from tests.deploy.compose_runner import CHECKOUT
from tests.support.running import read_log

# Kinds are registered as a process starts, so the portal's side runs in a process of its own too.
PORTAL = """
import json, sys
import django
django.setup()
from django.test import Client
from apps.core.errors import Refused
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.schema import make_schema
from apps.permissions.models import Member
from tests.support.cast import apply
from tests.support.running import start, wait_until_ended

member, source = Member.objects.get(), sys.stdin.read()
seen = {"schema": make_schema(), "refusals": []}
for good, bad in ("at_least", "atleast"), ("warehouse", "inbox"):
    try:
        apply(member.tenant, source.replace(good, bad))
    except (DefinitionError, Refused) as error:
        seen["refusals"].append(str(error))
for rows in "4", "3":
    run = wait_until_ended(start(apply(member.tenant, source.replace("3", rows))))
client = Client(SERVER_NAME="localhost")
client.force_login(member.user)
seen["page"] = client.get(f"/t/acme/runs/{run.pk}/?view=hierarchy").text
print(json.dumps(seen))
"""


@pytest.mark.usefixtures("inbox", "viewer")
def test_the_example_is_a_whole_step_kind(portal_command, acme, warehouse, tmp_path):
    section = (CHECKOUT / "docs/extending.md").read_text().partition("## Adding a step kind")[2]
    module, workflow = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    kinds = tmp_path / "kinds"
    kinds.mkdir()
    (kinds / "row_count.py").write_text(module)
    # Other tests share the checkout, so the package gets a second folder in place of a new file.
    (tmp_path / "sitecustomize.py").write_text(
        f"from apps.engine.steps import kinds\nkinds.__path__.append({str(kinds)!r})"
    )
    portal_command.env |= {
        "PYTHONPATH": f"{tmp_path}:{CHECKOUT}",
        "DJANGO_SETTINGS_MODULE": "config.settings",
    }
    warehouse.query("CREATE TABLE prices AS VALUES (1), (2), (3)")
    portal_command.start("worker", "--concurrency", 1).wait_until_ready()

    portal = subprocess.run(
        [sys.executable, "-c", PORTAL], input=workflow, env=portal_command.env, capture_output=True, text=True
    )

    assert portal.returncode == 0, portal.stderr
    seen = json.loads(portal.stdout)
    assert "row_count" in seen["schema"]["$defs"]["Step"]["properties"]
    assert "at_least" in seen["schema"]["$defs"]["RowCountSpec"]["properties"]
    typo, folder = seen["refusals"]
    assert "Did you mean `at_least`?" in typo
    assert "cannot run `row_count` steps. Name a database." in folder
    failed, passed = acme.runs.order_by("pk")
    assert failed.nodes.values_list("status", "error_code").get() == ("failed", "too_few_rows")
    assert passed.nodes.values_list("status", "kind", "outputs").get() == (
        "success",
        "row_count",
        {"rows": 3},
    )
    assert "prices has 3 rows." in read_log(passed)
    assert 'data-icon="tag"' in seen["page"]
