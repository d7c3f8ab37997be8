import shutil

import pytest
from click.testing import CliRunner

from apps.connections.models import Allowance, Connection
from apps.core.errors import Refused
from apps.execution.actions.reset import reset_workflow
from apps.ops.cli import connections as commands
from apps.permissions.members import command_line_member, find_member
from apps.permissions.models import AuditEvent
from apps.workflows.connections import add_connection, change_connection, delete_connection
from apps.workflows.keep_or_reset import Unanswered
from tests.support.api import make_client
from tests.support.cast import Warehouse, apply, connect
from tests.support.orders import LOAD_ORDERS, Shop, list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, start, work_off
from tests.workflows.test_confirmations import read_hidden

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def move(acme, orders):
    run_now(orders)

    def move(name, path, answer="", member=None):
        connection, url = Connection.objects.get(name=name), f"sqlite:///{path}"
        member = member or command_line_member(acme)
        change_connection(member=member, connection=connection, url=url, watermarks=answer)

    return move


@pytest.fixture
def other_shop(acme, tmp_path):
    other = Shop(tmp_path / "other.db")
    other.query("CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)")
    other.sell(1, 2, 3, 4)
    Allowance.objects.create(tenant=acme, kind="folder", value=str(tmp_path))
    return other


def load(workflow):
    run = run_now(workflow)
    assert run.status in ("success", "no_work"), run.error
    return run.loaded


@pytest.mark.parametrize(("answer", "loaded"), [("keep", 1), ("reset", 4)])
def test_another_source_is_read_as_answered(move, orders, other_shop, answer, loaded):
    with pytest.raises(Unanswered, match=r"would read sqlite:.*other.db instead of sqlite:.*shop.db"):
        move("shop", other_shop.path)

    move("shop", other_shop.path, answer)

    assert (load(orders), load(orders)) == (loaded, 0)


@pytest.mark.parametrize(
    ("is_copied", "answer", "loaded"),
    [(True, "keep", [1, 2, 3, 4]), (False, "keep", [4]), (False, "reset", [1, 2, 3, 4])],
)
def test_another_target_is_written_as_answered(
    move, orders, shop, warehouse, tmp_path, is_copied, answer, loaded
):
    lake = Warehouse(tmp_path / "lake.db")
    if is_copied:
        shutil.move(warehouse.path, lake.path)
    shop.sell(4)
    with pytest.raises(Unanswered, match="would write to"):
        move("warehouse", lake.path)

    move("warehouse", lake.path, answer)
    load(orders)
    Connection.objects.filter(name="warehouse-former", is_limited=True).delete()

    assert (load(orders), list_loaded(lake), Connection.objects.count()) == (0, loaded, 2)


def test_a_ledger_that_was_left_behind_is_not_taken_up_again(move, orders, shop, warehouse, tmp_path):
    for sale, path in (4, tmp_path / "lake.db"), (5, warehouse.path):
        shop.sell(sale)
        move("warehouse", path, "keep")
        load(orders)

    assert list_loaded(warehouse) == [1, 2, 3, 5]


def test_a_new_item_of_a_loop_does_not_need_the_former_target(acme, move, warehouse, tmp_path):
    looped = LOAD_ORDERS.replace("name: orders", "name: looped").replace("orders, mode", "looped, mode")
    load(apply(acme, looped + "        for_each: [a]"))
    shutil.move(warehouse.path, tmp_path / "lake.db")
    move("warehouse", tmp_path / "lake.db", "keep")
    Connection.objects.filter(name="warehouse-former").delete()

    assert load(apply(acme, looped + "        for_each: [a, b]")) == 3


def test_the_former_address_is_announced_and_only_for_admins(move, editor, tenant_admin, tmp_path):
    Connection.objects.get(name="warehouse").roles.add(editor.role)
    with pytest.raises(Unanswered, match="for admins as the connection warehouse-former"):
        move("warehouse", tmp_path / "lake.db")

    move("warehouse", tmp_path / "lake.db", "keep")

    usable = [
        Connection.objects.restrict(one).filter(name="warehouse-former") for one in (editor, tenant_admin)
    ]
    assert list(map(len, usable)) == [0, 1]
    assert AuditEvent.objects.filter(action="connection.add", subject="warehouse-former").exists()


