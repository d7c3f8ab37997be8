"""Makes the site match a provisioning file, in three passes over its tenants.

The first compares, and takes no lock. The second rehearses the tenants that differ: it calls the services and
rolls back, which finds every refusal. Only if there is none does the third call them for good. Both work in
short transactions of whole tenants, since one long transaction would hold up running work.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from django.contrib.auth.models import User
from django.core.exceptions import PermissionDenied
from django.db import connection, transaction

from apps.core.db.locks import Space, lock, retry_on_deadlock
from apps.core.time_budget import time_budget
from apps.engine import guard
from apps.ops.provision.accounts import find_clashes, hash_passwords, provision_user
from apps.ops.provision.changes import Change, Differs, Mode, Outcome, Request
from apps.ops.provision.connections import list_hosts
from apps.ops.provision.inputs import Inputs
from apps.ops.provision.problems import Problems, name_some
from apps.ops.provision.reader import ProvisioningFile, read_file
from apps.ops.provision.site import provision_site
from apps.ops.provision.stored import Stored, read_tenants
from apps.ops.provision.tenants import provision_tenant
from apps.permissions.actors import Actor, is_site_admin
from apps.permissions.first_password import send_welcome
from apps.tenants.models import Tenant
from apps.workflows.confirmations import check_confirmation, fingerprint

TENANTS_PER_READ = 200
TRANSACTION_SECONDS = 0.5
# SQLite's waiting writers poll ten times a second, and would miss a shorter gap.
PAUSE_SECONDS = 0.11


@dataclass(frozen=True)
class Result:
    changes: list[Change]
    notes: list[str]
    is_saved: bool

    @property
    def confirmation(self) -> str:
        return fingerprint(self.changes)


class Unit(NamedTuple):
    """What is saved whole: a tenant with its members' accounts, another user, or the rest of the site."""

    provision: Callable[[Outcome], object]
    slug: str = ""

    def run(self, request: Request, mode: Mode) -> Outcome:
        self.provision(outcome := Outcome(request, mode, self.slug))
        return outcome


SITE = Unit(provision_site)


def provision(
    *,
    text: str,
    inputs: Inputs,
    by: Actor = None,
    check: bool = False,
    prune: bool = False,
    watermarks: str = "",
    confirmation: str = "",
) -> Result:
    """Make the site match the file or, with `check`, say what that would change.

    `confirmation` binds the call to the result of an earlier check.
    """
    if not is_site_admin(by):
        raise PermissionDenied("Provisioning is for site admins.")
    problems = Problems()
    file = read_file(text, inputs, problems)
    # A wrong entry is missing from the file as it was read, and must not be taken for one to remove.
    request = Request(file, by, prune and not problems, watermarks)
    find_clashes(clashes := Outcome(request, Mode.COMPARE))
    matching, differing = _compare(request)
    hosts = {host for unit in differing if unit.slug for host in list_hosts(file.tenants[unit.slug])}
    with guard.look_up_ahead(hosts):
        outcomes = list(chain.from_iterable(_run_in_transactions(request, differing, Mode.REHEARSE)))
        _collect(problems, [clashes, *matching, *outcomes]).raise_if_any()
        rehearsed = _summarise(request, [*outcomes, *matching], is_saved=False)
        if check:
            return rehearsed
        check_confirmation(confirmation, rehearsed.confirmation)
        hash_passwords(request, {one.name for one in rehearsed.changes if "initial_password" in one.details})
        outcomes, notes = _save(request, differing)
    saved = _summarise(request, [*outcomes, *matching], is_saved=True)
    return replace(saved, notes=saved.notes + notes)


def _compare(request: Request) -> tuple[list[Outcome], list[Unit]]:
    """Return the outcomes of the units that already match the file, and the units that do not."""
    file = request.file
    matching, differing = [], list[Unit]()
    for unit, reading in _list_units(file):
        try:
            outcome = reading.run(request, Mode.COMPARE)
        except Differs:
            differing.append(unit)
            continue
        # A type that the file adds may be all that a workflow lacks, and it changes the built-in roles.
        if SITE in differing[:1] and unit.slug and (outcome.problems or file.tenants[unit.slug].roles):
            differing.append(unit)
        else:
            matching.append(outcome)
    return matching, differing


