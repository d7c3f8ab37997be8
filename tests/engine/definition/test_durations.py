import pytest

from apps.engine.definition.durations import parse_interval, parse_lookback, to_seconds

PARSERS = [to_seconds, parse_interval, lambda text: parse_lookback(text)[0]]


@pytest.mark.parametrize("parse", PARSERS)
def test_every_key_takes_the_same_formats(parse):
    for text in ("90m", "1.5h", "1h30m", "1 Hr 30 mins", " 5400 SECONDS ", "5400000ms"):
        assert parse(text) == 5400
    for text in ("", "h", "3M", "1 month", "1h30", "-1h", "1,5h", "1hm"):
        with pytest.raises(ValueError, match="Write a"):
            parse(text)
