from datetime import UTC, datetime

import pytest
from django.db import DataError

from tests.support.races import ask, on_postgresql


@on_postgresql
def test_timestamps_come_back_exact_and_in_utc(db):
    for text in "2026-03-29 01:02:03.12+02", "2026-01-01 00:00:00.000001-09:30", "0002-01-01 00:00:00+00":
        found = ask(f"SELECT timestamptz '{text}'")
        assert (found, found.tzinfo) == (datetime.fromisoformat(text), UTC)
    with pytest.raises(DataError, match="too large"):
        ask("SELECT timestamptz 'infinity'")
