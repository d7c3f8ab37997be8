import hashlib

import pytest
import yaml

from apps.core.errors import Refused
from apps.engine.definition.parser import load_definition
from apps.execution.actions.reset import reset_workflow
from apps.execution.actions.restart.service import restart_run
from apps.permissions.members import command_line_member
from apps.workflows.copy_changes import compare_copies
from apps.workflows.keep_or_reset import Unanswered
from apps.workflows.models import Version
from apps.workflows.services import apply_workflow
from tests.support.api import make_client
from tests.support.orders import list_loaded
from tests.support.pages import client_for
from tests.support.running import run_now, start, work_off
from tests.workflows.test_confirmations import read_hidden

FROM = {"connection": "shop", "table": "orders"}
FILES = {"connection": "inbox", "path": "*.csv"}
APPEND = {"connection": "warehouse", "table": "orders", "mode": "append"}
MERGE = APPEND | {"mode": "merge", "key": ["id"]}
HASHED = {"compute": {"item": "sha256(item)"}}
DELETIONS = {"table": "gone", "column": "at"}
loading = pytest.mark.django_db(transaction=True)


def write(parameters=None, step=None, **options):
    copy = {"from": FROM, "to": MERGE, "incremental": {"column": "id"}} | options
    steps = [{"id": "load", "copy": copy} | (step or {})]
    return yaml.safe_dump({"name": "orders", "parameters": parameters or {}, "steps": steps})


def compare(old, new):
    change = compare_copies(load_definition(write(**old)), "load", load_definition(write(**new)), "load")
    return " ".join([*change.keys, change.cursor]).strip()


@pytest.fixture
def save(acme, shop, warehouse):
    member = command_line_member(acme)
    return lambda text, answer="": apply_workflow(member=member, source=text, watermarks=answer).workflow


def salted(salt, **more):
    return {"compute": {"a": "item || :salt"}, "parameters": {"salt": {"default": salt, **more}}}


def looped(*items):
    return {"constants": {"a": "{{ item.rate }}"}, "step": {"for_each": list(items)}}


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ({}, HASHED, "`compute`"),
        ({"compute": {"a": "item || ' '"}}, {"compute": {"a": "item || '  '"}}, "`compute`"),
        ({}, {"cast": {"id": "text"}}, "`cast`"),
        ({}, {"rename": {"item": "thing"}}, "`rename`"),
        ({"constants": {"a": "1"}}, {"constants": {"a": "2"}}, "`constants`"),
        ({}, {"columns": ["id"]}, "`columns`"),
        ({"exclude": ["item"]}, {}, "`exclude`"),
        ({}, {"where": "id > 1"}, "`where`"),
        ({}, {"to": MERGE | {"key": ["item"]}}, "`key`"),
        ({}, {"to": MERGE | {"mode": "append"}}, "`mode`"),
        ({"from": FILES}, {"from": FILES | {"date_order": "dmy"}}, "`date_order`"),
        ({"from": FILES}, {"from": FILES | {"http": {"next": "more"}}}, "`http`"),
        (salted("a"), salted("b"), "the parameter `salt`"),
        (
            {"where": "id > :n", "step": {"with": {"n": 1}}},
            {"where": "id > :n", "step": {"with": {"n": 0}}},
            "`with`",
        ),
        (looped({"id": 1, "rate": 2}), looped({"id": 1, "rate": 3}), "the loop's `item`"),
        ({}, {"incremental": {"column": "at"}}, "reads new rows by `at` instead of new rows by `id`"),
        ({"from": FILES}, {"from": FILES, "incremental": {"files": True}}, "reads new files instead"),
        ({}, {"incremental": {"column": "id", "deletions": DELETIONS}}, "follows deletions"),
    ],
)
def test_what_decides_the_rows_is_named(old, new, named):
    assert named in compare(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, {"max_error_percent": 5, "diagnostics": False, "step": {"retries": 2}}),
        ({}, {"incremental": {"column": "ID", "lookback": 5, "drained": True}}),
        ({}, {"to": MERGE | {"new_columns": "add"}, "rename": {}}),
        ({"where": "id > 1", "exclude": ["a", "b"]}, {"where": "id  >\n1\n", "exclude": ["b", "a"]}),
        ({"from": FILES}, {"from": FILES | {"wait_for": "2h", "header_rows": 1}}),
        ({"parameters": {"unused": 1}}, {"parameters": {"unused": 2}}),
        (salted("a", own_watermark=True), salted("b", own_watermark=True)),
        (looped({"id": 1, "rate": 2}), looped({"id": 1, "rate": 2}, {"id": 2, "rate": 3})),
    ],
)
def test_what_changes_no_row_is_no_change(old, new):
    assert compare(old, new) == ""


