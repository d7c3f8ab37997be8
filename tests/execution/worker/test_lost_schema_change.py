import pytest

from apps.engine.definition.alter import AlterSpec
from apps.execution.actions.alter_table import alter_table
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.recovery import recover_lost_nodes
from apps.nodes.models import Node
from apps.permissions.members import command_line_member
from apps.runs.status import OUTCOME_UNKNOWN
from tests.execution.worker.test_claims import expire_leases
from tests.support.cast import reload
from tests.support.running import start, work_off

pytestmark = pytest.mark.django_db(transaction=True)


def test_a_change_that_may_have_committed_by_itself_is_not_called_harmless(acme, prices, warehouse):
    start(prices)
    work_off()
    change = AlterSpec(connection="warehouse", table="prices", operation="add", column="note", type="text")
    run = alter_table(member=command_line_member(acme), workflow=prices, change=change, when_free=True)
    node = claim_node("default")
    # As a worker leaves it that dies during ALTER TABLE on MySQL.
    Node.objects.filter(pk=node.pk).update(has_begun=True)
    warehouse.query(f"INSERT INTO towpath_ledger (claim, outcome) VALUES ('{node.claim}', 'open')")

    expire_leases()
    recover_lost_nodes("default")

    assert reload(run).error_code == OUTCOME_UNKNOWN
