"""What a run's definition says that it writes."""

from dataclasses import dataclass

from apps.core.errors import Refused
from apps.engine.definition.files import find_format
from apps.engine.definition.workflow import Definition
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run


@dataclass(frozen=True)
class Target:
    step: str
    connection: str
    dataset: str
    format: str
    mode: str
    max_error_percent: float  # above 0, a partial load is allowed
    diagnostics: bool


def read_definition(run: Run) -> Definition | None:
    """None if it has none, or one that is no longer valid. The run must still be readable."""
    try:
        return run.definition if run.version_id else None
    except Refused:
        return None


def list_targets(member: Member, run: Run) -> list[Target] | None:
    """None for a member who may not read the definition."""
    if not member.may(Action.VIEW_OBJECTS, run.type_id):
        return None
    definition, targets = read_definition(run), []
    for step, copy in definition.copies.items() if definition else ():
        to = copy.target
        kind = (to.format or find_format(to.path)) if to.path else "table"
        name = to.table or to.path or ""
        targets.append(
            Target(step, to.connection, name, kind, to.mode, copy.max_error_percent, copy.diagnostics)
        )
    return targets
