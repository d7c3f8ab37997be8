"""Each step's position in a definition's tree, and what it may refer to from there."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from apps.engine.definition.base import LocatedError, suggest
from apps.engine.definition.dependencies import Flow, name_handler, order_steps
from apps.engine.definition.document import Location
from apps.engine.definition.formulas import find_references
from apps.engine.definition.parameters import Parameter
from apps.engine.definition.placeholders import dump, find_formulas, list_bound_names
from apps.engine.definition.step import Step

RUN_DATE = {("run", "date"), ("run", None)}  # the references through which a formula reads the date
MAX_STEPS = 2000
MAX_LEVELS = 20
NAMESPACES = ("params", "steps", "run", "error")


@dataclass(frozen=True)
class Place:
    location: Location = ()
    level: int = 0
    # The enclosing steps, outermost first, each with the flow that holds it. The step itself comes last.
    chain: tuple[tuple[Flow, str], ...] = ()
    items: tuple[str, ...] = ()  # the names of the enclosing loops' items
    handles: tuple[str | None, ...] = ()  # the steps whose failure it handles; None is the workflow


@dataclass
class Outline:
    steps: dict[str, Step] = field(default_factory=dict)  # each after those that it needs or stands in
    places: dict[str, Place] = field(default_factory=dict)
    flows: dict[str, Flow] = field(default_factory=dict)  # by the group or handler; the workflow's is ""

    def add_flow(self, key: str, steps: Sequence[Step], place: Place) -> Flow:
        if place.level >= MAX_LEVELS:
            raise LocatedError(f"Steps may nest {MAX_LEVELS} levels deep at most.", *place.location)
        indexes: dict[str, int] = {}
        for index, step in enumerate(steps):
            if indexes.setdefault(step.id, index) != index:
                raise _refuse_duplicate_id(step, (*place.location, index))
        handlers: dict[str, str | None] = {name_handler(step.id): step.id for step in steps if step.on_error}
        flow = self.flows[key] = Flow(order_steps(steps, place.location), handlers)
        for name in flow.needs:
            own = replace(
                place, location=(*place.location, indexes[name]), chain=(*place.chain, (flow, name))
            )
            self._add_step(steps[indexes[name]], own)
        return flow

    def _add_step(self, step: Step, place: Place) -> None:
        if step.id in self.steps:
            raise _refuse_duplicate_id(step, place.location)
        if len(self.steps) >= MAX_STEPS:
            raise LocatedError(f"A workflow may have {MAX_STEPS:,} steps at most.", *place.location)
        self.steps[step.id], self.places[step.id] = step, place
        inner = replace(place, level=place.level + 1)
        if step.steps:
            items = (*place.items, step.for_each.name) if step.for_each else place.items
            self.add_flow(
                step.id, step.steps, replace(inner, location=(*place.location, "steps"), items=items)
            )
        if step.on_error:
            inner = replace(inner, location=(*place.location, "on_error"), handles=(*place.handles, step.id))
            self.add_flow(name_handler(step.id), step.on_error, inner)

    @cached_property
    def checks(self) -> set[str]:
        """The checks and other read-only steps, and the groups around them, outside error handlers."""
        places = (self.places[name] for name, step in self.steps.items() if step.is_read_only)
        return {name for place in places if not place.handles for _, name in place.chain}

    @cached_property
    def uses_run_date(self) -> bool:
        """Whether a step, other than an error handler, reads the date that the run is for."""
        return bool(self.dated_steps)

    @cached_property
    def dated_steps(self) -> set[str]:
        return {
            name
            for name, step in self.steps.items()
            if not self.places[name].handles
            and (
                RUN_DATE & self.find_references(name)
                or "run_date" in list_bound_names({"work": step.action and dump(step.action)})
                or "run_date" in list_bound_names({"query": step.for_each and step.for_each.query})
            )
        }

    def find_references(self, name: str) -> set[tuple[str, str | None]]:
        """Return the variables that a step's formulas read, each with the key that is taken from it."""
        formulas = _list_formulas(self.steps[name], self.places[name])
        return {reference for _, formula, _ in formulas for reference in find_references(formula)}

    def check_references(self, parameters: Mapping[str, Parameter]) -> None:
        for name, step in self.steps.items():
            place = self.places[name]
            if step.for_each and step.for_each.name in (*NAMESPACES, *parameters, *place.items):
                message = f"The name `{step.for_each.name}` is taken. Give the loop's item another with `as`."
                raise LocatedError(message, *place.location, "for_each")
            for key, formula, items in dict.fromkeys(_list_formulas(step, place)):
                try:
                    for variable, part in find_references(formula):
                        _check_variable(variable, part, items, place, parameters)
                        if variable == "steps":
                            self._check_step_reference(part, place)
                except ValueError as error:
                    raise LocatedError(str(error), *place.location, key) from None
            _check_watermark(step, place, parameters)

    def _has_ended(self, step: str, place: Place) -> bool:
        return (
            any(flow.waits_for(own, step) for flow, own in place.chain)
            or step in place.handles
            or (None in place.handles and step in self.flows[""].needs)
        )

    def _check_step_reference(self, part: str | None, place: Place) -> None:
        if part is None or part not in self.steps:
            advice = suggest(part or "", sorted(step for step in self.steps if self._has_ended(step, place)))
            raise ValueError(f"Name a step, as in steps.load or, with a hyphen, steps['load-all']. {advice}")
        if not self._has_ended(part, place):
            raise ValueError(
                f"The step `{part}` may not have ended by then. Put it, or its group, in `needs`."
            )


