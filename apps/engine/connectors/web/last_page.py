"""Decides whether a page is a service's last."""

from apps.engine.connectors.web.record_hashes import ReadStats
from apps.engine.connectors.web.response import MISSING, Page, PagingField, Signal
from apps.engine.definition.pagination import PagingSpec

OR_IGNORE = "If the paging options are right and this field is misleading, set `check_total: false`"


def says_last(page: Page, stats: ReadStats, number: int) -> bool:
    if page.find(Signal.MORE, Signal.NEXT):
        return False
    if page.find(Signal.NO_MORE, Signal.NO_NEXT):
        return True
    if pages := page.find(Signal.PAGES):
        return bool(pages.value == number)
    # On a first page, a count may be just that page's.
    total = page.find(Signal.TOTAL, Signal.COUNT) if number > 1 else page.find(Signal.TOTAL)
    return bool(total and total.value == stats.received)


def explain_more_pages(page: Page, stats: ReadStats, spec: PagingSpec, *, has_ended: bool) -> str | None:
    """Return why there may be more pages, as the end of a sentence about this page, or None.

    `has_ended` means that the paging method is known to work, and leads to no further page.
    """
    if has_ended and not spec.check_total:
        return None
    if field := page.find(Signal.MORE) or (None if page.find(Signal.NO_MORE) else page.find(Signal.NEXT)):
        return f"says in {field.name} that there are more pages"
    if has_ended or ((spec.next or spec.cursor) and not spec.check_total):
        return None
    if spec.check_total and (stated := stats.find_wrong_total()):
        return (
            f"ends at {stated.unit} {stated.found:,} of the {stated.value:,} that {stated.name} states. If "
            "that counts something else, set `check_total: false`. Otherwise there are more pages"
        )
    if page.find(Signal.NO_MORE, Signal.NO_NEXT):
        return None
    # Many services omit the next-page key on the last page, but still number that page.
    position = None if spec.next or spec.cursor else _find_open_position(page, stats)
    # Cursors that mark both ends of a page, as Facebook's do, are on the last page too.
    cursor = None if spec.next and page.get("paging.cursors") is not MISSING else page.find(Signal.CURSOR)
    if field := cursor or position:
        return f"has {field.name}, so there may be more pages"
    if (name := page.find_full()) and not stats.matches_total(Signal.TOTAL, Signal.PAGES):
        return f"is as full as {name} allows, so there may be more pages"
    return None


def _find_open_position(page: Page, stats: ReadStats) -> PagingField | None:
    """Return the page's number or offset, unless a total or a part-filled page shows that it is last."""
    size = page.find(Signal.SIZE)
    has_room = not page.records or (size and size.value > len(page.records))
    is_whole = stats.matches_total(Signal.TOTAL, Signal.COUNT, Signal.PAGES)
    return None if has_room or is_whole else page.find(Signal.POSITION)
