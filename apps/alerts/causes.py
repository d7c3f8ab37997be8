"""Give incidents their runs' own errors and warnings. Those may quote a row, so no channel gets them."""

from collections.abc import Sequence

from apps.alerts.models import Incident, Kind
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.models import Member
from apps.runs.models import Run

# The other kinds' reasons say all there is to say.
KINDS_WITH_CAUSES = (
    *(Kind.FAILED, Kind.VERIFY_FAILED, Kind.BACKFILL_FAILED),
    *(Kind.REJECTED, Kind.CHECK_WARNING, Kind.SKIPPED),
)


def attach_causes(member: Member | None, incidents: Sequence[Incident]) -> None:
    """Set `cause` on the open incidents, as far as the member may see it. None is the site console."""
    wanted = [one for one in incidents if one.run_id and one.kind in KINDS_WITH_CAUSES and not one.closed_at]
    visible = Run.objects.restrict(member) if member else Run.objects.all()
    runs = visible.only("error", "error_code", "error_step", "warning").in_bulk(
        [one.run_id for one in wanted]
    )
    reveal_errors(member, runs.values())
    for one in wanted:
        if run := runs.get(one.run_id):
            one.cause = run.error or run.warning
