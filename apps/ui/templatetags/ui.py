from django import template
from django.utils.html import format_html

from apps.core import formats

register = template.Library()

register.filter("moment", formats.format_time)
register.filter("watermark", formats.format_watermark)
register.filter("duration", formats.format_duration)
register.filter("count", formats.format_count)
register.filter("size", formats.format_size)
register.filter("controls", formats.show_controls)
register.filter("prose", formats.format_prose)


@register.simple_tag
def icon(name: str) -> str:
    return format_html('<span class="tp-icon" data-icon="{}" aria-hidden="true"></span>', name)


def render_badge(tone: str, symbol: str, label: str) -> str:
    return format_html('<span class="tp-status tp-{}">{}{}</span>', tone, icon(symbol), label)
