"""The `towpath` command. A command parses its input, calls a service and presents the result.

Commands import Django and the apps when they run: models need Django set up first, and help needs neither.
"""

import click

from apps.ops.cli import (
    agent_run,
    agents,
    alter,
    apply,
    backfills,
    backups,
    causes,
    connections,
    database,
    health,
    keys,
    labkey,
    processes,
    provision,
    resets,
    runs,
    search,
    status,
    tenants,
    triggers,
    users,
    verify,
    workflows,
)
from apps.ops.cli.errors import PlainErrors


@click.group(cls=PlainErrors, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="towpath", prog_name="towpath", message="%(prog)s %(version)s")
def main() -> None:
    """Run and watch ETL workflows. Data lives in $TOWPATH_HOME (~/.towpath unless set)."""


agents.agent.add_command(agent_run.run)
for command in (
    processes.up,
    processes.web,
    processes.worker,
    processes.beat,
    health.health,
    tenants.tenant,
    provision.provision,
    users.user,
    users.token,
    connections.connection,
    apply.apply,
    workflows.workflow,
    apply.schema,
    labkey.import_labkey,
    triggers.schedule,
    agents.agent,
    runs.run,
    runs.list_runs,
    status.status,
    search.search,
    runs.stop,
    runs.restart,
    causes.cause,
    backfills.backfill,
    backfills.calendar,
    verify.verify,
    resets.reset,
    resets.undo,
    resets.watermark,
    alter.alter,
    keys.keys,
    backups.backup,
    backups.restore,
    backups.reconcile,
    database.migrate,
    database.manage,
):
    main.add_command(command)
