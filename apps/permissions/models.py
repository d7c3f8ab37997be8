from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn, Self

from django.conf import settings
from django.core.exceptions import PermissionDenied
from django.db import models
from django.utils import timezone
from django.utils.functional import cached_property

from apps.core.db.indexes import TrigramIndex
from apps.core.db.prepared import prepared
from apps.permissions.actions import READING, Action
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.tenants.models import Tenant


class WorkflowType(models.Model):
    """A class of workflows that permissions attach to. Types are the same in every tenant."""

    name = models.SlugField(primary_key=True)
    description = models.CharField(max_length=200, blank=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class Role(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="roles")
    name = models.SlugField()
    is_admin = models.BooleanField(default=False, help_text="May do everything, and manage the tenant.")
    own_runs_only = models.BooleanField(default=False, help_text="Sees only the runs that they started.")

    ownership = Ownership(tenant="tenant")
    objects = RestrictedQuerySet["Role"].as_manager()

    class Meta:
        ordering = ["id"]
        constraints = [
            models.UniqueConstraint(
                fields=["tenant", "name"],
                name="role_name_unique",
                violation_error_message="This tenant already has a role of that name.",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def matrix(self) -> dict[str, list[str]]:
        """Return the granted actions by workflow type."""
        granted = {(grant.type_id, grant.action) for grant in self.grants.all()}
        types = sorted({name for name, _ in granted})
        return {name: [action for action in Action.values if (name, action) in granted] for name in types}

    def covers(self, other: "Role") -> bool:
        """Return whether this role allows everything that the other does."""
        if self.is_admin or other.is_admin:
            return self.is_admin
        ours, theirs = (set(role.grants.values_list("type", "action")) for role in (self, other))
        return ours >= theirs and self.own_runs_only <= other.own_runs_only


class Grant(models.Model):
    role = models.ForeignKey(Role, models.CASCADE, related_name="grants")
    type = models.ForeignKey(WorkflowType, models.CASCADE, related_name="+")
    action = models.CharField(max_length=20, choices=Action)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["role", "type", "action"], name="grant_unique")]

    def __str__(self) -> str:
        return f"{self.action} {self.type_id}"


@prepared
def _read_grants(role_id: int) -> "models.QuerySet[Grant, tuple[str, str]]":
    return Grant.objects.filter(role=role_id).values_list("action", "type_id")


class Channel(models.TextChoices):
    """How a request reached Towpath."""

    BROWSER = "browser"
    API = "api", "API"
    COMMAND = "command", "Command line"
    SYSTEM = "system", "Towpath"


class Member(models.Model):
    """A user's membership of a tenant, and the actor that is passed to every service.

    Site admins and the command line act through unsaved members; see `members.py`.
    """

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="members")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships")
    role = models.ForeignKey(Role, models.RESTRICT, related_name="members")
    created_at = models.DateTimeField(auto_now_add=True)

    # These describe the current request, and are not stored.
    channel: str = Channel.BROWSER
    is_trusted = False  # a site admin or the command line
    read_only = False  # signed in with a read-only token
    expires_at: datetime | None = None  # when that token expires
    checks: Sequence[str] = ()  # the sign-in requirements that the session or token meets

    ownership = Ownership(tenant="tenant", user="user")
    objects = RestrictedQuerySet["Member"].as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "user"], name="member_unique")]

    def __str__(self) -> str:
        return self.user.get_username() if self.user_id else Channel(self.channel).label

    @property
    def is_admin(self) -> bool:
        return self.role.is_admin and not self.read_only

    @property
    def sees_only_own_runs(self) -> bool:
        return self.role.own_runs_only and not self.role.is_admin

    @cached_property
    def grants(self) -> frozenset[tuple[str, str]]:
        return frozenset(_read_grants(self.role.pk))

    def find_types(self, action: str) -> set[str]:
        """Return the workflow types on which the role grants an action. No grant counts without View."""
        return {name for act, name in self.grants if act == action and (Action.VIEW, name) in self.grants}

    def may_attempt(self, action: str) -> bool:
        return Action(action) in READING or not self.read_only

    def may(self, action: str, workflow_type: WorkflowType | str | None = None) -> bool:
        """Return whether the member may take an action on a type or, if none is given, on at least one."""
        if not self.may_attempt(action):
            return False
        if self.role.is_admin:
            return True
        types = self.find_types(action)
        return bool(types) if workflow_type is None else str(workflow_type) in types

    def may_all(self, action: str, types: str) -> bool:
        """Return whether the member may take an action on all these space-separated workflow types."""
        return all(self.may(action, name) for name in types.split())

    def explain_denial(self, action: str, workflow_type: str) -> str:
        """Return the reason to show on a control that the role may not use, or "" if it may."""
        verb = "delete runs of" if action == Action.DELETE else action
        denial = f"Your role may not {verb} {workflow_type} workflows."
        return "" if self.may(action, workflow_type) else denial

    def require(self, action: str, subject: models.Model) -> None:
        """Raise PermissionDenied unless `restrict` returns this row for this action."""
        model: Any = type(subject)
        if not model.objects.restrict(self, action).filter(pk=subject.pk).exists():
            self.deny(f"{Action(action).label.lower()} on this {subject._meta.verbose_name}")

    def require_admin(self) -> None:
        if not self.is_admin:
            self.deny("admin")

    def require_site_admin(self) -> None:
        if not self.is_trusted or self.read_only:
            self.deny("site admin")

    def require_any(self, action: Action) -> None:
        """Refuse unless the member may take the action on at least one workflow type."""
        if not self.may(action):
            self.deny(action.label.lower())

    def deny(self, permission: str) -> NoReturn:
        if self.read_only:
            raise PermissionDenied("This token is read-only.")
        raise PermissionDenied(f"Your role, {self.role}, lacks the permission: {permission}.")


