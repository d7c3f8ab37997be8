import json

import psycopg
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from tests.support.cast import apply, connect
from tests.support.running import list_statuses, start

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(("writes", "budget"), [([], 20), (["t"], 27)])
def test_a_sql_node_makes_few_statements(acme, postgres_url, writes, budget):
    """From its claim to the creation of its successor. Its heartbeat has a connection of its own."""
    connect(acme, "db", postgres_url)
    with psycopg.connect(postgres_url) as target:
        target.execute("CREATE TABLE t (n int)")
    sql = {"connection": "db", "run": "SELECT 1", "writes": writes}
    run = start(apply(acme, json.dumps({"name": "chain", "steps": [{"id": id, "sql": sql} for id in "abc"]})))
    work_on(claim_node("default"))

    with CaptureQueriesContext(connection) as captured:
        work_on(claim_node("default"))

    statements = [one["sql"] for one in captured if one["sql"].split()[0] not in ("BEGIN", "COMMIT")]
    assert list_statuses(run) == {"a": "success", "b": "success", "c": "queued"}
    assert len(statements) <= budget, "\n".join(one[:100] for one in statements)
