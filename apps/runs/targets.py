"""The tables and files that a run's definition writes."""

from dataclasses import dataclass

from apps.engine.definition.files import find_format
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.validity import get_valid_definition


@dataclass(frozen=True)
class Target:
    step: str
    connection: str
    dataset: str
    format: str
    mode: str
    max_error_percent: float  # above 0, a partial load is allowed
    diagnostics: bool


def list_targets(member: Member, run: Run) -> list[Target] | None:
    """Return the target of each copy or replicate step, or None if the member may not read the definition."""
    if not member.may(Action.VIEW_OBJECTS, run.type_id):
        return None
    definition, targets = get_valid_definition(run), []
    for step, copy in definition.copies.items() if definition else ():
        to = copy.target
        kind = (to.format or find_format(to.path)) if to.path else "table"
        targets += [
            Target(step, to.connection, name, kind, to.mode, copy.max_error_percent, copy.diagnostics)
            for name in copy.tables or [to.path or ""]
        ]
    for step, one in definition.steps_by_id.items() if definition else ():
        if spec := one.replicate:
            names = ".".join(filter(None, [spec.target.schema_, f"{spec.target.prefix}*"]))
            targets.append(
                Target(
                    step,
                    spec.target.connection,
                    names,
                    "table",
                    "replicate",
                    spec.max_error_percent,
                    spec.diagnostics,
                )
            )
    return targets
