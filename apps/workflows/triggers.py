"""Validates a definition's schedule, listener and agent."""

from collections.abc import Iterator

from apps.engine.definition.document import Document, Problem
from apps.engine.definition.schedule import REQUEST
from apps.engine.definition.workflow import Definition
from apps.permissions.models import Member
from apps.workflows.agents import explain_no_agent
from apps.workflows.webhook_bodies import explain_bad_source


def check_triggers(member: Member, definition: Definition, document: Document) -> Iterator[Problem]:
    if reason := explain_no_agent(member.tenant_id, definition.agent):
        yield Problem(document.find_line(("agent",)), reason)
    for key, subject in ("schedule", "A schedule"), ("after", "`after`"):
        if getattr(definition, key) and (reason := _explain_no_schedule(definition, subject)):
            yield Problem(document.find_line((key,)), reason)
    if REQUEST in definition.connections and (reason := _explain_no_body(definition)):
        yield Problem(document.find_values("connection").get(REQUEST, 1), reason)


def _explain_no_schedule(definition: Definition, subject: str) -> str:
    if required := [name for name, parameter in definition.parameters.items() if parameter.is_required]:
        return f"{subject} has nobody to ask for the parameter `{required[0]}`. Give it a default."
    if REQUEST in definition.connections:
        return f"{subject} sends no body for the connection `{REQUEST}` to read. Remove one of the two."
    return ""


def _explain_no_body(definition: Definition) -> str:
    if definition.listener is None:
        return f"The connection `{REQUEST}` is the body of a call to a listener. Add `listener: true`."
    copies = definition.copies.values()
    if any(copy.target.connection == REQUEST for copy in copies) or any(
        (REQUEST in step.connections and not step.copy_)
        or (step.for_each and step.for_each.connection == REQUEST)
        for step in definition.steps_by_id.values()
    ):
        return f"The connection `{REQUEST}` can only be the source of a copy."
    reasons = (explain_bad_source(copy) for copy in copies if copy.source.connection == REQUEST)
    return next(filter(None, reasons), "")
