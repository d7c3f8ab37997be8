from typing import Any

from django.db.models import Case, F, Q, When


class MostlyField(Case):
    """A field's value, except in the few rows that match `exceptions`, where it is `then`.

    A long list that is sorted by it still uses the field's index: see `apps/ui/pagination.py`.
    """

    def __init__(self, name: str, *, exceptions: Q, then: Any) -> None:
        super().__init__(When(exceptions, then=then), default=F(name))
        self.field_name, self.exceptions = name, exceptions
