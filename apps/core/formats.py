"""Format times, durations and counts for pages."""

import re
from datetime import datetime, timedelta, tzinfo

from django.utils import timezone
from django.utils.html import escape
from django.utils.safestring import mark_safe

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_QUOTED_OR_MARKED = re.compile(
    r"""
    “[^”]* | (?<!\w) (?: "[^"\n]*" | '[^'\n]*' ) (?!\w)
    # Our marks stand around whole words. Any other backtick is part of a name or value.
    | (?<![\w`]) ` (?!\s) ( (?: (?!\s`) . ){1,500}? ) ` (?![\w`])
    """,
    re.VERBOSE,
)
_LONG_WORD = re.compile(r"[\w.]{25,}")


def _render_time(moment: datetime, show: str = "", lead: str = "") -> str:
    """Render the exact time, which static/ui/times.js rewrites as `show` says and keeps up to date."""
    local = timezone.localtime(moment)
    # The offset on hover tells apart the two readings of the hour in which clocks go back.
    exact, mode = local.isoformat(timespec="seconds"), f' data-show="{show}"' if show else ""
    return mark_safe(f'<time datetime="{exact}" title="{exact}"{mode}>{lead}{local:%Y-%m-%d %H:%M:%S}</time>')


def format_time(moment: datetime) -> str:
    return _render_time(moment)


def spell_time(moment: datetime, zone: tzinfo | None = None) -> str:
    """Write a time as plain text for a sentence, by default in the page's time zone."""
    return f"{timezone.localtime(moment, zone):%Y-%m-%d %H:%M:%S %Z}"


def format_ago(moment: datetime) -> str:
    """Render a time that reads "3 min ago" or "in 5 h"."""
    return _render_time(moment, "ago")


def format_due(moment: datetime) -> str:
    """Render a time that reads "in 5 h", or "3 min overdue" once it has passed."""
    return _render_time(moment, "due")


def format_data_age(moment: datetime, *, brief: bool = False) -> str:
    """Render a time that reads "3 h old", or "3 h" if it is brief."""
    return _render_time(moment, "brief" if brief else "age", "from ")


def format_elapsed(since: datetime) -> str:
    """Render a duration that counts up from `since`."""
    return _render_time(since, "elapsed", "since ")


def format_watermark(value: str) -> str:
    """Show a zoned watermark in the page's time zone, with its offset, so that it can be typed back."""
    if not value.endswith("+00"):
        return value
    try:
        return timezone.localtime(datetime.fromisoformat(value)).isoformat(" ")
    except (ValueError, OverflowError):  # a file's name, or a time at the edge of the calendar
        return value


def format_duration(duration: timedelta) -> str:
    seconds = max(duration.total_seconds(), 0)
    if round(seconds, 3) < 1:
        return f"{seconds * 1000:.0f} ms"
    if round(seconds, 1) < 60:
        return f"{seconds:.1f} s"
    minutes, seconds = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {seconds:02} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min"


def format_age(age: timedelta) -> str:
    """Format an age in one unit, rounded down."""
    minutes = max(age // timedelta(minutes=1), 0)
    if minutes < 120:
        return f"{minutes} min" if minutes else "under 1 min"
    return f"{minutes // 60} h" if minutes < 48 * 60 else f"{age.days:,} days"


def format_name(name: object) -> str:
    """Let a long name wrap after its underscores, as it would after hyphens."""
    return mark_safe(_LONG_WORD.sub(lambda word: word[0].replace("_", "_<wbr>"), escape(name)))


def format_count(count: int) -> str:
    return f"{count:,}"


def format_size(size: int) -> str:
    """Format bytes in the decimal units that definitions use."""
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:,.1f}".removesuffix(".0") + " " + ("B", "kB", "MB", "GB", "TB")[power]


def show_controls(text: object) -> str:
    """Replace terminal codes and other control characters with visible, harmless symbols."""
    return _CONTROLS.sub(_picture_control, str(text).replace("\r\n", "\n"))


def _picture_control(found: re.Match[str]) -> str:
    code = ord(found[0])
    return chr(0x2400 + code) if code < 0x20 else f"\\x{code:02x}"


def format_prose(message: object) -> str:
    """Show a message's `backticked` words as code. All of it is escaped, so the only markup is ours.

    What it quotes is a user's or another program's text, and stays as it was written.
    """
    text, done = show_controls(message), 0
    parts: list[str] = []
    for found in _QUOTED_OR_MARKED.finditer(text):
        if found[1]:
            parts += escape(text[done : found.start()]), f'<code class="tp-word">{escape(found[1])}</code>'
            done = found.end()
    return mark_safe("".join(parts) + escape(text[done:]))
