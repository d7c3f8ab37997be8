"""`towpath import-labkey`."""

from pathlib import Path

import click

from apps.ops.cli.apply import paths_argument


@click.command("import-labkey")
@paths_argument
@click.option(
    "--out", required=True, type=click.Path(file_okay=False, path_type=Path), help="The output folder."
)
@click.option(
    "--map", "mappings", multiple=True, metavar="SCHEMA=CONNECTION", help="A schema's connection. Repeat it."
)
@click.option("--overwrite", is_flag=True, help="Replace workflows in the folder that differ.")
def import_labkey(paths: tuple[Path, ...], out: Path, mappings: tuple[str, ...], overwrite: bool) -> None:
    """Convert LabKey ETL XML to workflows, with a report for each file. Exit 1 if one is unreadable."""
    from apps.interop.labkey.convert import STATUSES, convert_files, count_statuses
    from apps.interop.labkey.etl_xml import MAX_BYTES
    from apps.interop.labkey.names import read_schemas

    found = (file for path in paths for file in (path.rglob("*.[xX][mM][lL]") if path.is_dir() else [path]))
    files = []
    # Sorted, so that files of one name get the same numbers each time.
    for _, path in sorted({file.resolve(): file for file in found}.items()):
        with path.open("rb") as stream:
            files.append((path.as_posix(), stream.read(MAX_BYTES + 1)))
    if not files:
        raise click.ClickException("There is no .xml file there. Look in the module's etls folder.")
    results = convert_files(files, read_schemas(mappings))
    outputs = {out / name: text.encode() for result in results for name, text in result.outputs.items()}
    for path, data in outputs.items():
        if not overwrite and path.suffix == ".yaml" and path.exists() and path.read_bytes() != data:
            raise click.ClickException(
                f"{path} already exists and differs, so nothing was written. "
                "Choose another --out, or add --overwrite."
            )
    out.mkdir(parents=True, exist_ok=True)
    for path, data in outputs.items():
        path.write_bytes(data)
    for result in results:
        click.echo(result.report.partition("\n")[0] + (f" -> {result.name}.yaml" if result.yaml else ""))
        for problem in result.problems:
            click.echo(f"  {' '.join(problem.split())}")
    counts = count_statuses(results)
    totals = " ".join(f"{label}: {counts[status]}." for status, label in STATUSES.items())
    click.echo(f"{totals} The workflows and their reports are in {out}.")
    if counts["unreadable"]:
        raise click.exceptions.Exit(1)
