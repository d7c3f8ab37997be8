"""Who changes what belongs to the whole site, where no tenant's member can be the actor."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.contrib.auth.models import User

from apps.permissions.models import Channel


@dataclass(frozen=True)
class SiteAdmin:
    """A site admin, with how the current request reached Towpath."""

    user: User
    channel: str = Channel.BROWSER
    read_only: bool = False  # signed in with a read-only token
    expires_at: datetime | None = None  # when that token expires
    checks: Sequence[str] = ()  # the sign-in requirements that the session or token meets

    def __str__(self) -> str:
        return self.user.get_username()


# A plain user acts in the browser, and None is the command line.
Actor = SiteAdmin | User | None


def get_user(by: Actor) -> User | None:
    return by.user if isinstance(by, SiteAdmin) else by


def get_channel(by: Actor) -> Channel:
    if isinstance(by, SiteAdmin):
        return Channel(by.channel)
    return Channel.BROWSER if by else Channel.COMMAND


def is_site_admin(by: Actor) -> bool:
    """The command line counts as one."""
    user = get_user(by)
    return user is None or user.is_superuser
