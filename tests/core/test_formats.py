import re
from datetime import timedelta
from html import unescape

import pytest

from apps.core.formats import format_duration, format_prose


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


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (
            "Set `mode: 'a'` (or `<b>`), as the step's `key` isn't.",
            "Set [mode: 'a'] (or [<b>]), as the step's [key] isn't.",
        ),
        ("O`Neil d`Arc has no `key`.", "O`Neil d`Arc has no [key]."),
        ("No column `id in it. Use `rename`.", "No column `id in it. Use [rename]."),
        ("Column `a`b` and ``id`` are missing.", "Column [a`b] and [`id`] are missing."),
        ("""Bad: "`a`", '`b`' and “`c`”. See `cast`.""", """Bad: "`a`", '`b`' and “`c`”. See [cast]."""),
    ],
)
def test_only_a_messages_own_backticks_mark_code(message, shown):
    marked = re.sub("<code[^>]*>([^<]*)</code>", r"[\1]", format_prose(message))
    assert ("<" in marked, unescape(marked)) == (False, shown)
