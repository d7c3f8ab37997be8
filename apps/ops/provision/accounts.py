"""Provisions users' accounts."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User

from apps.core.errors import Invalid
from apps.core.mail import can_mail
from apps.engine.definition.document import Location
from apps.ops.provision.changes import Mode, Outcome, Request, compare
from apps.ops.provision.problems import name_some
from apps.ops.provision.spec import UserSpec
from apps.permissions.first_password import add_account, awaits_password, update_account
from apps.permissions.users import check_new_password
from apps.signin.requirements import get_provider_name

# Hashing takes a third of a second, which a rehearsal need not spend.
STAND_IN_HASH = "pbkdf2_sha256$1$rehearsal$"


def provision_user(outcome: Outcome, name: str, location: Location, user: User | None = None) -> User | None:
    """Return the account of this name, made or changed as the file says, or None if that is refused."""
    request = outcome.request
    listed = request.file.site.users or {}
    spec = listed.get(name, UserSpec())
    with outcome.attempt(at=("users", name) if name in listed else location):
        user = user or User.objects.filter(username=name).first()
        # In the form in which it is stored, or every run would find it changed.
        email = spec.email and User.objects.normalize_email(spec.email)
        details = compare({"email": user.email} if user else {}, {"email": email})
        is_new_address, password_hash = bool(details), None
        if spec.initial_password and (user is None or awaits_password(user)):
            check_new_password(spec.initial_password)
            details.append("initial_password")
            password_hash = STAND_IN_HASH
            if outcome.mode is Mode.SAVE:
                password_hash = request.password_hashes.get(name) or make_password(spec.initial_password)
        if user is None or details:
            with outcome.change("user", name, "updated" if user else "created", details, on_site=True):
                values = {"email": email, "password_hash": password_hash}
                if user:
                    _refuse_namesake(outcome, user)
                    user = update_account(user=user, by=request.by, **values)
                else:
                    user = add_account(username=name, by=request.by, **values)
        if awaits_password(user) and user.is_active:
            if not (user.email and (can_mail() or get_provider_name())):
                outcome.without_sign_in.append(name)
            elif is_new_address and can_mail():
                outcome.to_welcome.append(user)
        return user
    return None


def _refuse_namesake(outcome: Outcome, user: User) -> None:
    """An address or a first password hands an account over, so the file must not mean another person."""
    tenants = outcome.request.file.tenants
    slugs = list(user.memberships.order_by("pk").values_list("tenant__slug", flat=True))
    is_known = any(slug in tenants and user.username in (tenants[slug].members or ()) for slug in slugs)
    if outcome.slug and not is_known and (slugs or user.is_superuser):
        who = "a site admin" if user.is_superuser else f"a member of {name_some(slugs)}"
        raise Invalid(
            f"{user} is {who}, and the file would change how that account signs in. If this is another "
            "person, choose another username. If not, change the account in the console first."
        )


def hash_passwords(request: Request, names: Iterable[str]) -> None:
    """Hash these users' initial passwords, before any transaction is open."""
    users = request.file.site.users or {}
    passwords = {name: text for name in names if name in users and (text := users[name].initial_password)}
    with ThreadPoolExecutor(4) as pool:
        request.password_hashes.update(
            zip(passwords, pool.map(make_password, passwords.values()), strict=True)
        )


def find_clashes(outcome: Outcome) -> None:
    """Report the file's users who would be mistaken for each other. Each alone would pass its rehearsal."""
    file = outcome.request.file
    places: dict[str, Location] = {
        name: ("tenants", slug, "members", name)
        for slug, one in file.tenants.items()
        for name in one.members or ()
    }
    places |= {name: ("users", name) for name in file.site.users or ()}
    owners: dict[tuple[str, str], str] = {}
    for name, location in places.items():
        email = (file.site.users or {}).get(name, UserSpec()).email or ""
        for what, field, text in (
            ("name, but for its capitals", "username__iexact", name),
            ("email address", "email__iexact", email),
        ):
            with outcome.attempt(at=location):
                other = owners.setdefault((what, text.lower()), name) if text else name
                # A pair that the site has stored already may stay.
                if (
                    other != name
                    and User.objects.filter(username__in=(name, other), **{field: text}).count() < 2
                ):
                    raise Invalid(f"The user {name} has the same {what} as {other}.")
