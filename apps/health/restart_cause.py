"""Restart the runs that failed for one cause, a batch at a time, so that no request takes long.

A *confirmation* lists the runs as they were shown. Each batch returns the part of it that is left.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from apps.core.bulk import Outcome, act_on_each
from apps.core.errors import Invalid, Refused
from apps.core.time_budget import time_budget
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import RESTART
from apps.health.causes import Cause
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.tenants.models import Tenant

BATCH_SECONDS = 2.0
_ENTRY = re.compile(r"([0-9]{1,18}):([0-9]{1,18}):([0-9]{1,18})")


@dataclass(frozen=True)
class Batch:
    outcomes: list[Outcome]
    confirmation: str  # for the next batch; empty after the last
    remaining: int


def make_confirmation(cause: Cause) -> str:
    if not cause.is_restartable:
        return ""
    return _join((one.run_id, one.restarts, one.newest_version or 0) for one in reversed(cause.failures))


def restart_batch(*, confirmation: str, find_actor: Callable[[Tenant], Member], newest: bool) -> Batch:
    """Restart the confirmation's first runs, for about `BATCH_SECONDS`. Each is audited in its tenant."""
    entries = _split(confirmation)
    runs = Run.objects.select_related("tenant", "workflow", "version")
    outcomes: list[Outcome] = []

    def restart(run: Run) -> None:
        _restart(find_actor(run.tenant), run, *entries[run.pk][1:], newest=newest)

    for _, pk in zip(time_budget(BATCH_SECONDS), entries, strict=False):
        outcomes += act_on_each([pk], runs.in_bulk([pk]), restart)
    left = list(entries.values())[len(outcomes) :]
    return Batch(outcomes, _join(left), len(left))


def _restart(member: Member, run: Run, restarts: int, version_id: int, *, newest: bool) -> None:
    # Taken first. The service compares it under the tenant's lock, so of two requests at once only one wins.
    fingerprint = RESTART.fingerprint(run)
    if run.restarts != restarts:
        raise Refused("It has been restarted already.")
    if refusal := RESTART.explain_refusal(member, run):
        raise Refused(refusal)
    if (run.workflow.version_id or 0) != version_id:
        raise Refused("Its workflow has changed since it was shown to you. Check it, and restart again.")
    if not run.is_unresolved:
        raise Refused("A later run has done its work.")
    if run.workflow.runs.regular().active().filter(pk__gt=run.pk, parameters=run.parameters).exists():
        raise Refused("A later run of its workflow is active, and may do the same work. Wait for that.")
    # Nobody has read this run's warnings, so it is not for a group to accept them.
    if warnings := preview_restart(run, member=member).warnings:
        raise Refused(f"{' '.join(warnings)} To restart it anyway, do so on its own.")
    RESTART.service(member=member, run=run, newest=newest, confirmation=fingerprint)


def _join(entries: Iterable[tuple[int, ...]]) -> str:
    return ",".join(":".join(map(str, entry)) for entry in entries)


def _split(confirmation: str) -> dict[int, tuple[int, ...]]:
    entries = {}
    for text in confirmation.split(","):
        if not (found := _ENTRY.fullmatch(text)):
            raise Invalid("The confirmation is missing or damaged. Read the cause again, and send its own.")
        entries[int(found[1])] = tuple(map(int, found.groups()))
    return entries
