from datetime import timedelta

import pytest

from apps.core.formats import format_duration


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (-0.2, "0 ms"),  # The web server's clock can be behind the database's.
        (0.04, "40 ms"),
        (0.9999, "1.0 s"),
        (1.26, "1.3 s"),
        (59.97, "1 min 00 s"),
        (3599.7, "1 h 00 min"),
        (90_300, "25 h 05 min"),
    ],
)
def test_durations_round_into_the_next_unit(seconds, text):
    assert format_duration(timedelta(seconds=seconds)) == text
