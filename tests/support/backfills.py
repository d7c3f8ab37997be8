"""A workflow that appends one file for each day, and then notes the day in a second step."""

from datetime import date, timedelta

import pytest

from apps.execution.backfills.advance import advance_all_backfills
from apps.execution.backfills.progress import list_days, read_progress
from apps.execution.backfills.service import Options, start_backfill
from apps.permissions.members import command_line_member
from apps.runs.backfills import Backfill
from tests.support.cast import apply, reload
from tests.support.running import work_off

DAILY = """
    name: daily
    steps:
      - id: load
        copy:
          from: {connection: inbox, path: "sales-{{ run.date }}.csv"}
          to: {connection: warehouse, table: sales}
      - id: note
        sql: {connection: warehouse, run: "INSERT INTO noted VALUES (:run_date)"}
"""


def march(day):
    return date(2024, 3, 1) + timedelta(day - 1)


class Daily:
    def __init__(self, tenant, inbox, warehouse):
        self.tenant, self.inbox, self.warehouse = tenant, inbox, warehouse
        self.member = command_line_member(tenant)
        warehouse.query("CREATE TABLE sales (day integer)")
        warehouse.query("CREATE TABLE noted (day text)")
        warehouse.query("CREATE TABLE barred (day text)")
        warehouse.query(
            "CREATE TRIGGER bar BEFORE INSERT ON noted WHEN new.day IN (SELECT day FROM barred) "
            "BEGIN SELECT raise(ABORT, 'barred'); END"
        )
        self.workflow = apply(tenant, DAILY)
        for day in range(1, 8):
            self.write(day)

    def write(self, day):
        (self.inbox / f"sales-{march(day)}.csv").write_text(f"day\n{day}\n")

    def remove(self, day):
        (self.inbox / f"sales-{march(day)}.csv").unlink()

    def edit(self, old="", new="", *, add=""):
        self.workflow = apply(self.tenant, DAILY.replace(old, new) + f"    {add}\n")

    def bar(self, *days):
        """Make the second step fail on these days, and on no others."""
        self.warehouse.query("DELETE FROM barred")
        for day in days:
            self.warehouse.query(f"INSERT INTO barred VALUES ('{march(day)}')")

    def start(self, first, last, **options):
        options = Options(march(first), march(last), **options)
        return start_backfill(member=self.member, workflow=self.workflow, options=options)

    def fill(self, first, last, **options):
        backfill = self.start(first, last, **options)
        finish()
        return reload(backfill)

    def list_days(self, backfill):
        return list_days(self.member, backfill)

    def list_statuses(self, backfill):
        return [day.status for day in self.list_days(backfill)]

    @property
    def loaded(self):
        return [day for (day,) in self.warehouse.query("SELECT day FROM sales ORDER BY rowid")]


def finish():
    """Do the work of the scheduler and a worker until no back-fill is active."""
    for _ in range(20):
        work_off()
        if not Backfill.objects.filter(finished_at=None).exists():
            return
        advance_all_backfills()
    raise AssertionError("A back-fill did not end.")


def read_status(backfill):
    return read_progress([reload(backfill)])[0].status


@pytest.fixture
def daily(transactional_db, acme, inbox, warehouse):
    return Daily(acme, inbox, warehouse)
