from apps.execution.actions.verify import start_verify
from apps.permissions.members import command_line_member
from tests.support.cast import reload
from tests.support.running import work_off


def verify(workflow, **options):
    """Run Verify, or a repair and the verify run after it, and return the run that was started."""
    run = start_verify(member=command_line_member(workflow.tenant), workflow=workflow, **options)
    work_off()
    return reload(run)
