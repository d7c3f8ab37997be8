"""`towpath apply` and `towpath workflow`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from config.cli.tables import print_table
from config.cli.tenants import in_tenant

if TYPE_CHECKING:
    from apps.permissions.models import Member
    from apps.workflows.services import Applied


@click.command()
@click.argument(
    "files",
    metavar="FILE...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
)
@in_tenant
def apply(member: "Member", files: tuple[Path, ...]) -> None:
    """Save workflows from YAML files: all, or none if one is wrong."""
    from django.db import transaction

    from apps.workflows.services import InvalidDefinition, check_definition

    saved: dict[Path, Applied] = {}
    problems: list[str] = []
    with transaction.atomic():
        for file in dict.fromkeys(files):
            try:
                applied = _apply_file(member, file)
            except InvalidDefinition as error:
                problems += [f"{file}:{problem.line}: {problem.message}" for problem in error.problems]
            except UnicodeDecodeError:
                problems.append(f"{file}: This is not UTF-8 text. Save it as UTF-8.")
            else:
                problems += [
                    f"{file}: {other} also defines the workflow {applied.workflow}. Rename one of them."
                    for other, earlier in saved.items()
                    if earlier.workflow == applied.workflow
                ]
                saved[file] = applied
        # Now that all are saved, one may call another whatever their order.
        for file in saved:
            try:
                check_definition(member=member, source=file.read_text(encoding="utf-8-sig"))
            except InvalidDefinition as error:
                problems += [f"{file}:{problem.line}: {problem.message}" for problem in error.problems]
        if problems:
            raise click.ClickException("\n".join(["Nothing was saved.", *problems]))
    for applied in saved.values():
        click.echo(f"{applied.workflow}: {applied.change} ({applied.workflow.version})")


def _apply_file(member: "Member", file: Path) -> "Applied":
    from apps.workflows.services import apply_workflow

    # The tenant's members see this, so the rest of the server's path is left out.
    module = str(Path(file.resolve().parent.name, file.name))
    return apply_workflow(
        member=member, source=file.read_text(encoding="utf-8-sig"), source_module=module, with_calls=False
    )


@click.group()
def workflow() -> None:
    """List workflows."""


@workflow.command("list")
@in_tenant
def list_workflows(member: "Member") -> None:
    """List a tenant's workflows, each with the status of its last run."""
    from apps.runs.latest import find_latest_runs
    from apps.workflows.models import Workflow

    workflows = list(Workflow.objects.restrict(member).select_related("version"))
    latest = find_latest_runs(member, workflows)
    rows = [
        (one.name, one.type_id, one.version, run.status if (run := latest[one.pk].run) else "never run")
        for one in workflows
    ]
    print_table(
        ("Name", "Type", "Version", "Last status"), rows, empty="No workflows yet. Try `towpath apply`."
    )
