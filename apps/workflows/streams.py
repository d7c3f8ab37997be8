"""Which stream each copy follows from version to version, through renames and new sources or targets."""

import re
import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any
from urllib.parse import urlencode

from django.db.models import QuerySet

from apps.engine.definition.workflow import Definition
from apps.tenants.errors import Refused
from apps.workflows.models import Version, Watermark, Workflow

KEEP, RESET = ANSWERS = ("keep", "reset")


@dataclass(frozen=True)
class Route:
    """What a version records about a copy. That of a removed step is handed on, in case it comes back."""

    name: str  # in the ledger
    source: list[str | None]
    target: list[str | None]  # the connection, table and path
    split: list[str]  # what gives it several watermarks
    turns: list[dict[str, Any]] = field(default_factory=list)  # the fields of each `Turn`
    is_removed: bool = False


class Unanswered(Refused):
    def __init__(self, changes: list[str]) -> None:
        super().__init__(" ".join([*changes, "Set `watermarks` to keep or reset."]))
        self.changes = changes


def read_routes(version: Version | None) -> dict[str, Route]:
    return {step: Route(**route) for step, route in (version.routes if version else {}).items()}


def find_route(version: Version | None, step: str) -> Route | None:
    route = version and version.routes.get(step)
    return Route(**route) if route else None


def name_in_ledger(version: Version | None, step: str) -> str:
    return route.name if (route := find_route(version, step)) else step


def find_marks(workflow: Workflow, step: str) -> QuerySet[Watermark]:
    # Not `startswith`, which ignores case on SQLite.
    return workflow.watermarks.filter(stream__regex=rf"^{re.escape(step)}(\[|$)")


def plan_routes(workflow: Workflow, definition: Definition, answer: str) -> dict[str, Any]:
    """The next version's routes. Call it in the transaction that saves that, which a refusal must undo."""
    old = read_routes(workflow.version)
    fresh = {step: _trace(definition, step) for step in definition.copies}
    questions: list[str] = []
    for step in fresh:
        former = definition.steps_by_id[step].renamed_from or ""
        if former in old and (step not in old or (old[step].is_removed and not old[former].is_removed)):
            _rename(workflow, old, former, step)
    for step, route in fresh.items():
        if step not in old and (gone := _find_gone_twin(workflow, old, fresh, route)):
            questions.append(f"The step `{step}` writes to {_spell(route.target)} in the place of `{gone}`.")
            if answer == KEEP:
                _rename(workflow, old, gone, step)
    routes = {step: replace(route, is_removed=True) for step, route in old.items()}
    for step, route in fresh.items():
        if (before := old.get(step)) is None:
            taken = {one.name for one in routes.values()}
            # With the former name, a portal that is rebuilt from the files finds the stream again.
            name = definition.steps_by_id[step].renamed_from or step
            name = step if name in taken or name in fresh else name
            routes[step] = replace(route, name=f"{name}~{len(routes)}" if name in taken else name)
            continue
        routes[step] = route = replace(route, name=before.name, turns=before.turns)
        if not (change := _describe_change(before, route)):
            continue
        copy, marks = definition.copies[step], find_marks(workflow, step)
        has_marks = marks.exists()
        if copy.incremental and workflow.runs.active().exists():
            raise Refused(f"The step `{step}` {change} while {workflow} is running. Wait for it, or stop it.")
        if not has_marks:
            continue
        if copy.incremental:
            questions.append(f"The step `{step}` has a watermark, and {change}.")
        epoch = max([time.time_ns() // 1000, *(turn["epoch"] + 1 for turn in before.turns)])
        if answer != KEEP or not copy.incremental:
            routes[step] = replace(route, turns=[{"epoch": epoch}])
            marks.delete()
        elif before.split != route.split:
            raise Refused(f"The step `{step}` {change}, so the old ones fit nothing. Choose reset.")
        elif before.target != route.target:
            turn = {"epoch": epoch, "connection": before.target[0], "table": before.target[1]}
            routes[step] = replace(route, turns=[*before.turns, turn])
    if questions and not answer:
        raise Unanswered(questions)
    return {step: asdict(route) for step, route in routes.items()}


def explain_moved(version: Version, *, newest: bool) -> str:
    """Why a run of this version cannot go on without loading rows twice, or into a former target."""
    latest = version.workflow.version
    if latest is None or latest == version:
        return ""
    now = {route.name: (step, route) for step, route in read_routes(latest).items()}
    for step, route in read_routes(version).items():
        later_step, later = now.get(route.name, (step, route))
        if newest and later_step != step and not route.is_removed:
            return "A step has been renamed since, and would run again. Restart with the run's own version."
        is_rerouted = later.turns != route.turns or later.source != route.source
        if not newest and is_rerouted and (copy := version.definition.copies.get(step)) and copy.incremental:
            return "An incremental step's source or target has changed since. Use the newest version."
    if newest:
        steps = version.definition.steps_by_id
        if any(
            one.renamed_from in steps and one.id not in steps
            for one in latest.definition.steps_by_id.values()
        ):
            return "A step has been renamed since, and would run again. Restart with the run's own version."
    return ""


def _trace(definition: Definition, step: str) -> Route:
    copy = definition.copies[step]
    source, runs = copy.source, copy.incremental and copy.incremental.runs
    asked = f"?{urlencode(sorted(source.http.query.items()), doseq=True)}" if source.http else ""
    path = source.path and source.path + asked.rstrip("?")
    reads = [source.connection, source.table, source.query, path, copy.where]
    around = (definition.steps_by_id.get(one) for _, one in definition.outline.places[step].chain)
    loops = [f"loop {one.for_each.key or ''}" for one in around if one and one.for_each]
    own = sorted(name for name, parameter in definition.parameters.items() if parameter.own_watermark)
    return Route(
        step,
        [text and " ".join(text.split()) for text in (*reads, (runs.table or runs.query) if runs else None)],
        [copy.target.connection, copy.target.table, copy.target.path],
        [*own, *loops],
    )


def _describe_change(before: Route, after: Route) -> str:
    changes = {
        f"reads {_spell(after.source)} instead of {_spell(before.source)}": before.source != after.source,
        f"writes to {_spell(after.target)} instead of {_spell(before.target)}": before.target != after.target,
        "keeps its watermarks by other loops or parameters": before.split != after.split,
    }
    return (
        "now " + " and ".join(words for words, is_so in changes.items() if is_so)
        if any(changes.values())
        else ""
    )


def _spell(place: list[str | None]) -> str:
    return f"{place[0]}: {', '.join(part[:80] for part in place[1:] if part)}"


def _find_gone_twin(workflow: Workflow, old: dict[str, Route], fresh: dict[str, Route], route: Route) -> str:
    """A step that was probably renamed without saying so. One with the same source comes first."""
    gone = [step for step, one in old.items() if step not in fresh and one.target == route.target]
    gone = [step for step in gone if not old[step].is_removed or old[step].source == route.source]
    gone.sort(key=lambda step: old[step].source != route.source)
    return next((step for step in gone if find_marks(workflow, step).exists()), "")


def _rename(workflow: Workflow, routes: dict[str, Route], former: str, step: str) -> None:
    if step in routes:  # A removed step had this id. Its name in the ledger stays taken.
        routes[f"{step}~{len(routes)}"] = routes[step]
        find_marks(workflow, step).delete()
    routes[step] = routes.pop(former)
    for mark in list(find_marks(workflow, former)):
        mark.stream = step + mark.stream.removeprefix(former)
        mark.save(update_fields=["stream"])
