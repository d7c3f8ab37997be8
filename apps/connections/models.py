import ipaddress
from dataclasses import replace
from pathlib import Path
from typing import Self

from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import models

from apps.engine.catalogue import get_kind
from apps.engine.definition.base import NAME_PATTERN
from apps.engine.endpoints import Endpoint
from apps.permissions.actions import READING, Action
from apps.permissions.models import Member, Role
from apps.permissions.restrict import Ownership, RestrictedQuerySet
from apps.storage.services import discard_on_delete
from apps.tenants.models import Tenant

UPLOADS = "uploads"  # the scheme of the connection through which a tenant's uploads are read


class ConnectionQuerySet(RestrictedQuerySet["Connection"]):
    def restrict(self, member: Member, action: str = Action.VIEW) -> Self:
        """A connection has no workflow type, so the permission on any one type is enough."""
        if member.role.is_admin:
            return super().restrict(member, action)
        if not member.may(Action.VIEW_OBJECTS if action in READING else Action.EDIT):
            return self.none()
        granted = Connection.roles.through.objects.filter(role=member.role).values("connection")
        return self.filter(models.Q(is_limited=False) | models.Q(pk__in=granted), tenant=member.tenant_id)


class Connection(models.Model):
    """A database or file store. Its fields are those that `parse_url` allows."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="connections")
    name = models.CharField(
        max_length=100,
        validators=[RegexValidator(NAME_PATTERN.replace("$", r"\Z"), "Use letters, digits, _, - and dots.")],
    )
    description = models.CharField(max_length=200, blank=True)
    scheme = models.CharField(max_length=40)
    host = models.CharField(max_length=255, blank=True)
    port = models.PositiveIntegerField(null=True, blank=True)
    database = models.CharField(max_length=255, blank=True)
    username = models.CharField(max_length=255, blank=True)
    path = models.CharField(max_length=1024, blank=True)
    options = models.JSONField(default=dict, blank=True)
    # The one agent that can reach it, if any. Its host or folder is then as that agent's machine knows it.
    agent = models.CharField(max_length=100, blank=True, default="")
    sealed_secrets = models.TextField(blank=True, editable=False)
    # The agents that a site admin lets have its secrets, if they are remote and it names none.
    shared_with = models.JSONField(default=list, blank=True, editable=False)
    # A site admin or the command line gave this exact address, so it need not be public or allowed.
    is_trusted = models.BooleanField(default=False, editable=False)
    is_limited = models.BooleanField(default=False, help_text="Only admins and the chosen roles may use it.")
    roles = models.ManyToManyField(Role, blank=True, related_name="+")
    updated_at = models.DateTimeField(auto_now=True)

    ownership = Ownership(tenant="tenant")
    objects = ConnectionQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [
            models.UniqueConstraint(
                fields=["tenant", "name"],
                name="connection_name_unique",
                violation_error_message="This tenant already has a connection of that name.",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def address(self) -> Endpoint:
        """The endpoint without secrets or permission to connect. `endpoints.py` adds those."""
        return Endpoint(
            name=self.name,
            scheme=self.scheme,
            host=self.host,
            port=self.port,
            database=self.database,
            username=self.username,
            path=self.path,
            options=self.options,
            pinned_to=self.agent,
        )

    def withholds_secrets_from(self, remote_agent: str) -> bool:
        return bool(self.sealed_secrets) and remote_agent not in (self.agent, *self.shared_with)

    @property
    def location(self) -> str:
        """The URL of the database, folder or service, without credentials and options, and the way there."""
        kind = get_kind(self.scheme)
        port = None if kind and self.port == kind.port else self.port
        # These give each user a folder or schema of their own.
        user = self.username if self.scheme in ("sftp", "oracle") else ""
        place = Endpoint("", self.scheme, self.host.lower(), port, self.database.rstrip("/"), user, self.path)
        via = {"via": self.options["via"]} if "via" in self.options else {}
        return replace(place, options=via, pinned_to=self.agent).full_address

    @property
    def full_address(self) -> str:
        return self.display_url if self.scheme == UPLOADS else self.address.full_address

    @property
    def display_url(self) -> str:
        return "uploads://" if self.scheme == UPLOADS else self.address.display_url


class UploadQuerySet(RestrictedQuerySet["Upload"]):
    def restrict(self, member: Member, action: str = Action.VIEW) -> Self:
        return self.filter(connection__in=Connection.objects.restrict(member, action))


class Upload(models.Model):
    """A file in the default storage. Its name is only a label, and never part of a path."""

    connection = models.ForeignKey(Connection, models.PROTECT, related_name="uploads")
    name = models.CharField(max_length=200)
    stored_as = models.CharField(max_length=200)
    size = models.PositiveBigIntegerField()
    uploaded_by = models.CharField(max_length=200)
    uploaded_at = models.DateTimeField(auto_now=True)

    ownership = Ownership(tenant="connection__tenant")
    objects = UploadQuerySet.as_manager()

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["connection", "name"], name="upload_name_unique")]

    def __str__(self) -> str:
        return self.name


class Allowance(models.Model):
    """A private address range or a server folder that a site admin has opened to a tenant."""

    class Kind(models.TextChoices):
        NETWORK = "network", "Address range"
        FOLDER = "folder"

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="allowances")
    kind = models.CharField(max_length=10, choices=Kind)
    value = models.CharField(max_length=1024, help_text="Such as 10.20.0.0/16, or /srv/drop/acme.")

    ownership = Ownership(tenant="tenant")
    objects = RestrictedQuerySet["Allowance"].as_manager()

    class Meta:
        verbose_name = "allowed address or folder"
        verbose_name_plural = "allowed addresses and folders"
        constraints = [models.UniqueConstraint(fields=["tenant", "kind", "value"], name="allowance_unique")]

    def __str__(self) -> str:
        return self.value

    def clean(self) -> None:
        if self.kind == self.Kind.FOLDER and not Path(self.value).is_absolute():
            raise ValidationError({"value": "Give the folder's whole path, starting with /."})
        if self.kind == self.Kind.NETWORK:
            try:
                ipaddress.ip_network(self.value)
            except ValueError as error:
                raise ValidationError({"value": f"{error}. Write a range like 10.20.0.0/16."}) from None


class MaskKey(models.Model):
    """The secret with which a tenant's copies hash the values that they mask."""

    tenant = models.OneToOneField(Tenant, models.CASCADE, related_name="+")
    sealed_key = models.TextField(editable=False)

    def __str__(self) -> str:
        return f"mask key of {self.tenant}"


class OAuthGrant(models.Model):
    """The tokens that stem from one set of OAuth credentials, and who is renewing them."""

    tenant = models.ForeignKey(Tenant, models.CASCADE, related_name="+")
    digest = models.CharField(max_length=64)  # of the credentials, as they were entered
    version = models.PositiveIntegerField(default=0)
    sealed_tokens = models.TextField(blank=True, editable=False)
    holder = models.CharField(max_length=32, blank=True)
    held_until = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["tenant", "digest"], name="oauth_grant_unique")]

    def __str__(self) -> str:
        return f"OAuth tokens of {self.tenant}"


discard_on_delete(Upload, "stored_as")
