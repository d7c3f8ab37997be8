"""A nested workflow of another type is hidden from some members who can see the run.

Its errors are therefore never copied to its ancestors, where lists, searches and exports would leak them.
"""

from collections.abc import Iterable

from django.db.models import Exists, OuterRef, QuerySet, Value
from django.db.models.functions import Concat

from apps.core.db.search import match_text
from apps.nodes.models import Node
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.status import ENDED_BADLY

NESTED_FAILED = "nested_failed"
NESTED_ERROR = "A nested workflow of another type failed. Its own steps say why, to those who may view it."
NESTED_WARNING = "A nested workflow of another type has a warning."


def add_type(node: Node, name: str) -> None:
    """Record that the node is part of a nested workflow of this type."""
    if name != node.run.type_id and name not in node.nested_types.split():
        node.nested_types += f"{name} "


def find_causes(nodes: QuerySet[Node]) -> QuerySet[Node]:
    """Return the failed nodes inside nested workflows of other types, earliest first."""
    failed = nodes.filter(is_current=True, is_excused=False, status__in=ENDED_BADLY)
    return failed.exclude(nested_types="").exclude(error_code=NESTED_FAILED).order_by("finished_at", "id")


def find_cause(node: Node) -> Node:
    """Return the node that has a failed node's real error: itself, unless its error is redacted."""
    if node.error_code != NESTED_FAILED:
        return node
    below = find_causes(node.run.nodes.filter(path__startswith=f"{node.error_step or node.path}/"))
    return below.first() or node


def search_redacted(member: Member | None, text: str) -> list[int]:
    """Return the ids of the runs whose redacted error holds the text, as `reveal_errors` would show it."""
    runs = Run.objects.restrict(member) if member else Run.objects.all()
    nodes = Node.objects.restrict(member) if member else Node.objects.all()
    below = nodes.filter(run=OuterRef("pk"), path__startswith=Concat(OuterRef("error_step"), Value("/")))
    causes = find_causes(below).filter(match_text(("path", "error_step", "error_code", "error"), text))
    # Unlike a test for equality, this one has an index.
    redacted = runs.filter(match_text(["error_code"], NESTED_FAILED))
    return list(redacted.filter(Exists(causes)).order_by().values_list("pk", flat=True))


def reveal_errors(member: Member | None, runs: Iterable[Run]) -> None:
    """Replace runs' redacted errors, in memory, where the member may see them. None is the site console."""
    redacted = {run.pk: run for run in runs if run.error_code == NESTED_FAILED}
    if not redacted:
        return
    nodes = Node.objects.restrict(member) if member else Node.objects.all()
    for cause in find_causes(nodes.filter(run__in=redacted)):
        run = redacted[cause.run_id]
        if run.error_code == NESTED_FAILED and cause.path.startswith(f"{run.error_step}/"):
            run.error_step = cause.error_step or cause.path
            run.error_code, run.error = cause.error_code, cause.error
            if member is None or member.may_all(Action.VIEW_OBJECTS, cause.nested_types):
                run.trace = cause.trace
