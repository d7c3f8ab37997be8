"""Says what workflows wait for, in one query for any number of them."""

from collections.abc import Collection

from django.db.models import Exists, OuterRef

from apps.workflows.models import Arrival, Input, Workflow


def explain_waits(ids: Collection[int]) -> dict[int, str]:
    """Return a sentence for each of these workflows that has an input without new data.

    Anyone who sees the workflow may read it, so it names no workflow of another type.
    """
    arrivals = Arrival.objects.filter(input=OuterRef("pk"))
    alike = Workflow.objects.filter(
        tenant=OuterRef("tenant"), name=OuterRef("name"), type=OuterRef("schedule__workflow__type")
    )
    lacking = Input.objects.filter(
        ~Exists(arrivals.filter(state=Arrival.State.READY)), schedule__workflow__in=ids
    )
    labels: dict[int, list[str]] = {}
    for pk, connection, name, is_alike in lacking.values_list(
        "schedule__workflow", "connection", "name", Exists(alike)
    ):
        label = f"{connection}: {name}" if connection else name if is_alike else "another workflow"
        labels.setdefault(pk, []).append(label)
    return {
        pk: f"It waits for new data from {first}{f' and {len(rest)} more' if rest else ''}."
        for pk, (first, *rest) in labels.items()
    }
