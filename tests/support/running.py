"""Running workflows in the test's own process, through the same claims as a worker."""

from apps.execution.dispatch import claim_node
from apps.execution.starting import start_run
from apps.execution.working import work_on
from apps.permissions.members import command_line_member
from tests.support.cast import reload
from tests.support.waiting import wait_for


def start(workflow, **options):
    return start_run(member=command_line_member(workflow.tenant), workflow=workflow, **options)


def work_off(agent="default"):
    """Work until nothing is ready. The test needs `transactional_db`, since the heartbeat is a thread."""
    while node := claim_node(agent):
        work_on(node)


def run_now(workflow, **options):
    run = start(workflow, **options)
    work_off()
    return reload(run)


def wait_until_ended(run, timeout=30):
    wait_for(lambda: not reload(run).is_active, timeout=timeout)
    return reload(run)


def list_statuses(run):
    return dict(run.nodes.filter(is_current=True).values_list("path", "status"))


def read_log(run):
    return "\n".join(run.log.values_list("message", flat=True))
