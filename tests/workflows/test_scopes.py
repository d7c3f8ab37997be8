import pytest

from apps.execution.actions.reset import explain_no_reset
from apps.permissions.members import command_line_member
from apps.workflows.keep_or_reset import Unanswered
from apps.workflows.services import apply_workflow
from tests.support.cast import apply, connect
from tests.support.pages import client_for
from tests.support.running import run_now, work_off
from tests.workflows.test_confirmations import read_hidden
from tests.workflows.test_row_changes import MERGE, write

pytestmark = pytest.mark.django_db(transaction=True)


def scoped(name="orders", **scope):
    return write(to=MERGE | {"scope": scope}).replace("name: orders", f"name: {name}")


def count_by_customer(warehouse):
    return dict(warehouse.query("SELECT customer, count(*) FROM orders GROUP BY 1"))


def test_truncate_counts_and_empties_only_the_scope(acme, globex, shop, warehouse, editor, answered):
    connect(globex, "shop", f"sqlite:///{shop.path}")
    connect(globex, "warehouse", f"sqlite:///{warehouse.path}")
    day = {"day": "{{ run.date }}"}
    for tenant, name, customer in (acme, "orders", "a"), (acme, "more", "b"), (globex, "orders", "c"):
        run_now(apply(tenant, scoped(name, customer=customer, **day)))
    client, url = client_for(editor), "/t/acme/workflows/orders/truncate/"

    shown = client.get(url)
    assert not shown.context["refusal"]
    client.post(url, read_hidden(shown))
    work_off()

    assert ("Only where customer is a." in shown.text, shown.context["targets"][0].rows) == (True, 3)
    assert count_by_customer(warehouse) == {"b": 3, "c": 3}


@pytest.mark.parametrize("theirs", [{"customer": "a"}, {"region": "north"}, {}])
def test_a_workflow_that_may_share_the_scope_still_blocks_it(acme, shop, warehouse, editor, theirs):
    orders = apply(acme, scoped(customer="a"))
    apply(acme, scoped("more", **theirs))

    assert "more also writes" in explain_no_reset(editor, orders, truncate=True)


def test_a_constant_that_becomes_the_scope_is_no_change(acme, shop, warehouse):
    run_now(apply(acme, write(to=MERGE | {"key": ["customer", "id"]}, constants={"customer": "a"})))
    shop.sell(4)

    assert run_now(apply(acme, scoped(customer="a"))).received == 1


@pytest.mark.parametrize(("answer", "loaded"), [("keep", 1), ("reset", 4)])
def test_another_scope_is_another_target(acme, shop, warehouse, answer, loaded):
    run_now(apply(acme, scoped(customer="a")))
    shop.sell(4)
    with pytest.raises(Unanswered, match="`scope`"):
        apply(acme, scoped(customer="b"))

    member = command_line_member(acme)
    run_now(apply_workflow(member=member, source=scoped(customer="b"), watermarks=answer).workflow)

    assert count_by_customer(warehouse) == {"a": 3, "b": loaded}
