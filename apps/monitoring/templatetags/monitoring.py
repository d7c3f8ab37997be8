import math

from django import template
from django.utils.safestring import mark_safe

from apps.monitoring.figures import Figures

register = template.Library()

INCOMPLETE = '<span class="tp-status tp-bad" title="A failed run may have left rows unread">Incomplete</span>'


@register.filter
def rate(figures: Figures) -> str:
    """Format the ingested rate as a percentage, rounded down so that 100% means every row."""
    if figures.rate is None:
        return mark_safe(INCOMPLETE) if figures.failing else "—"
    return f"{math.floor(round(figures.rate * 1000, 9)) / 10:g}%"
