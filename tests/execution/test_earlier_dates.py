"""An incremental copy that chooses its rows by the run's date, run for an earlier one."""

import pytest

from apps.execution.actions.start import start_run
from apps.permissions.members import command_line_member
from tests.support.cast import apply, reload
from tests.support.orders import list_loaded
from tests.support.running import work_off

pytestmark = pytest.mark.django_db(transaction=True)
DAILY = """
    name: daily
    steps:
      - id: load
        with: {day: "{{ run.date }}"}
        copy:
          from: {connection: shop, query: "SELECT id, item AS day FROM orders WHERE item = NAME"}
          to: {connection: warehouse, table: orders, mode: MODE, key: [id]}
          incremental: {column: day}
"""


@pytest.fixture
def backfill(acme, shop, warehouse):
    shop.query("UPDATE orders SET item = '2024-0' || id || '-01'")

    def run(mode, name):
        workflow = apply(acme, DAILY.replace("MODE", mode).replace("NAME", name))
        runs = []
        for day in ("2024-02-01", "2024-01-01", "2024-03-01"):
            runs.append(start_run(member=command_line_member(acme), workflow=workflow, for_date=day))
            work_off()
        return list(map(reload, runs))

    return run


def test_a_merge_loads_that_dates_rows(backfill, warehouse):
    assert [run.loaded for run in backfill("merge", ":day")] == [1, 1, 1]
    assert list_loaded(warehouse) == [1, 2, 3]


def test_an_append_is_refused(backfill):
    runs = backfill("append", ":run_date")

    assert [run.status for run in runs] == ["success", "failed", "success"]
    assert "would pass over the rows of 2024-01-01" in runs[1].error
