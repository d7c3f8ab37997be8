from datetime import UTC, datetime, timedelta
from random import Random
from zoneinfo import ZoneInfo

import pytest

from apps.engine.definition.document import DefinitionError
from apps.engine.definition.expect import find_daily_deadline
from apps.engine.definition.parser import load_definition
from apps.engine.definition.schedule import ScheduleSpec

PARIS = ZoneInfo("Europe/Paris")


def parse(expect):
    return load_definition(
        f"name: a\nsteps: [{{id: a, sql: {{connection: c, run: x}}}}]\nexpect: {expect}"
    ).expect


@pytest.mark.parametrize(
    "typed", ["{fresh_by: 07:00}", "{fresh_by: 7:00}", "\n  fresh_by: 7:00", "{fresh_by: '07:00'}"]
)
def test_a_time_needs_no_quotes(typed):
    assert parse(typed).fresh_by.zfill(5) == "07:00"


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("{}", "a `max_age`, a `fresh_by`, or both"),
        ("26h", "Write it as {max_age: 26h}"),
        ("{max_age: 26}", "a number and a unit"),
        ("{max_age: 1M}", "a number and a unit"),
        ("{max_age: 0s}", "from 1 second to 800 days"),
        ("{max_age: 999999999w}", "from 1 second to 800 days"),
        ("{fresh_by: 7}", "24-hour clock"),
        ("{fresh_by: 7am}", "24-hour clock"),
        ("{fresh_by: 24:00}", "24-hour clock"),
        ("{maxage: 26h}", "max_age"),
    ],
)
def test_a_mistake_is_refused_with_advice(typed, advice):
    with pytest.raises(DefinitionError, match="Line 3") as error:
        parse(typed)
    assert advice in str(error.value)


@pytest.mark.parametrize(
    ("cron", "by", "loaded", "deadline"),
    [
        (None, "07:00", "2026-03-03 06:00", "2026-03-04 07:00+01:00"),
        # Tuesday's late file does not stand for Wednesday's.
        ("0 2 * * *", "07:00", "2026-03-03 09:00", "2026-03-04 07:00+01:00"),
        # Nothing is due at the weekend, however often it looks on a Friday.
        ("0 2 * * 1-5", "07:00", "2026-03-06 02:05", "2026-03-09 07:00+01:00"),
        ("*/15 * * * 1-5", "07:00", "2026-03-06 02:05", "2026-03-09 07:00+01:00"),
        # An evening's load is for the next morning.
        ("0 23 * * 1-5", "07:00", "2026-03-05 23:05", "2026-03-07 07:00+01:00"),
        ("0 23 * * 1-5", "07:00", "2026-03-07 01:00", "2026-03-10 07:00+01:00"),
        ("0 2 1 * *", "07:00", "2026-03-01 02:05", "2026-04-01 07:00+02:00"),
        (None, "00:00", "2026-03-03 06:00", "2026-03-05 00:00+01:00"),
        # The clocks change.
        (None, "07:00", "2026-03-28 06:00", "2026-03-29 07:00+02:00"),
        (None, "02:30", "2026-03-28 01:00", "2026-03-29 03:30+02:00"),
        (None, "02:30", "2026-10-24 01:00", "2026-10-25 02:30+02:00"),
        ("0 0 2 * * ? 2025", "07:00", "2026-03-03 06:00", None),
    ],
)
def test_the_deadline_that_data_does_not_meet(cron, by, loaded, deadline):
    since = datetime.fromisoformat(loaded).replace(tzinfo=PARIS).astimezone(UTC)
    found = find_daily_deadline(by, cron and ScheduleSpec(cron=cron), PARIS, since, has_data=True)
    assert found == (deadline and datetime.fromisoformat(deadline))


def test_data_that_comes_at_each_slot_is_never_stale_and_one_missed_slot_always_is():
    random = Random(18)
    for _ in range(150):
        zone = ZoneInfo(
            random.choice(["Europe/Paris", "America/Havana", "Australia/Lord_Howe", "Asia/Kathmandu"])
        )
        days = ",".join(map(str, random.sample(range(7), random.randint(1, 7))))
        schedule = ScheduleSpec(cron=f"10 {random.randrange(24)} * * {days}")
        by, slot = (
            f"{random.randrange(24)}:45",
            datetime(2026, random.choice([3, 10]), random.randint(1, 25), tzinfo=UTC),
        )
        for _ in range(8):
            slot = schedule.find_next_slot(slot, zone)
            following = schedule.find_next_slot(slot, zone)
            deadline = find_daily_deadline(by, schedule, zone, slot + timedelta(minutes=1), has_data=True)
            assert following < deadline < following + timedelta(hours=25), (zone, schedule, by, slot)
