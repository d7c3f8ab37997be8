from django import template
from django.template.base import Parser, Token
from django.utils.html import format_html
from django.utils.safestring import SafeString

from apps.core import formats
from apps.ui.admin_table import make_table
from apps.ui.live.rights import describe_rights

register = template.Library()

register.filter("moment", formats.format_time)
register.filter("ago", formats.format_ago)
register.filter("elapsed", formats.format_elapsed)
register.filter("name", formats.format_name)
register.filter("watermark", formats.format_watermark)
register.filter("duration", formats.format_duration)
register.filter("count", formats.format_count)
register.filter("size", formats.format_size)
register.filter("controls", formats.show_controls)
register.filter("prose", formats.format_prose)
register.inclusion_tag("admin/table.html", name="admin_table")(make_table)


@register.simple_tag
def icon(name: str) -> str:
    return format_html('<span class="tp-icon" data-icon="{}" aria-hidden="true"></span>', name)


@register.simple_tag(takes_context=True)
def rights_meta(context: template.RequestContext) -> str:
    """Tell static/ui/live.js whom the page was made for."""
    markup = '<meta id="tp-rights" name="towpath-rights" content="{}" data-digest="{}">'
    return format_html(markup, *describe_rights(context["request"]))


@register.simple_tag
def href(url: str, refusal: str) -> str:
    """Return a link's address or, if it is refused, what greys it out and lets anyone ask it why."""
    if refusal:
        return format_html('role="link" aria-disabled="true" tabindex="0" title="{}"', refusal)
    return format_html('href="{}"', url)


@register.simple_block_tag(takes_context=True)
def note(context: template.Context, content: str, tone: str = "") -> str:
    """Make a line of text that spans a grid, under one of its rows."""
    gap = SafeString('<td class="tp-select"></td>') if context.get("selection_actions") else ""
    markup = '<tr class="tp-note{}">{}<td colspan="{}">{}</td></tr>'
    return format_html(markup, tone and f" tp-{tone}", gap, len(context["headers"]), content)


class GridRow(template.Node):
    def __init__(self, content: template.NodeList) -> None:
        self.nodelist = content

    def render(self, context: template.Context) -> str:
        def draw(row: object) -> str:
            with context.push(row=row):
                return self.nodelist.render(context)

        html: str = context["panel"].render_row(context["record"], context["headers"], draw)
        return html


@register.tag
def gridrow(parser: Parser, token: Token) -> GridRow:
    """Surround the HTML of a grid's `record`, so that it can be reused."""
    content = parser.parse(("endgridrow",))
    parser.delete_first_token()
    return GridRow(content)


def render_badge(tone: str, symbol: str, label: str) -> str:
    return format_html('<span class="tp-status tp-{}">{}{}</span>', tone, icon(symbol), label)