@loading
@pytest.mark.parametrize(("answer", "in_clear"), [("keep", 3), ("reset", 0)])
def test_a_merge_rewrites_earlier_rows_only_after_a_reset(save, shop, warehouse, answer, in_clear):
    run_now(save(write()))
    shop.sell(4)
    with pytest.raises(Unanswered, match="differs in `compute`"):
        save(write(**HASHED))

    run_now(save(write(**HASHED), answer))

    items = [f"item {number}" for number in range(1, 5)]
    hashed = [hashlib.sha256(item.encode()).hexdigest() for item in items]
    found = [item for (item,) in warehouse.query("SELECT item FROM orders ORDER BY id")]
    assert found == items[:in_clear] + hashed[in_clear:]


@loading
@pytest.mark.parametrize("hiding", [HASHED, {"exclude": ["item"]}, {"columns": ["id"]}])
def test_the_question_names_every_place_where_hidden_values_stay(save, warehouse, editor, hiding):
    warehouse.query("CREATE TABLE orders (id INTEGER PRIMARY KEY CHECK (id < 3), item TEXT)")
    before, after = (write(max_error_percent=50, **more) + "undo: 2" for more in ({}, hiding))
    run_now(save(before))
    with pytest.raises(
        Unanswered, match=r"Truncate and Reset.*what Undo keeps.*the rejected rows of earlier"
    ):
        save(after)

    workflow = save(after, "reset")
    run_now(workflow)
    reset_workflow(member=editor, workflow=workflow, truncate=True)
    work_off()
    run_now(workflow)

    tables = warehouse.query("SELECT name FROM sqlite_master WHERE type = 'table'")
    assert "'item " not in str([warehouse.query(f"SELECT * FROM {name}") for (name,) in tables])


@loading
@pytest.mark.parametrize("changed_files", ["new_rows", "load"])
def test_an_append_that_knows_rows_by_their_values_is_told_that_keep_may_repeat_some(
    save, inbox, changed_files
):
    (inbox / "a.csv").write_text("id,item\n1,none\n")
    options = {"to": APPEND, "incremental": {"files": True, "changed_files": changed_files}}
    run_now(save(write(**options, **{"from": FILES})))

    with pytest.raises(Unanswered) as asked:
        save(write(**options, **{"from": FILES | {"null_values": ["none"]}}))

    assert ("Keep appends once more" in str(asked.value)) == (changed_files == "new_rows")


@loading
def test_an_append_is_told_how_to_avoid_repeats_and_that_works(save, warehouse, editor):
    run_now(save(write(to=APPEND)))
    with pytest.raises(Unanswered, match=r"would be repeated.* choose keep, and then use Truncate and Reset"):
        save(write(to=APPEND, **HASHED))

    workflow = save(write(to=APPEND, **HASHED), "keep")
    reset_workflow(member=editor, workflow=workflow, truncate=True)
    work_off()
    run_now(workflow)

    assert warehouse.query("SELECT count(*), sum(item LIKE 'item%') FROM orders") == [(3, 0)]


@loading
@pytest.mark.parametrize("first", ["id", "empty"])
def test_another_cursor_can_only_reset(save, shop, first):
    shop.query("ALTER TABLE orders ADD empty INTEGER")
    shop.query("ALTER TABLE orders ADD at TEXT DEFAULT '2024-01-01'")
    run_now(save(write(incremental={"column": first})))
    by_time = write(incremental={"column": "at"})

    for answer in "", "keep":
        with pytest.raises(Unanswered, match=r"cannot keep its place.*Set `watermarks` to reset\."):
            save(by_time, answer)

    run = run_now(save(by_time, "reset"))
    assert (run.status, run.received) == ("success", 3)


