"""A tenant whose history is made of real executions of every kind."""

import json
from datetime import timedelta
from uuid import uuid4

from django.utils import timezone

from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.stop import stop_run
from apps.execution.actions.undo import undo_run
from apps.execution.actions.verify import repair_differences, start_verify
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.portal.demo.backdate import backdate
from tests.support.cast import Warehouse, apply, connect, reload
from tests.support.openlineage import make_event, send
from tests.support.running import run_now, work_off

PAUSE = timedelta(hours=7)
ORDERS = """
    name: orders
    type: lake
    undo: 3
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: orders.csv}
          to: {connection: warehouse, table: orders, mode: append}
          max_error_percent: 90
      - id: rest
        steps:
          - id: customers
            copy:
              from: {connection: shop, table: customers}
              to: {connection: warehouse, table: customers, mode: merge}
          - id: tidy
            sql: {connection: warehouse, run: UPDATE tally SET n = n + 1}
          - id: gate
            check: {connection: warehouse, query: SELECT * FROM blocked}
"""
PAYROLL = """
    name: payroll
    type: warehouse
    steps:
      - id: pay
        copy:
          from: {connection: hr, table: customers}
          to: {connection: warehouse, table: pay, mode: replace}
      - id: tidy
        sql: {connection: warehouse, run: UPDATE tally SET n = n + 1}
      - id: gate
        check: {connection: warehouse, query: SELECT * FROM blocked}
"""
OUTER = "{name: outer, type: lake, steps: [{id: call, workflow: {name: payroll}}]}"
MIRROR = """
    name: mirror
    type: lake
    undo: 1
    steps:
      - id: shop
        replicate: {from: {connection: shop, tables: ["*"]}, to: {connection: warehouse, prefix: m_}}
"""
SPLIT = """
    name: split
    type: warehouse
    undo: 1
    steps:
      - id: baskets
        copy:
          from: {connection: drop, path: baskets.jsonl}
          to: {connection: warehouse, table: baskets, mode: merge, key: [id]}
          children: [{array: items, table: items}]
      - id: keep
        copy: {from: {connection: hr, table: customers}, to: {connection: archive, table: kept, mode: append}}
"""
EVENTS = (
    *("load", "run_one_step", "fail", "restart", "load_again", "undo", "test", "nest", "fail_nested"),
    *("replicate", "undo_replication", "lose_source", "repair", "report", "restart_twice", "undo_in_part"),
)


class History:
    def __init__(self, member, inbox, warehouse, random):
        self.member, self.inbox, self.warehouse, self.random = member, inbox, warehouse, random
        self.shop, self.last_id = Warehouse(inbox.parent / "shop.db"), 0
        self.shop.query("CREATE TABLE customers (id integer PRIMARY KEY, name text)")
        for table in ("orders (id integer, code text UNIQUE)", "blocked (n integer)", "tally (n integer)"):
            warehouse.query(f"CREATE TABLE {table}")
        warehouse.query(f"INSERT INTO tally VALUES {', '.join(['(0)'] * 10)}")
        for name in ("shop", "hr"):
            connect(member.tenant, name, f"sqlite:///{self.shop.path}")
        connect(member.tenant, "drop", inbox.as_uri())
        connect(member.tenant, "archive", f"sqlite:///{inbox.parent}/archive.db")
        self.orders, _, self.outer, self.mirror, self.split = (
            apply(member.tenant, one) for one in (ORDERS, PAYROLL, OUTER, MIRROR, SPLIT)
        )
        self._deliver()

    def _deliver(self, *, taken=0):
        """Send new orders and customers. The warehouse has the codes of `taken` orders already."""
        ids = range(self.last_id + 1, self.last_id + self.random.randint(4, 40))
        self.last_id = ids[-1]
        (self.inbox / "orders.csv").write_text("id,code\n" + "".join(f"{n},c{n}\n" for n in ids))
        for n in ids[:taken]:
            self.warehouse.query(f"INSERT INTO orders VALUES (0, 'c{n}')")
        self.shop.query(f"INSERT INTO customers VALUES ({ids[0]}, 'a'), ({ids[1]}, 'b')")

    def _run(self, workflow, status="success", *, taken=0, **options):
        self._deliver(taken=taken)
        self.warehouse.query("INSERT INTO blocked VALUES (1)" if status == "failed" else "SELECT 1")
        run = run_now(workflow, **options)
        self.warehouse.query("DELETE FROM blocked")
        assert run.status == status, run.error
        return run

    def _finish(self, run, status="success"):
        work_off()
        assert reload(run).status == status, reload(run).error
        return reload(run)

    def load(self):
        return self._run(self.orders)

    def run_one_step(self):
        for step in ("load", "tidy"):
            self._run(self.orders, scope="single_node", first_step=step)

    def fail(self):
        return self._run(self.orders, "failed")

    def restart(self):
        backdate(run := self.fail(), PAUSE)
        return self._finish(restart_run(member=self.member, run=run))

    def restart_twice(self):
        backdate(run := self.fail(), PAUSE)
        self.warehouse.query("INSERT INTO blocked VALUES (1)")
        self._finish(restart_run(member=self.member, run=run), "failed")
        self.warehouse.query("DELETE FROM blocked")
        self._finish(restart_run(member=self.member, run=reload(run)))

    def load_again(self):
        run = self._run(self.orders, "warning", taken=self.random.randint(1, 2))
        self.warehouse.query("DELETE FROM orders WHERE id = 0")
        return self._finish(reload_rejects(member=self.member, node=run.nodes.get(step="load")))

    def undo(self):
        run = self.random.choice([self.load, self.load_again])()
        self._finish(undo_run(member=self.member, run=run))
        return reload(run)

    def undo_in_part(self):
        """Load child tables and a second database, and stop the undo between the two databases."""
        basket = {"id": self.last_id, "items": [{"n": n} for n in range(self.random.randint(1, 5))]}
        (self.inbox / "baskets.jsonl").write_text(json.dumps(basket))
        undo = undo_run(member=self.member, run=(run := self._run(self.split)))
        while not reload(run).undone_in:
            work_on(claim_node("default"))
        stop_run(member=self.member, run=undo)
        assert reload(run).display_status == "partly_undone"

    def test(self):
        self._run(self.orders, scope="test")

    def nest(self):
        self._run(self.outer)

    def fail_nested(self):
        self._run(self.outer, "failed")

    def replicate(self):
        return self._run(self.mirror)

    def undo_replication(self):
        self._finish(undo_run(member=self.member, run=self.replicate()))

    def lose_source(self):
        away = self.shop.path.rename(self.shop.path.with_name("away"))
        assert run_now(self.mirror).status == "failed"
        away.rename(self.shop.path)

    def repair(self):
        self.replicate()
        self.warehouse.query("UPDATE m_customers SET name = 'wrong'")
        verified = self._finish(start_verify(member=self.member, workflow=self.mirror), "warning")
        self._finish(repair_differences(member=self.member, run=verified))

    def report(self):
        """Another tool reports a job that filters its rows, and one that says only what it wrote."""
        for name, rows_read in (("filter", 90), ("write", None)):
            event = make_event(str(uuid4()), "COMPLETE", name=name, rows=self.random.randint(1, 80))
            facets = {"inputStatistics": {"rowCount": rows_read}}
            inputs = [{"namespace": "db", "name": "raw", "inputFacets": facets}] if rows_read else []
            send(self.member, {**event, "eventTime": timezone.now().isoformat(), "inputs": inputs})
