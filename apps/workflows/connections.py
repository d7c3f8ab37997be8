"""Adds, changes and deletes connections, and keeps or resets the watermarks that depend on them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from django.db import transaction
from django.db.models import Q

from apps.connections import services
from apps.connections.audit_details import describe_connection
from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.engine.definition.copy import CopySpec
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.agents import check_pin
from apps.workflows.keep_or_reset import KEEP, Question, explain_reset
from apps.workflows.models import DEFAULT_AGENT, Version, Workflow
from apps.workflows.services import lock_definitions
from apps.workflows.streams import StreamBinding, filter_watermarks, has_committed, is_running, read_bindings
from apps.workflows.validity import HasDefinition, get_valid_definition


@transaction.atomic
def add_connection(
    *, member: Member, agent: str | None = None, watermarks: str = "", confirmation: str = "", **values: Any
) -> Connection:
    """Add a connection. If a deleted one had its name, this counts as a change of address."""
    member.require_any(Action.EDIT)
    added = services.add_connection(member=member, **check_pin(member.tenant_id, agent), **values)
    lock_definitions(member)
    _apply_address_change(member, added, None, Question(watermarks, confirmation))
    return added


@transaction.atomic
def change_connection(
    *,
    member: Member,
    connection: Connection,
    agent: str | None = None,
    watermarks: str = "",
    confirmation: str = "",
    **values: Any,
) -> Connection:
    """Change a connection. `watermarks` is keep or reset, for a new database, folder or service."""
    member.require(Action.EDIT, connection)
    lock_definitions(member)
    before = Connection.objects.get(pk=connection.pk)
    pin = check_pin(member.tenant_id, agent, before.agent)
    changed = services.change_connection(member=member, connection=connection, **pin, **values)
    if changed.location != before.location:
        _refuse_during_confirmed_work(changed)
        _apply_address_change(member, changed, before, Question(watermarks, confirmation))
    return changed


@transaction.atomic
def delete_connection(*, member: Member, connection: Connection) -> None:
    lock_definitions(member)
    services.delete_connection(member=member, connection=connection)
    for workflow, routes in _list_bindings(connection):
        _store(workflow, {step: _note_location(binding, connection) for step, binding in routes.items()})


def explain_dropped_secrets(before: Connection, changed: Connection) -> str:
    """Return a warning if a move to a remote agent has left the connection without its secrets."""
    if before.agent == changed.agent or changed.sealed_secrets or not before.sealed_secrets:
        return ""
    return (
        f"The password or key that was stored for {changed} has been erased. "
        f"Enter it again, or keep it on the machine of the agent {changed.agent}."
    )


def find_user_of(connection: Connection) -> Workflow | None:
    """Return a workflow that needs the connection: for a step, an unfinished run or a kept watermark."""
    name = connection.name
    workflows = Workflow.objects.filter(tenant=connection.tenant_id, archived_at=None).select_related(
        "version"
    )
    for workflow in workflows.filter(Q(version__source__contains=name) | Q(version__routes__icontains=name)):
        turns = (turn for binding in read_bindings(workflow.version).values() for turn in binding.turns)
        if _may_name(workflow, name) or any(turn.get("connection") == name for turn in turns):
            return workflow
    runs = connection.tenant.runs.active().filter(version__source__contains=name)
    return next((run.workflow for run in runs if _may_name(run, name)), None)


def _may_name(owner: HasDefinition, connection: str) -> bool:
    definition = get_valid_definition(owner)  # An invalid one may become valid.
    return definition is None or connection in definition.connections


def _apply_address_change(
    member: Member, moved: Connection, before: Connection | None, question: Question
) -> None:
    if not (using := list(_list_bindings(moved))):
        return
    former = _name_former(moved)
    # A deleted connection may have been limited to other roles.
    origin = before.location if before else f"where the deleted connection {moved} led"
    is_target = False
    for workflow, routes in using:
        for step, binding in routes.items():
            if binding.is_removed:  # The question is asked if the step comes back.
                routes[step] = _note_location(binding, before) if before else binding
                continue
            locations = dict(binding.locations)
            noted = locations.pop(moved.name, moved.location)
            routes[step] = binding = replace(binding, locations=locations)
            if (before is None and noted == moved.location) or not _add_to_question(
                member, workflow, step, binding, moved, origin, question
            ):
                continue
            is_target |= binding.target[0] == moved.name
            if question.answer != KEEP:
                routes[step] = binding.reset_watermark()
                filter_watermarks(workflow, step).delete()
            elif binding.target[0] == moved.name:
                # What earlier answers kept under this name stays at the former address too.
                turns = [
                    choice | {"connection": former} if choice.get("connection") == moved.name else choice
                    for choice in binding.turns
                ]
                routes[step] = replace(binding, turns=turns).keep_watermark(
                    former, binding.target[1], is_moved=True
                )
        _store(workflow, routes)
    if is_target:
        question.add(
            f"Keep saves the former address and its password for admins as the connection {former}."
            if before
            else f"Keep needs the ledger at the new address, or a connection named {former} to the old one."
        )
    question.require_answer()
    if question.changes:
        audit.record(member, "connection.move", moved, watermarks=question.answer)
    if before and is_target and question.answer == KEEP:
        # On the new agent, the former URL would lead somewhere else.
        before.agent = before.agent or (DEFAULT_AGENT if moved.agent else "")
        _save_former_connection(member, before, former)


def _add_to_question(
    member: Member,
    workflow: Workflow,
    step: str,
    binding: StreamBinding,
    moved: Connection,
    origin: str,
    question: Question,
) -> bool:
    """Add the step to the question if it has a watermark to keep, and return whether it has."""
    if binding.is_replicate:
        return False  # It compares in full when it finds another address.
    copy, has_watermark = _find_copy(workflow, step), filter_watermarks(workflow, step).exists()
    if not (copy.incremental if copy else has_watermark):
        return False
    who = f"The workflow {workflow}" if member.may(Action.VIEW, workflow.type_id) else "A workflow"
    if is_running(workflow):
        raise Refused(
            f"{who} is running, and keeps a watermark that depends on {moved}. Wait for it, or stop it."
        )
    if not has_watermark and not has_committed(workflow, step, binding, with_rows=True):
        return False
    if not (member.may(Action.VIEW, workflow.type_id) and member.may(Action.EDIT, workflow.type_id)):
        raise Refused(
            f"{who} keeps a watermark that depends on where {moved} leads, and your role may not edit it. "
            "Ask an admin to change the address."
        )
    is_target = binding.target[0] == moved.name
    question.add(
        f"The step `{step}` of {workflow} has a watermark, and would {'write to' if is_target else 'read'} "
        f"{moved.location} instead of {origin}.",
        _explain_answers(copy, is_target=is_target) if copy else "",
    )
    return True


def _explain_answers(copy: CopySpec, *, is_target: bool) -> str:
    if not is_target:
        return explain_reset(copy)
    repeats = " If they are, reset would append them a second time." if copy.target.mode == "append" else ""
    return f"If its earlier rows are not there, only reset loads them.{repeats}"


def _find_copy(workflow: Workflow, step: str) -> CopySpec | None:
    definition = get_valid_definition(workflow)  # An invalid one may become valid, and keeps its watermark.
    return definition.copies[step] if definition else None


def _refuse_during_confirmed_work(connection: Connection) -> None:
    """Refuse during a reset or undo. A queued Truncate and Reset would empty tables at the new address."""
    for run in connection.tenant.runs.active().filter(system_steps__isnull=False):
        if connection.name in run.definition.connections:
            raise Refused(
                f"A reset, undo or table change is active in {connection}. Wait for it, or stop it."
            )


def _list_bindings(connection: Connection) -> Iterator[tuple[Workflow, dict[str, StreamBinding]]]:
    """Yield the workflows that copy from or to the connection, archived ones too, with those bindings."""
    for workflow in Workflow.objects.filter(tenant=connection.tenant_id).select_related("version"):
        routes = read_bindings(workflow.version).items()
        if using := {step: one for step, one in routes if connection.name in (one.source[0], one.target[0])}:
            yield workflow, using


def _note_location(binding: StreamBinding, connection: Connection) -> StreamBinding:
    return replace(binding, locations={connection.name: connection.location} | binding.locations)


def _store(workflow: Workflow, routes: dict[str, StreamBinding]) -> None:
    """Store bindings in the newest version, whose text is unchanged, so its failed runs can restart."""
    assert workflow.version
    workflow.version.routes |= {step: asdict(binding) for step, binding in routes.items()}
    workflow.version.save(update_fields=["routes"])


def _name_former(connection: Connection) -> str:
    """Choose a name for the former address. One that any version mentions would redirect that version."""
    versions = Version.objects.filter(workflow__tenant=connection.tenant_id)
    taken = set(Connection.objects.filter(tenant=connection.tenant_id).values_list("name", flat=True))
    names = (f"{connection.name[:80]}-former{f'-{number}' * (number > 1)}" for number in count(1))
    return next(
        name
        for name in names
        if name not in taken
        and not versions.filter(Q(source__contains=name) | Q(routes__icontains=name)).exists()
    )


def _save_former_connection(member: Member, before: Connection, name: str) -> None:
    """Save the former address as a connection, so that a run can read the watermarks stored there."""
    before.description = (
        f"Holds the watermarks kept for {before}. Delete it once their workflows have loaded rows."
    )
    before.pk, before.name, before.is_limited = None, name, True
    before.save(force_insert=True)
    audit.record(member, "connection.add", name, **describe_connection(before))
