"""Read the OpenID Connect provider's claims about a user, and decide which of them to trust."""

from hashlib import sha256
from typing import Any

from allauth.socialaccount.models import SocialAccount
from django.conf import settings

Claims = dict[str, Any]
# xms_edov is Entra ID's way to say that the owner of the address's domain is verified.
VERIFIED_CLAIMS = ("email_verified", "xms_edov")


def read_claims(account: SocialAccount) -> Claims:
    """Merge the ID token's claims with the userinfo's, since some providers put a claim in only one."""
    token, user = account.extra_data.get("id_token", {}), account.extra_data.get("userinfo", {})
    if "email" in token and "email" in user and read_address(token) != read_address(user):
        token = {name: value for name, value in token.items() if name not in VERIFIED_CLAIMS}
    return {**token, **user}


def read_issuer(account: SocialAccount) -> str:
    return str(account.extra_data.get("id_token", {}).get("iss", ""))


def choose_uid(account: SocialAccount) -> str:
    """Return the key to store an identity under. Another issuer may give its subject to someone else."""
    issuer = read_issuer(account)
    holder = SocialAccount.objects.filter(provider=account.provider, uid=account.uid).first()
    qualified = sha256(f"{issuer} {account.uid}".encode()).hexdigest()
    return str(account.uid) if holder and read_issuer(holder) == issuer else qualified


def read_address(claims: Claims) -> str:
    address = str(claims.get("email") or "").lower()
    # Databases fold the case of other letters in ways that make different addresses equal.
    return address if address.isascii() else ""


def explain_unverified(claims: Claims) -> str:
    """Return why the email address does not prove who the user is, or "" if it does."""
    if not (address := read_address(claims)):
        return "Your provider sent no email address that can be used. Ask its admin to add one."
    stated = [claims[name] for name in VERIFIED_CLAIMS if claims.get(name) is not None]
    if stated:
        is_verified = all(str(value).lower() in ("true", "1") for value in stated)
        return "" if is_verified else "Your provider says that your email address is not verified."
    if _is_entra_guest(claims):
        return (
            "You are a guest of your provider's directory, which does not vouch for your email address. "
            "Its admin can add the optional claim xms_edov to Towpath's ID tokens."
        )
    domain = address.rpartition("@")[2]
    if {"*", domain} & set(settings.SOCIALACCOUNT_PROVIDERS["openid_connect"]["TRUSTED_DOMAINS"]):
        return ""
    return (
        "Your provider does not say whether your email address is verified. If only its admins can set "
        f"addresses, as in Entra ID, a site admin can trust them: add {domain} to TOWPATH_OIDC_TRUST_EMAIL, "
        "or set that to true for every domain."
    )


def _is_entra_guest(claims: Claims) -> bool:
    """Return whether the user is an Entra ID guest. `tid` names the directory, and `idp` a guest's own."""
    is_foreign = claims.get("idp", claims.get("iss")) != claims.get("iss")
    return "tid" in claims and (is_foreign or str(claims.get("acct")) == "1")
