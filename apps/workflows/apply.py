"""Making a tenant's workflows match a set of files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from django.db import transaction

from apps.core.errors import Refused
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.parser import load_definition
from apps.engine.definition.variables import fill_variables
from apps.permissions.models import Member
from apps.workflows.archive import archive_workflow, restore_workflow
from apps.workflows.diff import compare
from apps.workflows.keep_or_reset import RESET, Unanswered
from apps.workflows.models import Workflow
from apps.workflows.names import find_subject, refuse_if_called
from apps.workflows.services import apply_workflow, take_turn
from apps.workflows.streams import find_marks, read_routes
from apps.workflows.validation import InvalidDefinition, check_definition


@dataclass(frozen=True)
class FileSet:
    texts: Mapping[Path, str]
    folders: Sequence[Path] = ()
    label: str = ""  # names the set, where its place on disk varies

    def name_origin(self, file: Path) -> str:
        return f"source:{self.label}" if self.label else str(file.absolute().parent.resolve() / file.name)

    def owns(self, origin: str) -> bool:
        if self.label:
            return origin == f"source:{self.label}"
        return any(Path(origin).is_relative_to(folder.resolve()) for folder in self.folders)


@dataclass(frozen=True)
class Change:
    workflow: Workflow
    kind: str
    difference: str = ""


@dataclass
class Report:
    changes: list[Change] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # if there are any, nothing was saved

    @contextmanager
    def noting(self, place: object) -> Iterator[None]:
        try:
            yield
        except (InvalidDefinition, DefinitionError) as error:
            self.problems += [f"{place}:{problem.line}: {problem.message}" for problem in error.problems]
        except Unanswered as error:
            self.problems += [f"{place}: {one} Add --watermarks {error.choices}." for one in error.changes]
        except Refused as error:
            self.problems.append(f"{place}: {error}")


@transaction.atomic
def apply_files(
    *, member: Member, files: FileSet, variables: Mapping[str, str], prune: bool = False, watermarks: str = ""
) -> Report:
    take_turn(member)
    report, sources = Report(), dict[Path, str]()
    named: dict[str, Path] = {}
    for file, text in files.texts.items():
        with report.noting(file):
            source = fill_variables(text, variables)
            name = load_definition(source).name
            if named.setdefault(name, file) != file:
                check_definition(member=member, source=source, with_calls=False)
                raise Refused(f"{named[name]} also defines the workflow {name}. Rename one of them.")
            sources[file] = source
    workflows = Workflow.objects.filter(tenant=member.tenant_id).select_related("version")
    names_before = set(workflows.filter(archived_at=None).values_list("name", flat=True))
    saved: dict[Path, Change] = {}
    # Renames go first, since another file may take the old name.
    for file in sorted(sources, key=lambda file: not load_definition(sources[file]).renamed_from):
        with report.noting(file), transaction.atomic():
            saved[file] = _apply_file(member, files, file, sources[file], watermarks)
    report.changes = [saved[file] for file in sources if file in saved]
    if not report.problems:
        others = list(workflows.exclude(name__in=named).exclude(managed_from=""))
        gone = [one for one in others if files.owns(one.managed_from)]
        origins = set(map(files.name_origin, saved)) if not files.label else set()
        replaced = [*gone, *(one for one in others if one.managed_from in origins)]
        for file, change in saved.items():
            if change.kind == "created" and watermarks != RESET:
                with report.noting(file):
                    _refuse_unsaid_rename(change.workflow, replaced)
        for workflow in gone:
            if prune and not workflow.archived_at:
                archive_workflow(member=member, workflow=workflow, with_calls=False)
                report.changes.append(Change(workflow, "archived"))
        # Now that all are saved, one may call another whatever their order.
        for file in saved:
            if any(step.workflow for step in load_definition(sources[file]).steps_by_id.values()):
                with report.noting(file):
                    check_definition(member=member, source=sources[file])
        for name in names_before - set(workflows.filter(archived_at=None).values_list("name", flat=True)):
            with report.noting(name):
                refuse_if_called(member, name)
    transaction.set_rollback(bool(report.problems))
    return report


def _apply_file(member: Member, files: FileSet, file: Path, source: str, watermarks: str) -> Change:
    before = find_subject(member, load_definition(source))
    was_archived = bool(before and before.archived_at)
    if before and was_archived:
        restore_workflow(member=member, workflow=before, with_check=False)
    applied = apply_workflow(
        member=member,
        source=source,
        # The tenant's members see this, so the rest of the server's path is left out.
        source_module=str(Path(file.resolve().parent.name, file.name)),
        managed_from=files.name_origin(file),
        watermarks=watermarks,
        with_calls=False,
    )
    old = before.version if before else None
    difference = compare(
        old.source if old else "", source, f"{before} {old}" if old else "nothing", str(file)
    )
    return Change(applied.workflow, "restored" if was_archived else applied.change, difference)


def _refuse_unsaid_rename(new: Workflow, gone: Sequence[Workflow]) -> None:
    ours = [(route.source, route.target) for route in read_routes(new.version).values()]
    for old in gone:
        for step, route in read_routes(old.version).items():
            if (route.source, route.target) in ours and find_marks(old, step).exists():
                raise Refused(
                    f"{new} would load again what {old} has loaded. Add `renamed_from: {old}` to keep the "
                    "watermark, or --watermarks reset to start afresh."
                )
