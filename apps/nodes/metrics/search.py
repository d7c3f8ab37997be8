"""Search filters for a run's nodes and file operations. Every word must match some field."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q

from apps.core.db import search as text_search
from apps.core.db.search import MAX_SEARCH_LENGTH, MAX_WORDS, match_text
from apps.nodes.models import FILE_SEARCH_FIELDS, NODE_SEARCH_FIELDS
from apps.runs.status import Status, UndoStatus

MAX_SMALL_NUMBER = 2**31 - 1


def split_words(search: str) -> list[str]:
    return text_search.split_words(search[:MAX_SEARCH_LENGTH])[:MAX_WORDS]


def read_number(word: str) -> int | None:
    """Parse a whole number, or return None. Commas are allowed, since counts are shown with them."""
    digits = word.replace(",", "")
    return int(digits) if digits.isdecimal() and len(digits) <= 18 else None


def match_nodes(search: str) -> Q:
    return Q(*map(_match_node, split_words(search)))


def match_files(search: str) -> Q:
    fields = (*FILE_SEARCH_FIELDS, "node__path")
    return Q(*(_match(word, fields, ("bytes", "rows")) for word in split_words(search)))


def match_through_parent(search: str) -> Q:
    """Match the nodes that are found only because their parent is, so that the parent is listed instead."""
    inherited = Q(parent__isnull=False)
    for word in split_words(search):
        reason = match_text(["parent__path"], word)
        if Status.SUCCESS in _find_statuses(word):
            reason |= Q(parent__status=Status.SUCCESS)
        inherited &= reason
    return inherited


def _find_statuses(word: str, choices: Iterable[tuple[str, Any]] = Status.choices) -> list[str]:
    """Return the statuses with a word that is this one or, from three letters on, begins with it."""
    word = word.lower()
    return [
        status
        for status, label in choices
        for part in label.lower().split()
        if part == word or (len(word) > 2 and part.startswith(word))
    ]


def _match_node(word: str) -> Q:
    found = _match(word, NODE_SEARCH_FIELDS, ("received", "loaded"))
    found |= Q(status__in=_find_statuses(word), undo_status=None)
    found |= Q(undo_status__in=_find_statuses(word, UndoStatus.choices))
    if (number := read_number(word)) and number <= MAX_SMALL_NUMBER:
        found |= Q(iteration=number) | Q(attempt=number)
    return found


def _match(word: str, texts: Iterable[str], numbers: Iterable[str]) -> Q:
    found = match_text(texts, word)
    if (number := read_number(word)) is not None:
        found |= reduce(or_, (Q((field, number)) for field in numbers))
    return found
