"""Judges whether a page is a service's last."""

from apps.engine.connectors.web.record_hashes import Tally
from apps.engine.connectors.web.response import MISSING, Answer, Hint, Sign
from apps.engine.definition.pagination import PagingSpec

OR_IGNORE = "If the way of paging is right and this sign misleads, set `check_total: false`"


def says_last(answer: Answer, tally: Tally, number: int) -> bool:
    if answer.find(Sign.MORE, Sign.NEXT):
        return False
    if answer.find(Sign.NO_MORE, Sign.NO_NEXT):
        return True
    if pages := answer.find(Sign.PAGES):
        return bool(pages.value == number)
    # On a first page, a count may be just that page's.
    total = answer.find(Sign.TOTAL, Sign.COUNT) if number > 1 else answer.find(Sign.TOTAL)
    return bool(total and total.value == tally.received)


def find_doubt(answer: Answer, tally: Tally, spec: PagingSpec, *, has_ended: bool) -> str | None:
    """Why there may be more pages, as the rest of a sentence about this page.

    `has_ended` says that the way by which pages follow is known to work, and gives no further page.
    """
    if has_ended and not spec.check_total:
        return None
    if hint := answer.find(Sign.MORE) or (None if answer.find(Sign.NO_MORE) else answer.find(Sign.NEXT)):
        return f"says in {hint.name} that there are more pages"
    if has_ended or ((spec.next or spec.cursor) and not spec.check_total):
        return None
    if spec.check_total and (stated := tally.find_wrong_total()):
        return (
            f"ends at {stated.unit} {stated.found:,} of the {stated.value:,} that {stated.name} states. If "
            "that counts something else, set `check_total: false`. Otherwise there are more pages"
        )
    if answer.find(Sign.NO_MORE, Sign.NO_NEXT):
        return None
    # Many services leave the key of the next page out when there is none, but number the page all the same.
    position = None if spec.next or spec.cursor else _find_open_position(answer, tally)
    # Cursors that mark both ends of a page, as Facebook's do, are on the last page too.
    cursor = None if spec.next and answer.get("paging.cursors") is not MISSING else answer.find(Sign.CURSOR)
    if hint := cursor or position:
        return f"has {hint.name}, so there may be more pages"
    if (name := answer.find_full()) and not tally.matches_total(Sign.TOTAL, Sign.PAGES):
        return f"is as full as {name} allows, so there may be more pages"
    return None


def _find_open_position(answer: Answer, tally: Tally) -> Hint | None:
    """A page's number or offset, where nothing beside it says how many records there are."""
    size = answer.find(Sign.SIZE)
    has_room = not answer.records or (size and size.value > len(answer.records))
    is_whole = tally.matches_total(Sign.TOTAL, Sign.COUNT, Sign.PAGES)
    return None if has_room or is_whole else answer.find(Sign.POSITION)
