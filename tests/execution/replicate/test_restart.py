from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest
from django.utils import timezone

from apps.core.errors import Refused
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.stop import stop_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.execution.worker.recovery import recover_lost_nodes, sweep_leases
from apps.execution.worker.table_locks import take_locks
from apps.locks.models import Lock
from apps.nodes.models import Node
from tests.execution.replicate.conftest import MIRROR
from tests.support.cast import apply, reload
from tests.support.pages import client_for
from tests.support.running import Died, list_statuses, run_now, run_step, start, work_off

BAD_EMAIL = "          tables: {customers: {cast: {email: integer}}}\n"


def restart(member, run, **options):
    restart_run(member=member, run=run, **options)
    work_off()
    return reload(run)


def count_attempts(run):
    return dict(run.nodes.filter(is_current=True, kind="copy").values_list("label", "attempt"))


def test_the_error_names_the_failed_tables_and_restart_runs_only_those(acme, shop, warehouse, operator):
    shop.query("CREATE TABLE notes (id integer PRIMARY KEY, total text)")
    shop.query("INSERT INTO notes VALUES (1, 'none')")
    casts = "          tables: {customers: {cast: {email: integer}}, notes: {cast: {total: integer}}}\n"
    run = run_now(apply(acme, MIRROR + casts))
    assert (run.status, run.error_step, run.loaded) == ("failed", "shop[customers]", 3)
    assert run.error.startswith("2 of 3 tables failed: customers, notes. customers: ")
    dialog = client_for(operator).get(f"/t/acme/runs/{run.pk}/restart/").context["preview"]
    assert ([node.path for node in dialog.nodes], dialog.warnings) == (["shop[customers]", "shop[notes]"], [])
    shop.query("UPDATE customers SET email = '1'")
    shop.query("UPDATE notes SET total = '0'")

    run = restart(operator, run)

    assert (run.status, run.loaded, run.nodes.get(kind="loop").loaded) == ("success", 6, 6)
    assert count_attempts(run) == {"orders": 1, "customers": 2, "notes": 2}


def test_the_newest_version_applies_to_every_table_that_it_changes(acme, shop, warehouse, operator):
    shop.query("CREATE TABLE same AS SELECT * FROM orders")
    run = run_now(apply(acme, MIRROR + BAD_EMAIL))
    newest = MIRROR.replace("connection: shop", "connection: shop, except: [customers]")
    apply(acme, newest + "          tables: {orders: {where: id < 3, mask: {total: null}}}\n")
    with pytest.raises(Refused, match="Use the newest version"):
        restart(operator, run)

    run = restart(operator, run, newest=True)

    assert (run.status, list_statuses(run)["shop[customers]"]) == ("warning", "skipped")
    assert "total is newly masked" in run.warning
    assert count_attempts(run) == {"customers": 2, "orders": 2, "same": 1}
    assert warehouse.query("SELECT id, total FROM orders") == [(1, None), (2, None)]


def test_a_run_carries_on_wherever_it_was_stopped(mirror, warehouse, operator):
    run, listing = start(mirror), claim_node("default")
    stop_run(member=operator, run=run)
    work_on(listing)
    assert (reload(run).status, run.nodes.filter(kind="copy").count()) == ("cancelled", 0)

    for nodes_done in 0, 1, 0, 2, 0:
        restart_run(member=operator, run=run)
        for _ in range(nodes_done):
            work_on(claim_node("default"))
        assert stop_run(member=operator, run=run).status == "cancelled"

    assert restart(operator, run).status == "success"
    assert [len(warehouse.query(f"SELECT * FROM {name}")) for name in ("customers", "orders")] == [2, 3]


def test_a_lost_worker_loses_no_table(mirror, warehouse):
    def die_before_commit(node, tables):
        take_locks(node, tables)
        raise Died

    def recover(node):
        Node.objects.filter(pk=node.pk).update(lease_until=timezone.now() - timedelta(hours=1))
        sweep_leases()
        recover_lost_nodes("default")

    run = start(mirror)
    recover(claim_node("default"))  # while listing
    work_on(claim_node("default"))
    for lock in take_locks, die_before_commit:
        node = claim_node("default")
        with suppress(Died):
            run_step(node, partial(lock, node))
        recover(node)
    work_off()

    assert (reload(run).status, reload(run).inserted, Lock.objects.count()) == ("success", 5, 0)


def test_retries_are_for_each_table_and_later_steps_see_the_outcome(acme, shop, warehouse):
    warehouse.query("CREATE TABLE notes (note)")
    note = "sql: {connection: warehouse, run: 'INSERT INTO notes VALUES (:note)'}"
    source = f"""\
        retries: 1
        retry_delay: 0s
        ignore_errors: true
        on_error: [{{id: tell, with: {{note: "{{{{ error.step }}}}"}}, {note}}}]
      - {{id: rows, with: {{note: "{{{{ steps.shop.rows }}}} of {{{{ steps.shop.tables }}}}"}}, {note}}}
      - {{id: changed, with: {{note: "{{{{ steps.shop.changed_tables }}}}"}}, {note}}}
      - {{id: failed, with: {{note: "{{{{ steps.shop.failed_tables }}}}"}}, {note}}}
    """

    run = run_now(apply(acme, MIRROR + BAD_EMAIL + source))

    assert (run.status, count_attempts(run)) == ("warning", {"customers": 2, "orders": 1})
    notes = {note for (note,) in warehouse.query("SELECT * FROM notes")}
    assert notes == {"shop[customers]", "3 of 2", '["orders"]', '["customers"]'}


def test_a_nested_replicate_restarts_by_itself_from_its_failed_table(acme, shop, warehouse):
    apply(acme, MIRROR + BAD_EMAIL)
    outer = "{name: outer, restart_count: 1, restart_delay: 0s, steps: [{id: inner, workflow: mirror}]}"

    run = run_now(apply(acme, outer))

    assert (run.error_step, run.loaded) == ("inner/shop[customers]", 3)
    assert count_attempts(run) == {"customers": 2, "orders": 1}


def test_a_restart_that_cannot_list_keeps_the_finished_tables(acme, shop, warehouse, operator):
    run = run_now(apply(acme, MIRROR + BAD_EMAIL))
    away = shop.path.rename(shop.path.with_name("away.db"))
    run = restart(operator, run)
    assert (run.status, run.error_step, run.loaded) == ("failed", "shop", 3)
    away.replace(shop.path)
    apply(acme, MIRROR)

    run = restart(operator, run, newest=True)

    assert (run.status, run.loaded, count_attempts(run)) == ("success", 5, {"customers": 2, "orders": 1})
