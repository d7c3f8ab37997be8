from django.db.models import Q
from django.utils.functional import cached_property

from apps.core.db.search import find_labelled, match_text
from apps.permissions.models import Member
from apps.ui import filters
from apps.verification.reports import Outcome, find_outcome, find_proofs
from apps.workflows.models import TableUse

OUTDATED = "Outdated"
VERDICTS = (OUTDATED, Outcome.DIFFERENT.label, Outcome.EQUAL.label, Outcome.EXPLAINED.label)


class TableSearch(filters.SearchFilter):
    """Also finds a table by the workflows that write and read it, and by what Verify found."""

    member: Member

    def match_word(self, word: str) -> Q:
        uses = TableUse.objects.restrict(self.member).filter(match_text(["workflow__name"], word))
        found = super().match_word(word) | Q(identity__in=uses.values("identity"))
        # Finding the verdicts reads every verification, which is too much for each first letter typed.
        if len(word) > 2 and find_labelled(enumerate(VERDICTS), word):
            found |= Q(identity__in=find_labelled(self._verdicts.items(), word))
        return found

    @cached_property
    def _verdicts(self) -> dict[str, str]:
        proofs = find_proofs(self.member, self.rows.values_list("identity", flat=True))
        return {
            identity: OUTDATED if one.is_outdated else find_outcome(one.last).label
            for identity, one in proofs.items()
        }


class TableFilterSet(filters.FilterSet):
    q = TableSearch(fields=["name"])