def _list_units(file: ProvisioningFile) -> Iterator[tuple[Unit, Unit]]:
    """Yield each unit, and the form of it that compares with what has been read ahead."""
    yield SITE, SITE
    members = {name for tenant in file.tenants.values() for name in tenant.members or ()}
    for name in file.site.users or ():
        if name not in members:
            unit = Unit(partial(provision_user, name=name, location=("users", name)))
            yield unit, unit
    slugs = list(file.tenants)
    for start in range(0, len(slugs), TENANTS_PER_READ):
        found = read_tenants(some := slugs[start : start + TENANTS_PER_READ])
        for slug in some:
            reading = partial(provision_tenant, stored=found.get(slug, Stored()))
            yield Unit(provision_tenant, slug), Unit(reading, slug)


def _save(request: Request, units: Sequence[Unit]) -> tuple[list[Outcome], list[str]]:
    """Return the outcomes, and notes on any mail that could not be sent."""
    outcomes: list[Outcome] = []
    notes: list[str] = []
    waiting: list[User] = []
    try:
        for saved in _run_in_transactions(request, units, Mode.SAVE):
            outcomes += saved
            waiting += [user for outcome in saved for user in outcome.to_welcome]
            # At once, since after a kill a second run would find these accounts unchanged.
            if not notes:  # A mail server that fails is tried only once more, at the end.
                notes, waiting = send_welcome(waiting), []
    finally:
        notes += send_welcome(waiting)
    return outcomes, notes


def _run_in_transactions(request: Request, units: Sequence[Unit], mode: Mode) -> Iterator[list[Outcome]]:
    """Yield the outcomes of each transaction, once it has ended."""

    @retry_on_deadlock
    def run_some(start: int) -> list[Outcome]:
        outcomes = []
        with lock([Space.PROVISION.key()]):
            if start and mode is Mode.REHEARSE and units[0] is SITE:
                SITE.run(request, mode)  # Its types and agents went with the last rollback.
            for _, unit in zip(time_budget(TRANSACTION_SECONDS), units[start:], strict=False):
                outcomes.append(unit.run(request, mode))
            if mode is Mode.REHEARSE:
                transaction.set_rollback(True)
            else:
                saved = [unit.slug for unit in units[:start] if unit.slug]
                what = (
                    f"Only these tenants were saved: {name_some(saved)}." if saved else "No tenant was saved."
                )
                _collect(Problems(), outcomes).raise_if_any(
                    f"The site changed after the file was checked. {what}"
                )
        return outcomes

    done = 0
    while done < len(units):
        if done and connection.vendor == "sqlite":
            time.sleep(PAUSE_SECONDS)
        yield (outcomes := run_some(done))
        done += len(outcomes)


def _collect(problems: Problems, outcomes: Sequence[Outcome]) -> Problems:
    for outcome in outcomes:
        for line, message in outcome.problems:
            problems.add(line, message, outcome.slug)
    return problems


def _summarise(request: Request, outcomes: Sequence[Outcome], *, is_saved: bool) -> Result:
    file, notes = request.file, []
    for outcome in sorted(outcomes, key=lambda one: one.slug):
        left = [f"Left alone, though the file does not name them: {', '.join(outcome.left)}."]
        scope = f"{outcome.slug}: " if outcome.slug else ""
        notes += [scope + note for note in outcome.notes + left * bool(outcome.left)]
    slugs = Tenant.objects.order_by("slug").values_list("slug", flat=True)
    if others := [slug for slug in slugs if slug not in file.tenants]:
        notes.append(f"Tenants that the file does not name are left alone: {name_some(others)}.")
    if any(one.workflows is not None and slug not in file.workflows for slug, one in file.tenants.items()):
        notes.append("Workflows are left alone, since their files did not come with the request.")
    if names := sorted({name for outcome in outcomes for name in outcome.without_sign_in}):
        notes.append(
            f"These users have no way to sign in yet: {name_some(names)}. Under `users`, give each an "
            "`initial_password_env`, or an `email` if the site has mail or single sign-on. Or run "
            "`towpath manage changepassword NAME`."
        )
    # An account that several tenants share is made again in each transaction of a rehearsal.
    changes = dict.fromkeys(change for outcome in outcomes for change in outcome.changes)
    return Result(list(changes), notes, is_saved)