def _check_variable(
    variable: str, part: str | None, items: Sequence[str], place: Place, parameters: Mapping[str, Parameter]
) -> None:
    known = [*items, *parameters, *(NAMESPACES if place.handles else NAMESPACES[:-1])]
    if variable not in known:
        raise ValueError(f"`{variable}` means nothing here. Text needs quotes. {suggest(variable, known)}")
    if variable == "params" and part and part not in parameters:
        raise ValueError(f"There is no parameter `{part}`. {suggest(part, list(parameters))}")


def _refuse_duplicate_id(step: Step, location: Location) -> LocatedError:
    return LocatedError(f"Two steps have the id `{step.id}`. Rename one.", *location, "id")


def _list_formulas(step: Step, place: Place) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield each formula of a step, with its key and the loop items that are in scope."""
    items = place.items
    if step.condition:
        yield "if", step.condition, items
    if loop := step.for_each:
        found = [loop.items] if isinstance(loop.items, str) else find_formulas([loop.items, loop.path])
        yield from (("for_each", formula, items) for formula in found)
        items = (*items, loop.name)
    yield from (("with", formula, items) for formula in find_formulas({"values": step.values}))
    if work := step.action or step.workflow:
        key = "workflow" if step.workflow else step.kind
        yield from ((key, formula, items) for formula in find_formulas(dump(work)))


def selects_by_date(step: Step) -> bool:
    """Return whether the run's date changes what an incremental copy reads."""
    return not _find_selectors(step).isdisjoint({("run_date", None), ("run", "date")})


def _find_selectors(step: Step) -> set[tuple[str, str | None]]:
    """Return the variables that change what an incremental copy reads, in the form of `find_references`."""
    if not step.copy_ or not step.copy_.incremental:
        return set()
    copy = dump(step.copy_)
    selection: dict[str, Any] = {key: copy.get(key) for key in ("from", "where", "incremental")}
    used = set(list_bound_names(selection))
    selection["values"] = {name: value for name, value in step.values.items() if name in used}
    references = {one for formula in find_formulas(selection) for one in find_references(formula)}
    return references | {(name, None) for name in used}


def _check_watermark(step: Step, place: Place, parameters: Mapping[str, Parameter]) -> None:
    """Require `own_watermark`. One watermark for two selections loses rows, and two for one double them."""
    used = {part or "" if name == "params" else name for name, part in _find_selectors(step)}
    for name in sorted(used & parameters.keys()):
        if parameters[name].own_watermark is None:
            raise LocatedError(
                f"The parameter `{name}` changes what this incremental copy reads. Give the parameter "
                "`own_watermark: true` if each value selects other rows, such as a customer's, or "
                "`own_watermark: false` if all values share one watermark.",
                *place.location,
                "copy",
            )
