"""Invitations. Each has two keys: one is shown to the sender, and the other is only mailed to the invitee."""

import secrets
from dataclasses import dataclass
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from apps.core.errors import Refused
from apps.core.mail import make_link, send_mail
from apps.core.validation import validate_and_save
from apps.permissions import audit
from apps.permissions.models import AuditEvent, Invitation, Member
from apps.permissions.roles import find_role
from apps.permissions.tokens import digest

LIFETIME = timedelta(days=7)
MAX_PER_DAY = 200
GONE = "This invitation has expired, was withdrawn or has been used. Ask its sender for a new one."


class AlreadyMember(Refused):
    """The user's role already covers the invitation's, so the invitation stays unused for someone else."""


@dataclass(frozen=True)
class Sent:
    invitation: Invitation
    link: str  # only a path, if the site does not know its own URL
    mail_error: str

    @property
    def was_mailed(self) -> bool:
        return not self.mail_error


def invite(*, member: Member, email: str, role: str) -> Sent:
    """Send an invitation that replaces any to the same address. Never reveal whether it has an account."""
    member.require_admin()
    member.tenant.require_active()
    tenant, now = member.tenant, timezone.now()
    today = AuditEvent.objects.filter(tenant=tenant, action="invitation.add", at__gt=now - timedelta(days=1))
    if today.count() >= MAX_PER_DAY:
        raise Refused(f"A tenant may send {MAX_PER_DAY} invitations in 24 hours. Try again later.")
    shown, mailed = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
    invitation = Invitation(
        tenant=tenant,
        sender=member.user,
        email=email.strip().lower(),
        role=find_role(tenant, role),
        shown_digest=digest(shown),
        mailed_digest=digest(mailed),
        expires_at=now + LIFETIME,
    )
    with transaction.atomic():
        tenant.invitations.filter(Q(email=invitation.email) | Q(expires_at__lte=now)).delete()
        validate_and_save(invitation)
        audit.record(member, "invitation.add", invitation, role=role)
    text = (
        f"{member} invites you to {tenant} on Towpath, as {role}.\n\n{_link(mailed)}\n\n"
        f"The link works once, within {LIFETIME.days} days. Do not pass it on.\n"
    )
    result = send_mail([invitation.email], f"Join {tenant} on Towpath", text)
    return Sent(invitation, _link(shown), result.error)


def _link(key: str) -> str:
    return make_link(reverse("invitation", args=[key]))


@transaction.atomic
def withdraw_invitation(*, member: Member, invitation: Invitation) -> None:
    member.require("delete", invitation)
    audit.record(member, "invitation.withdraw", invitation, role=invitation.role.name)
    invitation.delete()


def find_invitation(key: str) -> Invitation | None:
    either = Q(shown_digest=digest(key)) | Q(mailed_digest=digest(key))
    return Invitation.objects.pending().filter(either, tenant__deleting_since=None).first()


def came_by_mail(invitation: Invitation, key: str) -> bool:
    return invitation.mailed_digest == digest(key)


@transaction.atomic
def accept_invitation(*, invitation: Invitation, user: User) -> None:
    """Give the user the invitation's role, unless their own covers it. The account is not changed."""
    if not Invitation.objects.filter(pk=invitation.pk).delete()[0]:
        raise Refused(GONE)
    members = invitation.tenant.members
    member = members.select_for_update().filter(user=user).first()
    if member and member.role.covers(invitation.role):
        raise AlreadyMember(
            f"You already have the role {member.role}, which allows all that {invitation.role} does. "
            "The invitation was not used."
        )
    details = audit.compare({"role": member.role.name} if member else None, {"role": invitation.role.name})
    member, _ = members.update_or_create(user=user, defaults={"role": invitation.role})
    audit.record(member, "invitation.accept", invitation, **details, by=str(invitation.sender))
