from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from apps.engine.definition.schedule import ScheduleSpec

# Days on which clocks change: by an hour, at midnight, by half an hour, by two hours, and for Ramadan.
CHANGES = [
    ("America/Chicago", date(2024, 3, 10)),
    ("America/Chicago", date(2024, 11, 3)),
    ("Europe/Dublin", date(2024, 3, 31)),
    ("Europe/Dublin", date(2024, 10, 27)),
    ("America/Santiago", date(2024, 4, 7)),
    ("America/Santiago", date(2024, 9, 8)),
    ("America/Havana", date(2024, 11, 3)),
    ("Australia/Lord_Howe", date(2024, 4, 7)),
    ("Australia/Lord_Howe", date(2024, 10, 6)),
    ("Antarctica/Troll", date(2024, 3, 31)),
    ("Antarctica/Troll", date(2024, 10, 27)),
    ("Africa/Casablanca", date(2024, 3, 10)),
]
RULES = [
    {"every": "7m"},
    {"every": "1d"},
    {"cron": "*/20 * * * *"},
    {"cron": "0 * * * *"},
    {"cron": "15,45 0-3 * * *"},
    {"cron": "59 30 1 * * ? 2024"},
]
changes = st.sampled_from(CHANGES).map(lambda pair: (ZoneInfo(pair[0]), pair[1]))


def midnight(day, zone):
    return datetime(day.year, day.month, day.day, tzinfo=zone).astimezone(UTC)


def list_slots(spec, start, end, zone=UTC):
    slots = []
    while (start := spec.find_next_slot(start, zone)) and start <= end:
        slots.append(start)
    return slots


@given(changes, st.sampled_from([0, 1, 2, 3, 12, 23]), st.integers(0, 59), st.booleans())
def test_a_daily_time_comes_once_on_each_day_when_dst_changes(change, hour, minute, quartz):
    zone, day = change
    spec = ScheduleSpec(cron=f"20 {minute} {hour} * * ?" if quartz else f"{minute} {hour} * * *")
    days = [day + timedelta(offset) for offset in range(-2, 4)]
    second = timedelta(seconds=1)

    slots = list_slots(spec, midnight(days[0], zone) - second, midnight(days[-1], zone) - second, zone)

    assert [slot.astimezone(zone).date() for slot in slots] == days[:-1]


@given(changes, st.sampled_from(RULES), st.floats(0, 9 * 3600))
def test_every_instant_agrees_with_one_rising_series_of_slots(change, rule, seconds):
    zone, day = change
    spec, night = ScheduleSpec(**rule), midnight(day, zone)
    slots = list_slots(spec, night - timedelta(hours=30), night + timedelta(hours=30), zone)
    now = night + timedelta(hours=-3, seconds=seconds)

    assert all(earlier < later for earlier, later in pairwise(slots))
    assert spec.find_next_slot(now, zone) == min(slot for slot in slots if slot > now)
    assert spec.find_latest_slot(slots[0], now, zone) == max(slot for slot in slots if slot <= now)


@pytest.mark.parametrize(
    ("rule", "words", "first_two"),
    [
        ({"every": "15m"}, "Every 15 minutes", "01-01 00:15:00, 01-01 00:30:00"),
        ({"every": "1 Hour 30 min"}, "Every 90 minutes", "01-01 01:30:00, 01-01 03:00:00"),
        ({"every": "24h"}, "Every day", "01-02 00:00:00, 01-03 00:00:00"),
        ({"cron": "0 9 * * 1"}, "At 09:00 on Monday", "01-01 09:00:00, 01-08 09:00:00"),
        ({"cron": "0 0 9 ? * 1"}, "At 09:00 on Sunday", "01-07 09:00:00, 01-14 09:00:00"),
        ({"cron": "0 0 9 ? * 6/2"}, "Friday", "01-05 09:00:00, 01-12 09:00:00"),
        ({"cron": "0 0 9 ? * friL"}, "last Friday", "01-26 09:00:00, 02-23 09:00:00"),
        ({"cron": "0 0 9 ? * 2#2"}, "second Monday", "01-08 09:00:00, 02-12 09:00:00"),
        ({"cron": "5 0 9 L * ? 2024-2030"}, "second 5, from 2024 to 2030", "01-31 09:00:05, 02-29 09:00:05"),
    ],
)
def test_a_rule_is_put_in_words_and_gives_its_slots(rule, words, first_two):
    spec = ScheduleSpec(**rule)
    first = spec.find_next_slot(datetime(2024, 1, 1, tzinfo=UTC), UTC)

    assert words in spec.describe()
    assert f"{first:%m-%d %H:%M:%S}, {spec.find_next_slot(first, UTC):%m-%d %H:%M:%S}" == first_two


def test_years_filter_slots_and_then_end_them():
    spec = ScheduleSpec(cron="0 0 0 1 1 ? 2030,2199")

    slots = list_slots(spec, datetime(2024, 1, 1, tzinfo=UTC), datetime(2300, 1, 1, tzinfo=UTC))

    assert slots == [datetime(2030, 1, 1, tzinfo=UTC), datetime(2199, 1, 1, tzinfo=UTC)]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({}, "either `every` or `cron`"),
        ("30 2 * * *", "Write a schedule as"),
        ({"every": "1h", "cron": "* * * * *"}, "either `every` or `cron`"),
        ({"every": 15}, "and a unit"),
        ({"every": "1M"}, "For months"),
        ({"every": "0s"}, "from 1 second"),
        ({"cron": "30 2 * *"}, "This has 4"),
        ({"cron": "61 2 * * *"}, "The minute"),
        ({"cron": "0 0 31 2 *"}, "day-of-month"),
        ({"cron": "0/15 * * * * ?"}, "every: 15s"),
        ({"cron": "0 0 9 15W * ?"}, "`15W` is not supported"),
        ({"cron": "0 0 9 L-3 * ?"}, "`L-3` is not supported"),
        ({"cron": "0 0 9 1 * MON"}, "not both"),
        ({"cron": "0 0 9 * * 1"}, "from Sunday or from Monday"),
        ({"cron": "0 0 9 ? * 0"}, "1 to 7"),
        ({"cron": "0 0 9 * * ? 24"}, "The year `24`"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rule, message):
    with pytest.raises(ValidationError, match=message):
        ScheduleSpec.model_validate(rule)
