"""Finds the workflow that a definition is saved to, and checks names that go out of use."""

from collections.abc import Mapping
from itertools import count

from apps.core.errors import Refused
from apps.engine.definition.workflow import Definition
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.nested import list_calls
from apps.workflows.validity import get_valid_definition

# By name, the definitions that a change is about to save. None is for a name that it gives up.
Pending = Mapping[str, Definition | None]


def load_workflows(member: Member, **filters: object) -> dict[str, Workflow]:
    """Return the tenant's workflows by name, whether or not the member may see them."""
    return {one.name: one for one in member.tenant.workflows.filter(**filters).select_related("version")}


def find_workflow(known: Mapping[str, Workflow], definition: Definition) -> Workflow | None:
    """Return the workflow with the definition's name, or the one that the definition renames."""
    named, former = known.get(definition.name), known.get(definition.renamed_from or "")
    # `renamed_from` may stay in a file long after another workflow has taken the old name.
    if named and former and named != former and definition.renamed_from not in named.former_names:
        raise Refused(f"{former} cannot be renamed, because there is a workflow {named} already.")
    return named or former


def build_workflow(member: Member, definition: Definition, taken_prefixes: set[str]) -> Workflow:
    """Return an unsaved workflow with a free stream prefix, which is added to `taken_prefixes`."""
    # With the former name, a portal that is rebuilt from the files finds the streams again.
    name = definition.renamed_from or definition.name
    prefixes = (f"{member.tenant.ledger_name}/{name}{f'~{number}' * (number > 1)}/" for number in count(1))
    taken_prefixes.add(prefix := next(one for one in prefixes if one not in taken_prefixes))
    return Workflow(
        tenant=member.tenant,
        name=definition.name,
        former_names=[definition.renamed_from] if definition.renamed_from else [],
        stream_prefix=prefix,
    )


def refuse_if_called(member: Member, name: str, pending: Pending) -> None:
    """Refuse to give up a name, by a rename or by archiving, while a workflow calls it or waits for it."""
    saved = load_workflows(member, archived_at=None, version__source__contains=name)
    definitions = {other: get_valid_definition(one) for other, one in saved.items() if other not in pending}
    for other, definition in {**definitions, **pending}.items():
        if definition is None:
            continue
        who = f"The workflow {other}" if member.may(Action.VIEW, definition.type) else "Another workflow"
        advice = "first, or apply both as files together."
        if any(call.name == name for call in list_calls(definition).values()):
            raise Refused(f"{who} calls {name}. Take that call out {advice}")
        if definition.after and name in definition.after.workflows:
            raise Refused(f"{who} starts after {name}. Take it out of that `after` {advice}")
