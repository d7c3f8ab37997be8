"""Run actions, such as Stop. Menus, dialogs, bulk actions and API endpoints are made from these records."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, wraps
from importlib import import_module
from typing import Any, TypeVar, cast

from apps.core.db.locks import retry_on_deadlock
from apps.core.errors import Refused
from apps.execution import actions
from apps.permissions.actions import Action
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.workflows.confirmations import check_confirmation, fingerprint

Service = TypeVar("Service", bound=Callable[..., Run | None])

_registered: dict[str, "RunAction"] = {}


@dataclass(kw_only=True)
class RunAction:
    """Something that a member can do to one run. docs/extending.md has an example."""

    name: str  # the last part of its URLs, so it must differ from a run's others, such as `log` and `note`
    label: str  # the verb on its buttons
    done: str  # that verb's past participle, for messages
    icon: str  # a Material Symbol
    order: int  # its place in the menu: Restart is 10, Stop 20, Undo 30 and Delete 40
    permission: Action  # what the member's role must grant on the run's workflow type
    explain_state: Callable[..., str]  # returns why the run's state forbids the action, or ""
    explanation: str  # the text of its confirmation dialog
    bulk_explanation: str = ""  # the same for several runs; without it there is no bulk action
    is_destructive: bool = False  # makes the dialog's button red
    applies_to: Callable[[Run], bool] = lambda run: True  # whether a run's menu lists it at all
    # A digest of what the dialog showed. `check` refuses if it has changed since.
    fingerprint: Callable[[Run], str] = lambda run: ""
    service: Callable[..., Run | None] = field(init=False)

    def register(self, service: Service) -> Service:
        """Register the action with its service, and wrap the service so that it checks the permission."""

        @wraps(service)
        def checked(*, member: Member, run: Run, **options: Any) -> Run | None:
            member.require(self.permission, run)
            return service(member=member, run=run, **options)

        if _registered.setdefault(self.name, self) is not self:
            raise ValueError(f"There is already a run action named {self.name}. Choose another name.")
        self.service = retry_on_deadlock(checked)
        return cast(Service, self.service)

    def explain_refusal(self, member: Member, run: Run, **details: Any) -> str:
        """Return the reason to show on a disabled control, or "" if the member can take the action."""
        denial = member.explain_denial(self.permission, run.type_id)
        return denial or self.explain_state(member, run, **details)

    def check(self, member: Member, run: Run, confirmation: str, **details: Any) -> None:
        """Refuse if the run's state forbids the action, or has changed since the member confirmed it.

        The service calls this under its lock, with the run as it has just read it.
        """
        if reason := self.explain_state(member, run, **details):
            raise Refused(reason)
        check_confirmation(confirmation, self.fingerprint(run))


def fingerprint_run(run: Run) -> str:
    return fingerprint(run.pk, run.status, run.restarts, run.version_id, run.undone_in)


@cache
def list_run_actions() -> list[RunAction]:
    """Import every module of this package, and return the actions that they register, in menu order."""
    for module in pkgutil.walk_packages(actions.__path__, f"{actions.__name__}."):
        import_module(module.name)
    return sorted(_registered.values(), key=lambda action: action.order)
