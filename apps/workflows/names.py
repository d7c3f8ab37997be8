"""Which workflow a definition is saved to, and what must hold when a name goes out of use."""

from itertools import count

from apps.core.errors import Refused
from apps.engine.definition.workflow import Definition
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.models import Workflow
from apps.workflows.validity import get_valid_definition


def find_subject(member: Member, definition: Definition) -> Workflow | None:
    """The workflow of that name, or the one that the definition renames."""
    workflows = Workflow.objects.filter(tenant=member.tenant_id).select_related("version")
    named = workflows.filter(name=definition.name).first()
    former = workflows.filter(name=definition.renamed_from).first() if definition.renamed_from else None
    # `renamed_from` may stay in a file long after another workflow has taken the old name.
    if named and former and named != former and former.name not in named.former_names:
        raise Refused(f"{former} cannot be renamed, because there is a workflow {named} already.")
    return named or former


def create_workflow(member: Member, definition: Definition) -> Workflow:
    workflows = Workflow.objects.filter(tenant=member.tenant_id)
    # With the former name, a portal that is rebuilt from the files finds the streams again.
    name = definition.renamed_from or definition.name
    prefixes = (f"{member.tenant.slug}/{name}{f'~{number}' * (number > 1)}/" for number in count(1))
    return Workflow.objects.create(
        tenant=member.tenant,
        name=definition.name,
        type_id=definition.type,
        former_names=[definition.renamed_from] if definition.renamed_from else [],
        stream_prefix=next(one for one in prefixes if not workflows.filter(stream_prefix=one).exists()),
    )


def rename_workflow(member: Member, workflow: Workflow, name: str) -> None:
    if Workflow.objects.filter(tenant=member.tenant_id, name=name).exists():
        raise Refused(f"There is a workflow {name} already, perhaps an archived one. Choose another name.")
    audit.record(member, "workflow.rename", workflow, to=name)
    workflow.name, workflow.former_names = name, [*workflow.former_names, workflow.name]
    workflow.save(update_fields=["name", "former_names"])


def refuse_if_called(member: Member, name: str) -> None:
    """For a name that has been given up, by a rename or by archiving."""
    others = Workflow.objects.filter(
        tenant=member.tenant_id, archived_at=None, version__source__contains=name
    )
    for other in others.select_related("version"):
        definition = get_valid_definition(other)
        steps = definition.steps_by_id.values() if definition else ()
        if any(step.workflow and step.workflow.name == name for step in steps):
            who = f"The workflow {other}" if member.may(Action.VIEW, other.type_id) else "Another workflow"
            raise Refused(f"{who} calls {name}. Take that call out first, or apply both as files together.")
