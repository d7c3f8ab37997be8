"""What a back-fill refuses or warns of before it begins."""

from datetime import date

import pytest

from apps.core.errors import Refused
from apps.execution.backfills.service import Options, plan_backfill
from apps.permissions.members import command_line_member
from tests.support.backfills import march
from tests.support.cast import apply

BY_DAY = "{connection: warehouse, query: 'SELECT * FROM orders WHERE day = :run_date'}"
ALL = "{connection: warehouse, table: orders}"
SCOPE = "scope: {day: '{{ run.date }}'}"
CURSOR = "incremental: {column: id}"


@pytest.fixture
def plan(acme, warehouse):
    def make(source=BY_DAY, to="mode: append", more="", *, top="", first=None, last=None, **options):
        copy = f"{{from: {source}, to: {{connection: warehouse, table: copied, {to}}}, {more}}}"
        workflow = apply(acme, f"name: daily\n{top}\nsteps: [{{id: load, copy: {copy}}}]")
        options = Options(first or march(1), last or march(7), **options)
        return plan_backfill(member=command_line_member(acme), workflow=workflow, options=options)

    return make


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"source": ALL}, "every day would load the same rows.*Set Range"),
        ({"source": ALL, "to": SCOPE, "more": CURSOR}, "only labels it with the date.*Set Range"),
        ({"to": "mode: replace"}, "replaces the same target on every day.*scope"),
        ({"more": CURSOR, "parallel": 2}, "watermark that all days share.*one at a time"),
        ({"first": march(8)}, "before it begins"),
        ({"last": date.max}, "has yet to come"),
        ({"first": date.min}, "Give dates from 1900"),
        ({"first": date(2010, 1, 1)}, "3,660 days at most"),
        ({"parallel": 0}, "1 to 16 days at once"),
        ({"parameters": {"region": "eu"}}, "no parameter `region`"),
        ({"top": "schedule: {cron: '0 2 15 * *'}"}, "runs on none of these days"),
    ],
)
def test_it_is_refused(plan, asked, message):
    with pytest.raises(Refused, match=message):
        plan(**asked)


def test_it_warns_of_steps_that_would_put_wrong_rows_under_a_date(plan):
    assert plan(to=f"mode: replace, {SCOPE}").warnings == []
    assert "as it is today" in plan(ALL, f"mode: replace, {SCOPE}").warnings[0]
    assert "overwrites any newer row" in plan(to="mode: merge, key: [id]").warnings[0]
    assert "there twice" in plan(reload=True).warnings[0]


def test_it_takes_the_schedules_days_unless_told_otherwise(plan):
    weekdays = "schedule: {cron: '0 0 * * 1-5'}"

    assert [day.day for day in plan(top=weekdays).days] == [1, 4, 5, 6, 7]
    assert plan(top=weekdays, every_day=True).to_run == 7
