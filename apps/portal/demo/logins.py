"""The demo's users. Their passwords are generated once, and kept so that each start can print them."""

import json
from dataclasses import dataclass

from django.conf import settings
from django.contrib.auth.models import User

from apps.core.errors import Refused
from apps.permissions.members import command_line_member, set_member
from apps.permissions.provision import create_user, generate_password
from apps.tenants.models import Tenant

SITE_ADMIN = "site admin"
# Each user's role, and the tenants in which they have it.
CAST = {
    "site-admin": (SITE_ADMIN, []),
    "admin": ("admin", ["chandlery"]),
    "editor": ("editor", ["chandlery", "boatyard"]),
    "operator": ("operator", ["chandlery"]),
    "viewer": ("viewer", ["chandlery"]),
    "boatyard-operator": ("operator", ["boatyard"]),
}


@dataclass(frozen=True)
class Login:
    username: str
    password: str
    role: str
    tenant: str


def create_logins() -> None:
    if taken := User.objects.filter(username__in=CAST).first():
        raise Refused(f"This site already has a user named {taken}. Give the demo a TOWPATH_HOME of its own.")
    passwords = {username: generate_password() for username in CAST}
    for username, (role, slugs) in CAST.items():
        user = create_user(username=username, password=passwords[username], site_admin=role == SITE_ADMIN)
        for tenant in Tenant.objects.filter(slug__in=slugs):
            set_member(member=command_line_member(tenant), user=user, role=role)
    path = settings.TOWPATH_PRIVATE / "demo_logins.json"
    path.touch(mode=0o600)
    path.write_text(json.dumps(passwords))


def read_logins() -> list[Login]:
    """Return the saved logins, or nothing if the demo is not installed."""
    path = settings.TOWPATH_PRIVATE / "demo_logins.json"
    if not path.exists() or not User.objects.filter(username__in=CAST).exists():
        return []
    passwords = json.loads(path.read_text())
    return [Login(name, passwords[name], role, ", ".join(slugs)) for name, (role, slugs) in CAST.items()]