@loading
@pytest.mark.parametrize("cursors", [(None, {"column": "id"}), ({"column": "id"}, None)])
def test_an_append_that_gains_or_loses_its_cursor_is_asked(save, warehouse, editor, cursors):
    before, after = (write(to=APPEND, incremental=cursor) for cursor in cursors)
    workflow = save(before)
    run_now(workflow)
    with pytest.raises(Unanswered, match="Truncate and Reset before you save"):
        save(after, "keep")

    reset_workflow(member=editor, workflow=workflow, truncate=True)
    work_off()
    run_now(save(after))

    assert list_loaded(warehouse) == [1, 2, 3]


@loading
def test_a_step_with_nothing_to_keep_is_not_asked(save):
    save(write())
    run_now(save(write(**HASHED)))
    run_now(save(write(incremental=None)))

    assert run_now(save(write(cast={"item": "text"}))).status == "success"


@loading
def test_bindings_of_the_first_release_prompt_only_for_real_changes(save):
    run_now(save(write(**HASHED)))
    route = {"name": "load", "source": ["shop", "orders", None, None, None, None], "split": []}
    route |= {"target": ["warehouse", "orders", None], "turns": [], "is_removed": False}
    Version.objects.update(routes={"load": route})

    with pytest.raises(Unanswered):
        save(write())
    assert run_now(save(write(**HASHED, max_error_percent=1))).received == 0


@loading
def test_a_step_that_comes_back_changed_is_asked(save):
    run_now(save(write()))
    save("name: orders\nsteps: [{id: other, sql: {connection: shop, run: SELECT 1}}]")

    with pytest.raises(Unanswered, match="`compute`"):
        save(write(**HASHED))
    assert run_now(save(write())).received == 0


@loading
def test_an_older_version_cannot_go_on_loading_unmasked_values(save, shop, editor):
    workflow = save(write())
    run_now(workflow)
    shop.query("ALTER TABLE orders RENAME TO sold")
    failed = start(workflow)
    with pytest.raises(Refused, match="while orders is running"):
        save(write(**HASHED), "keep")
    work_off()
    save(write(**HASHED), "keep")

    with pytest.raises(Refused, match="Use the newest version"):
        restart_run(member=editor, run=failed)


@loading
def test_the_editor_takes_an_answer_only_for_the_question_that_it_showed(save, editor):
    run_now(save(write()))
    client, url = client_for(editor), "/t/acme/workflows/orders/edit/"
    asked = client.post(url, {"source": write(**HASHED), "base_version": 1})
    more = {"source": write(**HASHED, where="id > 1"), "watermarks": "keep"}

    again = client.post(url, read_hidden(asked) | more)

    assert "where" in again.context["question"].changes[0]
    assert client.post(url, read_hidden(again) | more).status_code == 302


@loading
def test_the_api_asks_too(save, editor):
    run_now(save(write()))
    body = {"definition": write(**HASHED), "base_version": 1}
    client = make_client(editor)

    asked = client.post("/api/v1/workflows/", body, format="json")

    assert (asked.status_code, "keep or reset" in asked.json()["detail"]) == (409, True)
    assert client.post("/api/v1/workflows/", body | {"watermarks": "reset"}, format="json").status_code == 200


@loading
def test_keep_repeats_no_row_that_a_new_query_alters(save, shop, warehouse):
    queries = [
        {"connection": "shop", "query": f"SELECT id, {v} AS item FROM orders"} for v in ("item", "'x'")
    ]
    run_now(save(write(to=APPEND, **{"from": queries[0]})))
    shop.sell(4)
    save(write(to=APPEND, **{"from": queries[1]}), "keep")

    run_now(save(write(to=APPEND, max_error_percent=1, **{"from": queries[1]})))

    assert warehouse.query("SELECT id FROM orders ORDER BY id") == [(1,), (2,), (3,), (4,)]


@loading
def test_keep_repeats_no_row_that_a_new_file_option_alters(save, inbox, warehouse):
    (inbox / "a.csv").write_text("id,item\n1,none\n5000,none\n")
    run_now(save(write(to=APPEND, **{"from": FILES})))
    (inbox / "b.csv").write_text("id,item\n5001,none\n")

    run_now(save(write(to=APPEND, **{"from": FILES | {"null_values": ["none"]}}), "keep"))

    assert warehouse.query("SELECT id FROM orders ORDER BY id") == [(1,), (5000,), (5001,)]
