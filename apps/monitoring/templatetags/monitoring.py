import math

from django import template

register = template.Library()


@register.filter
def percent(rate: float | None) -> str:
    """Format a rate as a percentage, rounded down so that 100% means every row."""
    return "—" if rate is None else f"{math.floor(round(rate * 1000, 9)) / 10:g}%"