class Token(models.Model):
    """A Bearer token. It acts with whatever rights its owner has at the time of each call."""

    # None for a site token.
    tenant = models.ForeignKey(Tenant, models.CASCADE, null=True, blank=True, related_name="tokens")
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=100)
    prefix = models.CharField(max_length=12, editable=False)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    read_only = models.BooleanField(default=False)
    # The sign-in requirements that its creator had met, so that it grants no more access than they had.
    checks = models.JSONField(default=list, blank=True, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    used_at = models.DateTimeField(null=True, editable=False)

    ownership = Ownership(tenant="tenant", user="user")
    objects = RestrictedQuerySet["Token"].as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return self.name

    @property
    def is_exempt(self) -> bool:
        """Return whether sign-in rules are waived: no member's password can create a command-line token."""
        return Channel.COMMAND in self.checks

    def meets(self, requirement: str) -> bool:
        return not requirement or requirement in self.checks or self.is_exempt


class InvitationQuerySet(RestrictedQuerySet["Invitation"]):
    def pending(self) -> Self:
        """Return those that can be accepted: they have not expired, and their sender is still an admin."""
        return self.filter(self._is_pending())

    def lapsed(self) -> Self:
        return self.exclude(self._is_pending())

    def _is_pending(self) -> models.Q:
        sender = Member.objects.filter(tenant=models.OuterRef("tenant"), user=models.OuterRef("sender"))
        is_admin = models.Q(sender__is_superuser=True) | models.Exists(sender.filter(role__is_admin=True))
        return models.Q(is_admin, sender__is_active=True, expires_at__gt=timezone.now())


class Invitation(models.Model):
    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="invitations")
    sender = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    email = models.EmailField()
    role = models.ForeignKey(Role, models.CASCADE, related_name="+")
    shown_digest = models.CharField(max_length=64, unique=True)
    mailed_digest = models.CharField(max_length=64, unique=True)
    expires_at = models.DateTimeField()

    ownership = Ownership(tenant="tenant")
    objects = InvitationQuerySet.as_manager()

    def __str__(self) -> str:
        return self.email


AUDIT_SEARCH_FIELDS = ("actor", "action", "subject", "details")


class AuditEvent(models.Model):
    """Who did what. Names are copied, so that an entry outlives its actor and its subject."""

    # None for a change to the whole site.
    tenant = models.ForeignKey(Tenant, models.PROTECT, null=True, related_name="audit_events")
    at = models.DateTimeField(default=timezone.now)
    actor = models.CharField(max_length=150)
    channel = models.CharField(max_length=10, choices=Channel)
    action = models.CharField(max_length=40)
    subject = models.CharField(max_length=300)
    details = models.JSONField(default=dict)

    ownership = Ownership(tenant="tenant")
    objects = RestrictedQuerySet["AuditEvent"].as_manager()

    class Meta:
        ordering = ["-id"]
        indexes = [
            models.Index(fields=["tenant", "-id"], name="audit_by_tenant"),
            models.Index(fields=["at"], name="audit_by_time"),
            TrigramIndex(fields=AUDIT_SEARCH_FIELDS, name="audit_search"),
        ]

    def __str__(self) -> str:
        return f"{self.actor}: {self.action} {self.subject}"
