"""Adding, changing and deleting a connection, with what that means for the watermarks of its workflows."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import count
from typing import Any

from django.db import transaction
from django.db.models import Q

from apps.connections import services
from apps.connections.models import Connection
from apps.core.errors import Refused
from apps.engine.definition.copy import CopySpec
from apps.permissions import audit
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.workflows.keep_or_reset import KEEP, Question, explain_reset
from apps.workflows.models import Version, Workflow
from apps.workflows.services import lock_definitions
from apps.workflows.streams import Route, find_marks, has_committed, is_running, read_routes
from apps.workflows.validity import get_valid_definition


@transaction.atomic
def add_connection(
    *, member: Member, watermarks: str = "", confirmation: str = "", **values: Any
) -> Connection:
    """In the place of a deleted connection of that name, this is a change of address."""
    added = services.add_connection(member=member, **values)
    lock_definitions(member)
    _follow_move(member, added, None, Question(watermarks, confirmation))
    return added


@transaction.atomic
def change_connection(
    *, member: Member, connection: Connection, watermarks: str = "", confirmation: str = "", **values: Any
) -> Connection:
    """`watermarks` is keep or reset, for when it comes to lead to another database, folder or service."""
    member.require(Action.EDIT, connection)
    lock_definitions(member)
    before = Connection.objects.get(pk=connection.pk)
    changed = services.change_connection(member=member, connection=connection, **values)
    if changed.location != before.location:
        _refuse_during_confirmed_work(changed)
        _follow_move(member, changed, before, Question(watermarks, confirmation))
    return changed


@transaction.atomic
def delete_connection(*, member: Member, connection: Connection) -> None:
    lock_definitions(member)
    services.delete_connection(member=member, connection=connection)
    for workflow, routes in _list_routes(connection):
        _store(workflow, {step: _note_location(route, connection) for step, route in routes.items()})


def _follow_move(member: Member, moved: Connection, before: Connection | None, question: Question) -> None:
    former = _name_former(moved)
    # A deleted connection may have been limited to other roles.
    origin = before.location if before else f"where the deleted connection {moved} led"
    is_target = False
    for workflow, routes in _list_routes(moved):
        for step, route in routes.items():
            if route.is_removed:  # It is asked if it comes back.
                routes[step] = _note_location(route, before) if before else route
                continue
            locations = dict(route.locations)
            noted = locations.pop(moved.name, moved.location)
            routes[step] = route = replace(route, locations=locations)
            if (before is None and noted == moved.location) or not _ask(
                member, workflow, step, route, moved, origin, question
            ):
                continue
            is_target |= route.target[0] == moved.name
            if question.answer != KEEP:
                routes[step] = route.reset_watermark()
                find_marks(workflow, step).delete()
            elif route.target[0] == moved.name:
                # What earlier answers kept under this name stays at the former address too.
                turns = [
                    turn | {"connection": former} if turn.get("connection") == moved.name else turn
                    for turn in route.turns
                ]
                routes[step] = replace(route, turns=turns).keep_watermark(
                    former, route.target[1], is_moved=True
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
        _keep_former(member, before, former)


def _ask(
    member: Member,
    workflow: Workflow,
    step: str,
    route: Route,
    moved: Connection,
    origin: str,
    question: Question,
) -> bool:
    """Add the step to the question, if it has a place to keep."""
    copy, has_marks = _find_copy(workflow, step), find_marks(workflow, step).exists()
    if not (copy.incremental if copy else has_marks):
        return False
    who = f"The workflow {workflow}" if member.may(Action.VIEW, workflow.type_id) else "A workflow"
    if is_running(workflow):
        raise Refused(
            f"{who} is running, and keeps a watermark that depends on {moved}. Wait for it, or stop it."
        )
    if not has_marks and not has_committed(workflow, step, route, with_rows=True):
        return False
    if not (member.may(Action.VIEW, workflow.type_id) and member.may(Action.EDIT, workflow.type_id)):
        raise Refused(
            f"{who} keeps a watermark that depends on where {moved} leads, and your role may not edit it. "
            "Ask an admin to change the address."
        )
    is_target = route.target[0] == moved.name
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
    """A queued Truncate and Reset would otherwise empty the tables at the new address."""
    for run in connection.tenant.runs.active().filter(system_steps__isnull=False):
        if connection.name in run.definition.connections:
            raise Refused(
                f"A reset, undo or table change is active in {connection}. Wait for it, or stop it."
            )


def _list_routes(connection: Connection) -> Iterator[tuple[Workflow, dict[str, Route]]]:
    """The workflows that copy from or to it, archived ones too, each with those routes."""
    for workflow in Workflow.objects.filter(tenant=connection.tenant_id).select_related("version"):
        routes = read_routes(workflow.version).items()
        if using := {step: one for step, one in routes if connection.name in (one.source[0], one.target[0])}:
            yield workflow, using


def _note_location(route: Route, connection: Connection) -> Route:
    return replace(route, locations={connection.name: connection.location} | route.locations)


def _store(workflow: Workflow, routes: dict[str, Route]) -> None:
    """In the newest version, whose text stays as it is, so that its failed runs can still be restarted."""
    assert workflow.version
    workflow.version.routes |= {step: asdict(route) for step, route in routes.items()}
    workflow.version.save(update_fields=["routes"])


def _name_former(connection: Connection) -> str:
    """Not even a deleted connection's name will do while a version has it, which would then lead here."""
    versions = Version.objects.filter(workflow__tenant=connection.tenant_id)
    taken = set(Connection.objects.filter(tenant=connection.tenant_id).values_list("name", flat=True))
    names = (f"{connection.name[:80]}-former{f'-{number}' * (number > 1)}" for number in count(1))
    return next(
        name
        for name in names
        if name not in taken
        and not versions.filter(Q(source__contains=name) | Q(routes__icontains=name)).exists()
    )


def _keep_former(member: Member, before: Connection, name: str) -> None:
    """A watermark lies in its target, so a run must be able to fetch it from the former one."""
    before.description = (
        f"Holds the watermarks kept for {before}. Delete it once their workflows have loaded rows."
    )
    before.pk, before.name, before.is_limited = None, name, True
    before.save(force_insert=True)
    audit.record(member, "connection.add", name, url=before.display_url)