def test_the_former_address_takes_no_name_that_is_still_in_use(acme, move, tmp_path):
    """Whoever may run a workflow that names a deleted connection would otherwise reach that address."""
    unrelated = connect(acme, "warehouse-former", f"sqlite:///{tmp_path}/unrelated.db")
    apply(acme, "name: other\nsteps: [{id: a, sql: {connection: warehouse-former, run: SELECT 1}}]")
    unrelated.delete()

    for path, name in ("lake.db", "warehouse-former-2"), ("sea.db", "warehouse-former-3"):
        move("warehouse", tmp_path / path, "keep")
        Connection.objects.get(name=name).delete()


def test_keep_says_what_it_needs_of_a_deleted_target(acme, move, orders, shop, warehouse, tmp_path):
    member, lake = command_line_member(acme), Warehouse(tmp_path / "lake.db")
    delete_connection(member=member, connection=Connection.objects.get(name="warehouse"))
    values = {"member": member, "name": "warehouse", "url": f"sqlite:///{lake.path}"}
    with pytest.raises(Unanswered, match="a connection named warehouse-former"):
        add_connection(**values)

    add_connection(**values, watermarks="keep")
    add_connection(member=member, name="warehouse-former", url=f"sqlite:///{warehouse.path}")
    shop.sell(4)

    assert (load(orders), list_loaded(lake)) == (1, [4])


def test_credentials_and_options_are_no_move():
    place = {"scheme": "postgresql", "host": "db", "database": "shop"}
    same = place | {"host": "DB", "port": 5432, "username": "new", "options": {"sslmode": "require"}}
    others = [place | change for change in ({"host": "db2"}, {"port": 6432}, {"database": "shop2"})]

    assert Connection(**same).location == Connection(**place).location
    assert len({Connection(**one).location for one in (place, *others)}) == 4


def test_deleting_and_adding_it_again_is_a_move_too(acme, move, orders, shop, other_shop):
    member = command_line_member(acme)

    def add_again(path, answer=""):
        for connection in Connection.objects.filter(name="shop"):
            delete_connection(member=member, connection=connection)
        add_connection(member=member, name="shop", url=f"sqlite:///{path}", watermarks=answer)

    add_again(shop.path)
    with pytest.raises(Unanswered):
        add_again(other_shop.path)
    add_again(other_shop.path, "reset")

    assert load(orders) == 4


def test_a_removed_step_is_asked_when_it_comes_back(acme, move, other_shop):
    apply(acme, "name: orders\nsteps: [{id: other, sql: {connection: shop, run: SELECT 1}}]")
    move("shop", other_shop.path)

    with pytest.raises(Unanswered, match="finds shop at another address"):
        apply(acme, LOAD_ORDERS)


def test_it_does_not_move_under_a_run_or_a_confirmed_truncate(move, orders, other_shop, editor):
    start(orders)
    with pytest.raises(Refused, match="orders is running"):
        move("shop", other_shop.path, "keep")
    work_off()

    reset_workflow(member=editor, workflow=orders, truncate=True)
    with pytest.raises(Refused, match="is active in warehouse"):
        move("warehouse", other_shop.path, "keep")


def test_nobody_answers_for_a_workflow_that_is_hidden_from_them(acme, move, other_shop, editor):
    editor.role.grants.filter(type="lake").delete()

    with pytest.raises(Refused, match=r"^A workflow keeps a watermark"):
        move("shop", other_shop.path, "reset", member=find_member(editor.user, acme))


@pytest.mark.parametrize("way", ["page", "api", "command"])
def test_every_way_in_asks(move, orders, other_shop, editor, way):
    url = f"sqlite:///{other_shop.path}"
    if way == "page":
        client, page = (
            client_for(editor),
            f"/t/acme/connections/{Connection.objects.get(name='shop').pk}/change/",
        )
        asked = client.post(page, {"url": url})
        assert 'name="watermarks" value="reset"' in asked.text
        client.post(page, read_hidden(asked) | {"url": url, "watermarks": "reset"})
    elif way == "api":
        client, path = make_client(editor), "/api/v1/connections/shop/"
        assert "Set `watermarks`" in client.patch(path, {"url": url}, format="json").json()["detail"]
        client.patch(path, {"url": url, "watermarks": "reset"}, format="json")
    else:
        arguments = ["shop", url, "--tenant", "acme"]
        assert "Add --watermarks keep or reset" in CliRunner().invoke(commands.change, arguments).output
        CliRunner().invoke(commands.change, [*arguments, "--watermarks", "reset"])

    assert load(orders) == 4
