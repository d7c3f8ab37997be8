"""`towpath search`: what Ctrl-K finds in the pages."""

import json

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member
from apps.ops.cli.output import print_table


@click.command()
@click.argument("words", nargs=-1, required=True)
@click.option("--tenant", "slug", metavar="SLUG", help="Search one tenant, not the whole site.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def search(words: tuple[str, ...], slug: str | None, as_json: bool) -> None:
    """Find workflows, runs, tables, connections and tenants that hold every word."""
    open_portal()
    from apps.core.formats import show_controls
    from apps.portal.web.search import Search

    member = None if slug is None else find_member(slug)
    sections = Search(member, " ".join(words), is_site_admin=True).find()
    hits = [hit for section in sections for hit in section.describe()]
    if as_json:
        click.echo(json.dumps({"results": hits}, indent=2))
        return
    rows = [(one["kind"], one["tenant"] or "", show_controls(one["title"]), one["detail"]) for one in hits]
    print_table(("Kind", "Tenant", "Name", "Detail"), rows, empty="Nothing matches.")
