from collections.abc import Iterable

from django.db.models.expressions import RawSQL


def list_ids(ids: Iterable[int]) -> RawSQL:
    """Return the ids for an `__in` lookup. As thousands of parameters, they take longer than the query."""
    return RawSQL(",".join(f"{pk:d}" for pk in ids) or "NULL", [])
