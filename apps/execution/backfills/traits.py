"""Work out from a workflow's steps whether its days may be run again, at once, or out of order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.formulas import find_references
from apps.engine.definition.outline import RUN_DATE
from apps.engine.definition.placeholders import dump, find_formulas, list_bound_names
from apps.engine.definition.step import Step
from apps.execution.orchestration.same_work import uses_date
from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition

READS_NO_DATE = (
    "No step of this workflow reads `run.date` or `:run_date`, so every day would load the same rows. "
    "To load a past period of an incremental copy, use Set Range."
)
DAY_SCOPE = '`scope: {day: "{{ run.date }}"}`'


@dataclass
class Traits:
    """What the steps allow. Each text is a reason for the user, and is empty where there is no obstacle."""

    refusal: str = ""  # why it cannot be back-filled
    no_reload: str = ""  # why loading a day a second time does harm
    in_order: str = ""  # why a day must succeed before the next begins
    warnings: list[str] = field(default_factory=list)
    has_staging: bool = False  # each day replaces a table that later steps may read
    only_copies: bool = True  # so a run that read no rows has done nothing that a second would repeat
    nested: list[Workflow] = field(default_factory=list)
    queued: list[Workflow] = field(default_factory=list)


@dataclass(frozen=True)
class Work:
    """A step of the workflow, or of one that it calls."""

    step: Step
    name: str  # for messages
    dated: frozenset[str]  # the loop items and parameters whose values follow from the run's date
    is_in_loop: bool = False

    def reads_date(self, data: Any) -> bool:
        """Whether a part of the step depends on the run's date."""
        bound = set(list_bound_names(data))
        values = {name: value for name, value in self.step.values.items() if name in bound}
        formulas = find_formulas([data, {"values": values}])
        references = {one for formula in formulas for one in find_references(formula)}
        return (
            "run_date" in bound
            or not references.isdisjoint(RUN_DATE)
            or any(variable in self.dated for variable, _ in references)
            or any(f"{name}_".startswith(f"{own}_") for name in bound for own in self.dated)
        )


def find_traits(workflow: Workflow) -> Traits:
    traits = Traits(refusal="" if uses_date(workflow.version) else READS_NO_DATE)
    writers = list(_list_writers(workflow, traits, frozenset(), (workflow.pk,)))
    is_fed = False  # an earlier step has read the date, and may have left that day's rows for this one
    for work in writers:
        step = work.step
        if step.copy_:
            _judge_copy(work, step.copy_, traits, is_fed=is_fed, is_alone=len(writers) == 1)
        elif step.replicate and step.replicate.follows_log:
            traits.refusal = traits.refusal or f"{work.name} follows a log, which has no past days to read."
        elif step.replicate and work.reads_date(dump(step.replicate.target)) and not is_fed:
            _warn_of_snapshot(work, traits)
        elif not can_repeat(step):
            traits.only_copies = False
            traits.no_reload = traits.no_reload or f"{work.name} is not marked `idempotent`."
        is_fed = is_fed or bool(step.action and work.reads_date(_omit_labels(dump(step.action))))
    return traits


def can_repeat(step: Step) -> bool:
    """Whether doing a step twice for one day leaves its target as doing it once does."""
    if step.copy_:
        return step.copy_.target.mode != "append"
    return bool(step.replicate) or step.idempotent or step.is_read_only


def _list_writers(
    workflow: Workflow, traits: Traits, dated: frozenset[str], path: tuple[int, ...]
) -> Iterator[Work]:
    """Yield the steps that change something, in an order in which they may run, and note the callees."""
    if not (definition := get_valid_definition(workflow)):
        return
    inside: dict[str, frozenset[str]] = {}
    for name, step in definition.steps_by_id.items():
        place = definition.outline.places[name]
        if place.handles:
            continue
        label = f"The step `{name}`" if len(path) == 1 else "A step of a workflow that it calls"
        work = Work(step, label, inside[place.chain[-2][1]] if len(place.chain) > 1 else dated)
        inside[name] = work.dated
        if loop := step.for_each:
            items = f"{{{{ {loop.items} }}}}" if isinstance(loop.items, str) else None
            inside[name] |= {loop.name} if work.reads_date({**dump(loop), "formula": items}) else set()
        work = Work(step, label, inside[name], definition.is_in_loop(name))
        if step.workflow:
            yield from _follow_call(workflow, work, traits, path)
        elif step.action and not step.is_read_only:
            yield work


def _follow_call(caller: Workflow, work: Work, traits: Traits, path: tuple[int, ...]) -> Iterator[Work]:
    call = work.step.workflow
    assert call is not None
    callees = Workflow.objects.filter(tenant=caller.tenant_id, name=call.name).select_related("version")
    if call.verify or (callee := callees.first()) is None or callee.pk in path:
        return
    known = traits.nested if call.wait else traits.queued
    if callee not in known:
        known.append(callee)
        dated = {name for name, value in call.parameters.items() if work.reads_date({"values": [value]})}
        dated |= {"params"} if dated else set()
        yield from _list_writers(callee, traits, frozenset(dated), (*path, callee.pk))
    traits.only_copies &= call.wait


def _omit_labels(action: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of a step that choose its rows, without those that only put a date on them."""
    return {key: value for key, value in action.items() if key not in ("to", "constants", "compute")}


def _judge_copy(work: Work, copy: CopySpec, traits: Traits, *, is_fed: bool, is_alone: bool) -> None:
    name, mode = work.name, copy.target.mode
    selects = work.reads_date(_omit_labels(dump(copy)))
    is_dated, has_own_place = work.reads_date(dump(copy)), work.reads_date(dump(copy.target))
    if is_dated and not selects and not is_fed:
        if copy.incremental and not work.is_in_loop:
            traits.refusal = traits.refusal or (
                f"{name} loads whatever is new and only labels it with the date, so the first day would "
                "take the rows of the next scheduled run. To load a past period, use Set Range."
            )
        _warn_of_snapshot(work, traits)
    if mode == "append":
        traits.no_reload = traits.no_reload or f"{name} appends, so a day's rows would be there twice."
        if selects and copy.takes_range:
            traits.in_order = traits.in_order or f"{name} appends from a watermark that all days share."
    elif mode == "merge" and (selects or is_fed) and not has_own_place:
        reason = f"{name} merges, so an old day overwrites any newer row that has the same key."
        traits.no_reload = traits.no_reload or reason
        traits.warnings.append(reason)
    elif mode == "replace" and is_dated and not has_own_place:
        reason = f"{name} replaces the same target on every day."
        if is_alone:
            traits.refusal = traits.refusal or f"{reason} To keep each day's rows, give it {DAY_SCOPE}."
        traits.has_staging, traits.in_order = True, traits.in_order or reason
        traits.warnings.append(f"{reason} That target ends up holding the day that ran last.")


def _warn_of_snapshot(work: Work, traits: Traits) -> None:
    reason = f"{work.name} does not choose its rows by the date, so each day gets the source as it is today."
    traits.no_reload = traits.no_reload or reason
    traits.warnings.append(reason)
