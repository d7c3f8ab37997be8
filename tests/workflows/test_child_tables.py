import re
from pathlib import Path

import pytest

from apps.core.errors import Refused
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import verify_table
from tests.support.api import make_client
from tests.support.cast import apply, connect, reload
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.support.shop_api import make_order, serve_shop

HOW_TO = (Path(__file__).parents[2] / "docs/how-to/web-api.md").read_text()


def test_the_how_to_loads_and_undo_and_reset_cover_its_child_table(
    transactional_db, answered, acme, tenant_admin, warehouse
):
    definition, query = (re.search(rf"(?s)```{kind}\n(.*?)```", HOW_TO)[1] for kind in ("yaml", "sql"))
    with serve_shop() as server:
        connect(acme, "api", server.url)
        workflow = apply(acme, definition)
        assert run_now(workflow).status == "success"
        assert warehouse.query(query) == [("Bath", 37.5)]
        written = workflow.table_uses.filter(is_copy=True).values_list("name", flat=True)
        assert len([name for name in written if name.endswith("orders_items")]) == 1

        server.orders[0] = make_order(1) | {"updated_at": "2024-03-09T09:00:00Z", "customer": None}
        second = run_now(workflow)
        assert (second.status, set(warehouse.query(query))) == ("success", {("Bath", 12.5)})

    client = client_for(tenant_admin)
    for name, counts in (("orders", (0, 1, 0)), ("orders_items", (0, 0, 2))):
        identity = workflow.table_uses.get(name__endswith=name).identity
        rows = make_client(tenant_admin).get(f"/api/v1/tables/{identity}/loads/").json()["results"][0]["rows"]
        assert (rows["inserted"], rows["updated"], rows["deleted"]) == counts
        page = client.get(f"/t/acme/tables/{identity}/").text
        assert re.findall(r">\s*(\d+)\s*</td>", page)[:3] == [*map(str, counts)]
        with pytest.raises(Refused, match="reads files or a web service"):
            verify_table(member=tenant_admin, identity=identity)

    undo_run(member=tenant_admin, run=second)
    work_off()
    assert warehouse.query(query) == [("Bath", 37.5)]

    reset = reset_workflow(member=tenant_admin, workflow=workflow, truncate=True, table="orders_items")
    work_off()
    tables = ("orders", "orders_items", "orders_refunds")
    assert reload(reset).status == "success"
    assert [len(warehouse.query(f"SELECT * FROM {name}")) for name in tables] == [0, 0, 3]
