from django.db.models import Q
from django.utils.functional import cached_property

from apps.core.db.search import fold_case
from apps.ui import filters
from apps.ui.pagination import among


class ConnectionSearch(filters.SearchFilter):
    """Also finds any part of the URL that lists show, which is stored in pieces."""

    def match_word(self, word: str) -> Q:
        ids = [pk for pk, address in self._addresses.items() if fold_case(word) in address]
        return super().match_word(word) | among(ids)

    @cached_property
    def _addresses(self) -> dict[int, str]:
        return {one.pk: fold_case(one.full_address) for one in self.rows.prefetch_related(None)}
