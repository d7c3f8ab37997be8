from collections.abc import Iterable
from typing import Any

from django.db.models.expressions import RawSQL


def list_ids(ids: Iterable[int]) -> RawSQL:
    """Return the ids for an `__in` lookup. As thousands of parameters, they take longer than the query."""
    return RawSQL(",".join(f"{pk:d}" for pk in ids) or "NULL", [])


class IdTable(RawSQL):
    """Thousands of ids for an `__in` lookup. PostgreSQL would weigh each one of a list as it plans.

    As one of several alternatives it keeps the others from their indexes, so use `list_ids` there.
    """

    def __init__(self, ids: Iterable[int]) -> None:
        super().__init__(",".join(map(int.__repr__, ids)), [])

    def as_postgresql(self, compiler: Any, connection: Any) -> Any:
        return "(SELECT unnest(%s::bigint[]))", [f"{{{self.sql}}}"]
