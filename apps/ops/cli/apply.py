"""`towpath apply` and `towpath schema`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from apps.ops.cli.database import open_portal
from apps.ops.cli.lookups import find_member
from apps.ops.cli.slots import release_slots

if TYPE_CHECKING:
    from apps.engine.definition.variables import Variables
    from apps.workflows.apply import FileSet

paths_argument = click.argument(
    "paths",
    metavar="FILE_OR_FOLDER...",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
)
watermarks_option = click.option(
    "--watermarks",
    type=click.Choice(["keep", "reset"]),
    help="Keep or reset the watermark of each step whose rows, source or target this changes.",
)


@contextmanager
def explain_watermarks_option() -> Iterator[None]:
    """Report an unanswered keep-or-reset question as an error that names --watermarks."""
    from apps.workflows.keep_or_reset import Unanswered

    try:
        yield
    except Unanswered as error:
        raise click.ClickException(
            "\n".join([*error.changes, f"Add --watermarks {error.choices}."])
        ) from None


@click.command()
@paths_argument
@click.option(
    "--tenant", "slugs", multiple=True, metavar="SLUG", help="A tenant to apply to. Repeat it for more."
)
@click.option("--all-tenants", is_flag=True, help="Apply to every tenant.")
@click.option(
    "--vars",
    "variables_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file of each tenant's variables. By itself, it applies to the tenants that it lists.",
)
@click.option("--check", is_flag=True, help="Show the difference and save nothing. Exit 1 if there is one.")
@click.option(
    "--prune", is_flag=True, help="Archive the workflows that were removed from this folder or source."
)
@click.option("--source", default="", metavar="NAME", help="A name for this set of files, for --prune.")
@watermarks_option
def apply(
    paths: tuple[Path, ...],
    slugs: tuple[str, ...],
    all_tenants: bool,
    variables_file: Path | None,
    check: bool,
    prune: bool,
    source: str,
    watermarks: str | None,
) -> None:
    """Save workflows from YAML files: all, or none if one is wrong."""
    if slugs and all_tenants:
        raise click.UsageError("Give either --tenant or --all-tenants.")
    if prune and not all(path.is_dir() for path in paths):
        raise click.UsageError("--prune needs folders, since single files do not show what was removed.")
    open_portal()
    from apps.execution.triggers.after.links import Links
    from apps.tenants.models import Tenant
    from apps.workflows.apply import apply_files

    known = list(Tenant.objects.filter(deleting_since=None).order_by("slug").values_list("slug", flat=True))
    files, variables = _read_files(paths, variables_file, source), _read_variables(variables_file, known)
    if not (slugs or all_tenants or variables.tenants):
        raise click.UsageError("Give --tenant, --all-tenants, or --vars with a file that lists tenants.")
    chosen = known if all_tenants else sorted(set(slugs or variables.tenants))
    members = [find_member(slug) for slug in chosen]
    links = {member.tenant_id: Links(member) for member in members}
    changes = apply_files(
        members=members,
        files=files,
        variables=variables,
        prune=prune,
        watermarks=watermarks or "",
        dry_run=check,
    )
    for change in changes:
        name = f"{change.workflow.tenant.slug}/{change.name}" if len(slugs) != 1 else change.name
        if not check:
            click.echo(f"{name}: {change.kind} ({change.workflow.version})")
            for warning in links[change.workflow.tenant_id].list_warnings(change.workflow):
                click.echo(f"{name}: {warning}", err=True)
        elif change.kind != "unchanged":
            click.echo(f"{name}: would be {change.kind}\n{change.difference}".strip())
    if check and any(change.kind != "unchanged" for change in changes):
        raise click.exceptions.Exit(1)
    if check:
        click.echo("No difference.")
    else:
        release_slots(*{change.workflow.tenant_id for change in changes})


def _read_files(paths: tuple[Path, ...], variables_file: Path | None, label: str) -> "FileSet":
    from apps.workflows.apply import FileSet
    from apps.workflows.files import list_definition_files, read_text_file

    files = {file.resolve(): file for path in paths for file in list_definition_files(path, variables_file)}
    return FileSet(
        {file: read_text_file(file) for file in files.values()}, [one for one in paths if one.is_dir()], label
    )


def _read_variables(file: Path | None, slugs: list[str]) -> "Variables":
    from apps.engine.definition.document import DefinitionError
    from apps.engine.definition.variables import read_variables
    from apps.workflows.files import read_text_file

    try:
        return read_variables(read_text_file(file) if file else "", slugs)
    except DefinitionError as error:
        raise click.ClickException(f"{file}:{error.problems[0].line}: {error.problems[0].message}") from None


@click.command()
def schema() -> None:
    """Print the JSON Schema of a definition, for your editor."""
    from apps.engine.definition.schema import make_schema

    click.echo(json.dumps(make_schema(), indent=2))
