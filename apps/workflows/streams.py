"""Tracks which ledger stream each copy uses from version to version, through renames and other changes."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cache
from typing import Any
from urllib.parse import urlencode

from django.db import transaction
from django.db.models import Max, Q, QuerySet

from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.workflow import Definition
from apps.workflows.copy_changes import CopyChange, compare_copies
from apps.workflows.keep_or_reset import KEEP, RESET, Question, explain_reset
from apps.workflows.models import Version, Watermark, Workflow
from apps.workflows.validity import get_valid_definition

STEP_RENAMED = "A step has been renamed since, and would run again. Restart with the run's own version."


@dataclass(frozen=True)
class StreamBinding:
    """A copy's stream, source and target in one version. A removed step's is kept in case it returns."""

    name: str  # in the ledger
    source: list[str | None]  # the connection first
    target: list[str | None]  # the connection, table and path
    split: list[str]  # the loops and parameters that give it several watermarks
    turns: list[dict[str, Any]] = field(default_factory=list)  # the keep-or-reset choices, oldest first
    is_removed: bool = False
    # By name, its connections' addresses before they were deleted, or were changed while the step was
    # removed.
    locations: dict[str, str] = field(default_factory=dict)
    altered_at: int = 0  # when a change that may alter the source's values was last kept
    is_replicate: bool = False  # Its tables each have a stream, and it never needs a keep-or-reset choice.

    def keep_watermark(self, connection: str | None, table: str | None, **more: bool) -> "StreamBinding":
        """Have the next write take over the watermark of a former target."""
        choice = {"epoch": self._make_epoch(), "connection": connection, "table": table, **more}
        return replace(self, turns=[*self.turns, choice])

    def reset_watermark(self) -> "StreamBinding":
        return replace(self, turns=[{"epoch": self._make_epoch()}])

    def _make_epoch(self) -> int:
        return max([time.time_ns() // 1000, *(choice["epoch"] + 1 for choice in self.turns)])


def read_bindings(version: Version | None) -> dict[str, StreamBinding]:
    return {step: StreamBinding(**binding) for step, binding in (version.routes if version else {}).items()}


def find_binding(version: Version | None, step: str) -> StreamBinding | None:
    binding = version and version.routes.get(step)
    return StreamBinding(**binding) if binding else None


def name_in_ledger(version: Version | None, step: str) -> str:
    return binding.name if (binding := find_binding(version, step)) else step


def filter_watermarks(workflow: Workflow, step: str) -> QuerySet[Watermark]:
    # Not `startswith`, which ignores case on SQLite.
    return workflow.watermarks.filter(stream__regex=rf"^{re.escape(step)}(\[|$)")


def has_committed(workflow: Workflow, step: str, binding: StreamBinding, *, with_rows: bool) -> bool:
    """Return whether the step has committed since its last reset.

    Watermarks do not show this: rows whose cursor is NULL, for one, are loaded and leave none.
    """
    resets = workflow.runs.filter(scope="reset", status="success", system_steps__0__has_key="reset")
    resets = resets.exclude(system_steps__0__reset__has_key="table")
    moments = [resets.aggregate(last=Max("finished_at"))["last"] or workflow.created_at]
    moments += [
        datetime.fromtimestamp(choice["epoch"] / 1e6, UTC)
        for choice in binding.turns
        if "connection" not in choice
    ]
    commits = Q(
        nodes__step=step,
        nodes__kind="copy",
        nodes__version__workflow=workflow,
        nodes__status__in=("success", "warning"),
        nodes__error_code="",
        nodes__loaded__gte=int(with_rows),
        nodes__finished_at__gt=max(moments),
    )
    return workflow.runs.filter(commits, undone_at=None).exclude(scope="test").exists()


def is_running(workflow: Workflow) -> bool:
    """Return whether the workflow is running, by itself or nested in another."""
    active = workflow.tenant.runs.active().exclude(scope__in=["test", "verify"])
    nesting = Q(nodes__callee__workflow=workflow, nodes__status__in=("running", "stopping"))
    return active.filter(workflow=workflow).exists() or active.filter(nesting).exists()


class BindingPlanner:
    """Works out the stream bindings of a workflow's next version. Create it outside the transaction."""

    def __init__(self, workflow: Workflow, definition: Definition) -> None:
        self.workflow, self.definition = workflow, definition
        self.fresh = {step: _make_binding(definition, step) for step in definition.loads}
        # Parsing and comparing are slow, so they are done now.
        self._parse, self._compare = cache(get_valid_definition), cache(self._compare_with_last)
        for step, binding in read_bindings(workflow.version).items():
            if step in definition.copies and not binding.is_replicate:
                self._compare(binding.name, step)

    def preview(self, question: Question, *, is_draft: bool = False) -> dict[str, Any]:
        """Return what `plan` would, or raise, and leave the watermarks as they are."""
        with transaction.atomic():
            routes = self.plan(question, is_draft=is_draft)
            transaction.set_rollback(True)
        return routes

    def plan(self, question: Question, *, is_draft: bool = False) -> dict[str, Any]:
        """Return the bindings, and rename or delete watermarks to match. A refusal must roll this back."""
        workflow, definition, fresh = self.workflow, self.definition, self.fresh
        if workflow.version:
            workflow.version.refresh_from_db(fields=["routes"])  # A changed connection rewrites them.
        old = read_bindings(workflow.version)
        for step in fresh:
            former = definition.steps_by_id[step].renamed_from or ""
            if former in old and (step not in old or (old[step].is_removed and not old[former].is_removed)):
                _rename(workflow, old, former, step)
        for step, binding in fresh.items():
            if step in old and old[step].is_replicate != binding.is_replicate:
                # Another kind of step starts a new stream. The former name in the ledger stays taken.
                old[f"{step}~{len(old)}"] = old[step]
                del old[step]
                filter_watermarks(workflow, step).delete()
            if step not in old and (gone := _find_probable_rename(workflow, old, fresh, binding)):
                if binding.is_replicate:
                    _rename(workflow, old, gone, step)
                    continue
                question.add(
                    f"The step `{step}` writes to {_format_place(binding.target)} in the place of `{gone}`.",
                    explain_reset(definition.copies[step]),
                )
                if question.answer != RESET:
                    _rename(workflow, old, gone, step)
        routes = {step: replace(binding, is_removed=True) for step, binding in old.items()}
        for step, binding in fresh.items():
            if before := old.get(step):
                routes[step] = self._update(step, before, question, is_draft=is_draft)
                continue
            taken = {one.name for one in routes.values()}
            # With the former name, a portal that is rebuilt from the files finds the stream again.
            name = definition.steps_by_id[step].renamed_from or step
            name = step if name in taken or name in fresh else name
            routes[step] = replace(binding, name=f"{name}~{len(routes)}" if name in taken else name)
        question.require_answer()
        return {step: dict(vars(binding)) for step, binding in routes.items()}

    def _update(
        self, step: str, before: StreamBinding, question: Question, *, is_draft: bool
    ) -> StreamBinding:
        """Return an existing step's binding, with the keep-or-reset answer applied if the step changed."""
        if before.is_replicate:
            return self._update_replicate(step, before)
        workflow, copy = self.workflow, self.definition.copies[step]
        binding = replace(
            self.fresh[step], name=before.name, turns=before.turns, altered_at=before.altered_at
        )
        change, was_incremental = self._compare(before.name, step)
        if not (summary := _describe_change(before, binding, change, _list_moved(workflow, before))):
            return binding
        if (copy.incremental or was_incremental) and not is_draft and is_running(workflow):
            raise Refused(
                f"The step `{step}` {summary} while {workflow} is running. Wait for it, or stop it."
            )
        is_same_target = before.target == binding.target and not change.is_scope_changed
        # Reading every row again harms only an append, and only in a target that it has loaded.
        may_repeat = copy.target.mode == "append" and is_same_target
        can_keep = not change.cursor and before.split == binding.split
        watermarks = filter_watermarks(workflow, step)
        if not (has_watermark := watermarks.exists()):
            if not (was_incremental or (copy.incremental and may_repeat)):
                return binding
            if not has_committed(workflow, step, before, with_rows=not change.cursor):
                return binding
        # A test run changes nothing, so it need not ask where there is no choice.
        if (copy.incremental or (was_incremental and may_repeat)) and (can_keep or not is_draft):
            question.add(
                f"The step `{step}` has {'a watermark' if has_watermark else 'run before'}, and {summary}.",
                "" if can_keep else "It cannot keep its place, and must read every row again.",
                explain_reset(copy, can_keep=can_keep) if is_same_target else "",
                _explain_keep(copy) if can_keep and change.alters_source_values else "",
                _explain_former_values(workflow, step) if change.may_hide_values else "",
                can_keep=can_keep,
            )
        if question.answer != KEEP or not (copy.incremental and can_keep):
            watermarks.delete()
            return binding.reset_watermark()
        if change.alters_source_values or change.has_new_inputs or before.source[:2] != binding.source[:2]:
            binding = replace(binding, altered_at=max(time.time_ns() // 1000, binding.altered_at + 1))
        return binding if is_same_target else binding.keep_watermark(before.target[0], before.target[1])

    def _update_replicate(self, step: str, before: StreamBinding) -> StreamBinding:
        """Return a replicate step's binding. A table whose copy has changed compares in full by itself."""
        binding = replace(self.fresh[step], name=before.name)
        is_moved = (before.source[0], before.target) != (binding.source[0], binding.target)
        if is_moved or step not in self.definition.steps_with_watermarks:
            filter_watermarks(self.workflow, step).delete()
        return binding

    def _compare_with_last(self, stream: str, step: str) -> tuple[CopyChange, bool]:
        """Compare a step with the last one that had this stream, and say whether that was incremental."""
        version, former = next(
            (
                (version, former)
                for version in _list_versions(self.workflow)
                for former, one in version.routes.items()
                if one["name"] == stream and not one["is_removed"]
            ),
            (None, ""),
        )
        if not (earlier := self._parse(version)):
            # A definition that is no longer valid can be compared only by its binding.
            return CopyChange([], "", is_scope_changed=False), True
        change = compare_copies(earlier, former, self.definition, step)
        return change, bool(earlier.copies[former].incremental)


def _explain_keep(copy: CopySpec) -> str:
    """Warn that keep may repeat rows where a changed file's rows are identified only by their values."""
    assert copy.incremental
    if copy.target.mode == "append" and copy.incremental.changed_files == "new_rows":
        return "Keep appends once more any row that the step reads again and now finds other values in."
    return ""


def _explain_former_values(workflow: Workflow, step: str) -> str:
    """Say where, besides the target, values remain that the step may now leave out or overwrite."""
    has_rejects = workflow.tenant.runs.filter(
        reject_parts__file__gt="",
        reject_parts__node__step=step,
        reject_parts__node__version__workflow=workflow,
    ).exists()
    places = {
        "what Undo keeps, until you use Truncate and Reset": workflow.version and workflow.version.undo,
        "the rejected rows of earlier runs, until you delete those runs": has_rejects,
    }
    found = ", and in ".join(place for place, is_so in places.items() if is_so)
    return found and f"With either answer, former values also stay in {found}."


def _list_versions(workflow: Workflow) -> Iterator[Version]:
    """Yield the saved versions, newest first. The newest takes no query."""
    if workflow.version:
        yield workflow.version
        yield from workflow.saved_versions.iterator()


def _list_moved(workflow: Workflow, binding: StreamBinding) -> list[str]:
    if not binding.locations:
        return []
    connections = Connection.objects.filter(tenant=workflow.tenant_id, name__in=binding.locations)
    return [one.name for one in connections if one.location != binding.locations[one.name]]


def explain_unsafe_restart(version: Version, *, newest: bool) -> str:
    """Return why restarting a run of this version would load duplicate or outdated rows, or ""."""
    latest = version.workflow.version
    if latest is None or latest == version:
        return ""
    now = {binding.name: (step, binding) for step, binding in read_bindings(latest).items()}
    for step, binding in read_bindings(version).items():
        later_step, later = now.get(binding.name, (step, binding))
        if newest and later_step != step and not binding.is_removed:
            return STEP_RENAMED
        if not newest and _is_replicate_changed(version, step, latest, later_step):
            return "What a replicate step loads, or where, has changed since. Use the newest version."
        if newest or not (copy := version.definition.copies.get(step)) or not copy.incremental:
            continue
        is_changed = later.turns != binding.turns or later.source != binding.source
        if not is_changed and (current := get_valid_definition(latest)) and later_step in current.copies:
            change = compare_copies(version.definition, step, current, later_step)
            is_changed = bool(change.keys or change.cursor)
        if is_changed:
            return "What an incremental step loads, or where, has changed since. Use the newest version."
    if newest:
        steps = version.definition.steps_by_id
        if any(
            one.renamed_from in steps and one.id not in steps
            for one in latest.definition.steps_by_id.values()
        ):
            return STEP_RENAMED
    return ""


def _is_replicate_changed(version: Version, step: str, latest: Version, later_step: str) -> bool:
    """Return whether the older step would write what the newest does not, such as values without a mask."""
    old, current = version.definition.replicates.get(step), get_valid_definition(latest)
    new = current.replicates.get(later_step) if current else None
    if not (old and new):
        return False
    log = old.log.model_copy(update={"max_retained": new.log.max_retained})
    return old.model_copy(update={"parallel": new.parallel, "log": log}) != new


def _make_binding(definition: Definition, step: str) -> StreamBinding:
    copy = definition.loads[step]
    if isinstance(copy, ReplicateSpec):
        to = copy.target
        return StreamBinding(
            step,
            [copy.source.connection, ", ".join(copy.source.tables)],
            [to.connection, ".".join(filter(None, [to.schema_, f"{to.prefix}*"])), None],
            [],
            is_replicate=True,
        )
    source, runs = copy.source, copy.incremental and copy.incremental.runs
    asked = f"?{urlencode(sorted(source.http.query.items()), doseq=True)}" if source.http else ""
    path = source.path and source.path + asked.rstrip("?")
    reads = [source.connection, source.table or source.stream, source.query, path, copy.where]
    around = (definition.steps_by_id.get(one) for _, one in definition.outline.places[step].chain)
    loops = [f"loop {one.for_each.key or ''}" for one in around if one and one.for_each]
    own = sorted(name for name, parameter in definition.parameters.items() if parameter.own_watermark)
    return StreamBinding(
        step,
        [text and " ".join(text.split()) for text in (*reads, (runs.table or runs.query) if runs else None)],
        [copy.target.connection, copy.target.table, copy.target.path],
        [*own, *loops],
    )


def _describe_change(
    before: StreamBinding, after: StreamBinding, change: CopyChange, moved: list[str]
) -> str:
    old_source, new_source = _format_place(before.source), _format_place(after.source)
    old_target, new_target = _format_place(before.target), _format_place(after.target)
    changes = {
        f"reads {new_source} instead of {old_source}": before.source != after.source,
        f"writes to {new_target} instead of {old_target}": before.target != after.target,
        f"finds {' and '.join(moved)} at another address": moved,
        change.cursor: change.cursor,
        "keeps its watermarks by other loops or parameters": before.split != after.split,
        f"differs in {', '.join(change.keys)}": change.keys,
    }
    found = [summary for summary, is_so in changes.items() if is_so]
    return f"now {' and '.join(found)}" if found else ""


def _format_place(place: list[str | None]) -> str:
    return f"{place[0]}: {', '.join(part[:80] for part in place[1:] if part)}"


def _find_probable_rename(
    workflow: Workflow, old: dict[str, StreamBinding], fresh: dict[str, StreamBinding], binding: StreamBinding
) -> str:
    """Return the removed step that a new one probably renames. One with the same source comes first."""
    gone = [step for step, one in old.items() if step not in fresh and one.target == binding.target]
    gone = [step for step in gone if not old[step].is_removed or old[step].source == binding.source]
    gone = [step for step in gone if old[step].is_replicate == binding.is_replicate]
    if binding.is_replicate:
        return next((step for step in gone if old[step].source == binding.source), "")
    gone.sort(key=lambda step: old[step].source != binding.source)
    return next((step for step in gone if filter_watermarks(workflow, step).exists()), "")


def _rename(workflow: Workflow, routes: dict[str, StreamBinding], former: str, step: str) -> None:
    if step in routes:  # A removed step had this id. Its name in the ledger stays taken.
        routes[f"{step}~{len(routes)}"] = routes[step]
        filter_watermarks(workflow, step).delete()
    routes[step] = routes.pop(former)
    for mark in list(filter_watermarks(workflow, former)):
        mark.stream = step + mark.stream.removeprefix(former)
        mark.save(update_fields=["stream"])
