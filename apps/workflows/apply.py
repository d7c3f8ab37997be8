"""Makes tenants' workflows match a set of files."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from apps.core.db.locks import retry_on_deadlock
from apps.core.errors import Refused
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.variables import Variables, fill_variables
from apps.engine.definition.workflow import Definition
from apps.permissions.models import Member
from apps.workflows.after.graph import Graph
from apps.workflows.archive import set_archived
from apps.workflows.diff import compare
from apps.workflows.keep_or_reset import RESET, Question, Unanswered
from apps.workflows.models import Workflow
from apps.workflows.names import build_workflow, find_workflow, load_workflows, refuse_if_called
from apps.workflows.nested import list_calls
from apps.workflows.services import Save, validate_then_lock
from apps.workflows.streams import filter_watermarks, read_bindings
from apps.workflows.validation import InvalidDefinition, check_definition


@dataclass(frozen=True)
class FileSet:
    texts: Mapping[Path, str]
    folders: Sequence[Path] = ()
    label: str = ""  # identifies the set, where its path on disk varies

    def name_origin(self, file: Path) -> str:
        return f"source:{self.label}" if self.label else str(file.absolute().parent.resolve() / file.name)

    def owns(self, origin: str) -> bool:
        if self.label:
            return origin == f"source:{self.label}"
        return any(Path(origin).is_relative_to(folder.resolve()) for folder in self.folders)


class InvalidFiles(Refused):
    def __init__(self, by_tenant: Sequence[tuple[str, str]]) -> None:
        super().__init__(
            "\n".join(["Nothing was saved.", *(f"{text} (tenant {slug})" for slug, text in by_tenant)])
        )
        self.by_tenant = by_tenant


class Change(NamedTuple):
    name: str
    workflow: Workflow
    kind: str
    difference: str = ""


@retry_on_deadlock
def apply_files(
    *,
    members: Sequence[Member],
    files: FileSet,
    variables: Variables,
    prune: bool = False,
    watermarks: str = "",
    dry_run: bool = False,
) -> list[Change]:
    """Save the files for each member's tenant: all of them, or none if any has a problem."""

    def validate() -> list[_TenantApply]:
        tenants = [_TenantApply(member, files, watermarks) for member in members]
        for tenant in tenants:
            tenant.check_files(variables.find(tenant.member.tenant.slug), dry_run=dry_run)
            if not tenant.problems:
                tenant.check_together(prune=prune)
        _refuse_if_problems(tenants)
        return tenants

    if dry_run:
        tenants = validate()
    else:
        with validate_then_lock(members, validate) as tenants:
            for tenant in tenants:
                tenant.write()
            _refuse_if_problems(tenants)
    return [change for tenant in tenants for change in tenant.changes]


class _TenantApply:
    """Validates the files for one tenant, and then writes them."""

    def __init__(self, member: Member, files: FileSet, watermarks: str) -> None:
        self.member, self.files, self.watermarks = member, files, watermarks
        self.unmatched = load_workflows(member)  # those that no file has defined so far
        self.saves: dict[Path, Save] = {}  # in the order of writing
        self.origins = {file: files.name_origin(file) for file in files.texts}
        # The tenant's members see this, so the rest of the server's path is left out.
        self.modules = {file: str(Path(file.resolve().parent.name, file.name)) for file in files.texts}
        self.pruned: list[Workflow] = []
        self.changes: list[Change] = []
        self.problems: list[str] = []

    def check_files(self, variables: Mapping[str, str], *, dry_run: bool) -> None:
        valid: dict[str, tuple[Path, str, Definition]] = {}
        for file, text in self.files.texts.items():
            with self._collect_problems(file):
                source = fill_variables(text, variables)
                definition = check_definition(member=self.member, source=source, with_calls=False)
                if (name := definition.name) in valid:
                    raise Refused(f"{valid[name][0]} also defines the workflow {name}. Rename one of them.")
                valid[name] = file, source, definition
        prefixes = {one.stream_prefix for one in self.unmatched.values()}
        # Renames go first, since another file may take the old name.
        for file, source, definition in sorted(valid.values(), key=lambda one: not one[2].renamed_from):
            with self._collect_problems(file):
                if found := find_workflow(self.unmatched, definition):
                    del self.unmatched[found.name]
                workflow = found or build_workflow(self.member, definition, prefixes)
                save = self.saves[file] = Save(self.member, source, definition, workflow)
                if dry_run and found and save.planner:
                    save.planner.preview(Question(self.watermarks))
        self.changes = [self._describe(file) for file in self.files.texts if file in self.saves]

    def check_together(self, *, prune: bool) -> None:
        """Check renames, removals, calls and inputs against the workflows as they will be once written."""
        pending: dict[str, Definition | None] = {s.definition.name: s.definition for s in self.saves.values()}
        others = [one for one in self.unmatched.values() if one.managed_from]
        gone = [one for one in others if self.files.owns(one.managed_from)]
        origins = set() if self.files.label else set(self.origins.values())
        replaced = [*gone, *(one for one in others if one.managed_from in origins)]
        self.pruned = [one for one in gone if prune and not one.archived_at]
        self.changes += [Change(one.name, one, "archived") for one in self.pruned]
        before = [*self.pruned, *(save.workflow for save in self.saves.values())]
        given_up = [one.name for one in before if one.name not in pending]
        pending |= dict.fromkeys(given_up)
        graph = Graph(self.member.tenant_id, pending)
        for file, save in self.saves.items():
            with self._collect_problems(file):
                if save.change == "created" and self.watermarks != RESET:
                    _refuse_undeclared_rename(save, replaced)
                if graph.inputs or list_calls(save.definition):
                    check_definition(member=self.member, source=save.source, graph=graph)
        for name in given_up:
            with self._collect_problems(name):
                refuse_if_called(self.member, name, pending)

    def write(self) -> None:
        for file, save in self.saves.items():
            with self._collect_problems(file):
                set_archived(self.member, save.workflow, archived=False)
                save.write(Question(self.watermarks), self.modules[file], self.origins[file])
        for workflow in self.pruned:
            set_archived(self.member, workflow, archived=True)

    def _describe(self, file: Path) -> Change:
        save = self.saves[file]
        workflow, old = save.workflow, save.workflow.version
        label = f"{workflow} {old}" if old else "nothing"
        difference = compare(old.source if old else "", save.source, label, str(file))
        return Change(
            save.definition.name, workflow, "restored" if workflow.archived_at else save.change, difference
        )

    @contextmanager
    def _collect_problems(self, place: object) -> Iterator[None]:
        try:
            yield
        except (InvalidDefinition, DefinitionError) as error:
            self.problems += [f"{place}:{problem.line}: {problem.message}" for problem in error.problems]
        except Unanswered as error:
            self.problems += [f"{place}: {one} Add --watermarks {error.choices}." for one in error.changes]
        except Refused as error:
            self.problems.append(f"{place}: {error}")


def _refuse_if_problems(tenants: Sequence[_TenantApply]) -> None:
    if problems := [(one.member.tenant.slug, text) for one in tenants for text in one.problems]:
        raise InvalidFiles(problems)


def _refuse_undeclared_rename(new: Save, gone: Sequence[Workflow]) -> None:
    assert new.planner
    ours = [(binding.source, binding.target) for binding in new.planner.fresh.values()]
    for old in gone:
        for step, binding in read_bindings(old.version).items():
            if (binding.source, binding.target) in ours and filter_watermarks(old, step).exists():
                raise Refused(
                    f"{new.workflow} would load again what {old} has loaded. Add `renamed_from: {old}` to "
                    "keep the watermark, or --watermarks reset to start afresh."
                )
