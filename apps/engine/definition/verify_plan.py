"""Chooses the steps of a definition that Verify and Repair run."""

from apps.engine.definition.outline import Outline

NOT_A_COPY = "It is not a copy that can be verified."


class VerifyPlan:
    """The copies that can be verified, and the groups, nested workflows and read-only steps they need."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self.copies: list[str] = []
        self.refused: dict[str, str] = {}  # the other copies, each with the reason
        self.calls: list[str] = []  # the steps that nest a workflow
        for name, step in outline.steps.items():
            if outline.places[name].handles:
                continue
            if step.kind == "workflow" and not self._explain_lost_input(name):
                self.calls.append(name)
            elif step.copy_ or step.replicate:
                reason = step.copy_.explain_unverifiable() if step.copy_ else ""
                if reason := reason or self._explain_lost_input(name):
                    self.refused[name] = reason
                else:
                    self.copies.append(name)
        work = [*self.copies, *self.calls]
        inputs = {one for name in work for one in self._find_inputs(name)}
        self.has_inputs = bool(inputs)
        self._verified = self._add_ancestors({*work, *inputs})
        # A check that keeps bad data out of a load must keep it out of a repair too.
        guards = {
            name for name, step in outline.steps.items() if step.is_read_only and self._guards(name, work)
        }
        self._repaired = self._verified | self._add_ancestors(guards)

    def explain_skip(self, step: str, *, is_repair: bool) -> str:
        """Return why Verify or Repair skips the step, or "" if it runs the step."""
        if step in (self._repaired if is_repair else self._verified):
            return ""
        return self.refused.get(step, NOT_A_COPY)

    def _add_ancestors(self, steps: set[str]) -> set[str]:
        return {name for step in steps for _, name in self._outline.places[step].chain}

    def _find_inputs(self, step: str) -> set[str]:
        """Return the steps whose results a step or its groups read, directly or through read-only steps."""
        found: set[str] = set()
        readers = {step}
        while readers:
            references = (self._outline.find_references(name) for name in self._add_ancestors(readers))
            new = {name for some in references for kind, name in some if kind == "steps" and name} - found
            found |= new
            readers = {name for name in new if self._outline.steps[name].is_read_only}
        return found

    def _explain_lost_input(self, step: str) -> str:
        lost = sorted(name for name in self._find_inputs(step) if not self._outline.steps[name].is_read_only)
        return f"It depends on the result of the step {lost[0]}, which only a load gives." if lost else ""

    def _guards(self, check: str, work: list[str]) -> bool:
        """Return whether one of the steps in `work` waits for the check."""
        places = self._outline.places
        if places[check].handles or self._find_inputs(check):
            return False
        around = [name for _, name in places[check].chain]
        return any(
            flow.waits_for(own, one) for step in work for flow, own in places[step].chain for one in around
        )
