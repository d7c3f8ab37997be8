from django import template
from django.contrib.admin.utils import label_for_field
from django.contrib.admin.views.main import ChangeList
from django.utils.html import format_html
from django.utils.safestring import mark_safe

from apps.core import formats
from apps.ui.live.pieces import make_digest
from apps.ui.live.rights import list_rights

register = template.Library()

register.filter("moment", formats.format_time)
register.filter("ago", formats.format_ago)
register.filter("elapsed", formats.format_elapsed)
register.filter("watermark", formats.format_watermark)
register.filter("duration", formats.format_duration)
register.filter("count", formats.format_count)
register.filter("size", formats.format_size)
register.filter("controls", formats.show_controls)
register.filter("prose", formats.format_prose)


@register.simple_tag
def icon(name: str) -> str:
    return format_html('<span class="tp-icon" data-icon="{}" aria-hidden="true"></span>', name)


@register.simple_tag(takes_context=True)
def rights_meta(context: template.RequestContext) -> str:
    """Tell static/ui/live.js whom the page was made for."""
    rights = " ".join(list_rights(context["request"]))
    markup = '<meta id="tp-rights" name="towpath-rights" content="{}" data-digest="{}">'
    return format_html(markup, rights, make_digest(rights))


@register.filter
def label_first_column(rows: str, changes: ChangeList) -> str:
    """Correct a rendered admin list: Unfold takes a first column that is not a link for its checkboxes."""
    if (name := changes.list_display[0]) == "action_checkbox":
        return rows
    label = format_html('data-label="{}"', label_for_field(name, changes.model, changes.model_admin))
    return mark_safe(rows.replace('data-label="Select record"', label))


def render_badge(tone: str, symbol: str, label: str) -> str:
    return format_html('<span class="tp-status tp-{}">{}{}</span>', tone, icon(symbol), label)
