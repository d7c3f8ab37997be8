"""Remote agents and what the command line does in its own process."""

import pytest

from apps.execution.worker.queue import FOREGROUND
from apps.nodes.models import Node
from apps.workflows.agents import save_agent
from tests.agents.caller import pin
from tests.deploy.test_restore import go_back_to, take_backup
from tests.support.cast import apply
from tests.support.running import start
from tests.support.stack import embedded_only
from tests.support.waiting import wait_for


def test_a_foreground_run_waits_for_its_remote_agent_and_says_so(depot, acme, portal_command, warehouse):
    pin(acme)
    command = portal_command.start("run", "tidy", "--tenant", "acme")
    wait_for(lambda: "depot has never contacted the portal. Check that" in command.output)

    claim = depot.claim()
    depot.call(claim, "take_locks", [])
    depot.end(claim)

    assert command.popen.wait(timeout=60) == 0
    assert not warehouse.path.exists()


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [("depot", "trusted", FOREGROUND), ("trusted", "depot", "depot"), ("default", "depot", "depot")],
)
def test_a_nested_workflow_keeps_its_own_agent_in_the_foreground(depot, acme, outer, inner, expected):
    save_agent(name="trusted", tenants=[acme])
    step = "{id: b, sql: {connection: warehouse, run: SELECT 1}}"
    apply(acme, f"name: inner\nagent: {inner}\nsteps: [{{id: group, steps: [{step}]}}]")

    start(apply(acme, f"name: outer\nagent: {outer}\nsteps: [{{id: a, workflow: inner}}]"), foreground=True)

    assert Node.objects.get(kind="sql").agent == expected


@embedded_only
def test_a_token_works_after_a_restore(transactional_db, depot):
    go_back_to(take_backup())

    assert depot.poll().agent == "depot"
