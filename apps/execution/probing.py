"""Whether only new rows could give a run anything to do. If so, a worker looks for some first."""

from apps.engine.definition.workflow import Definition
from apps.nodes.models import Kind
from apps.runs.models import Run, Scope
from apps.runs.status import SUCCEEDED, Status


def can_be_idle(definition: Definition) -> bool:
    copies = definition.copies
    if not copies or not all(copy.incremental for copy in copies.values()):
        return False
    # What a loop or a nested workflow would copy is not known until it runs.
    nests = any(step.kind == Kind.WORKFLOW for step in definition.steps_by_id.values())
    return not nests and not any(map(definition.is_in_loop, copies))


def repeats_a_success(run: Run) -> bool:
    scopes = [Scope.WORKFLOW, Scope.RESET, Scope.UNDO]
    earlier = run.workflow.runs.history().filter(scope__in=scopes, pk__lt=run.pk)
    last = earlier.exclude(status=Status.SKIPPED).first()
    return (
        last is not None
        and last.status in SUCCEEDED
        and (last.scope, last.version_id, last.parameters) == (run.scope, run.version_id, run.parameters)
    )
