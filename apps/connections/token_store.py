"""The portal's store of the tokens that connectors obtain."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import timedelta

from django.conf import settings
from django.db.models import Q, QuerySet

from apps.connections.encryption import decrypt, encrypt
from apps.connections.endpoints import unseal
from apps.connections.models import Connection, OAuthGrant
from apps.core.db import outages
from apps.core.db.locks import database_now
from apps.engine.catalogue.builtin import SINGER
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError
from apps.engine.programs.tap_settings import name_grant
from apps.engine.secret_store import TURN_SECONDS, Tokens
from apps.engine.web_credentials import read_oauth

MAX_GRANTS = 5000  # of one tenant
UNUSED = timedelta(days=30)


@dataclass(frozen=True)
class TokenStore:
    """A SecretStore for the named connections. Call it outside a transaction, so that it commits at once."""

    tenant_id: int
    connections: Collection[str]

    def take_turn(self, connection: str, grant: str, turn: str) -> Tokens | None:
        row = self._find(connection, grant)
        if (sealed := outages.persist(lambda: self._take(row, grant, turn))) is None:
            return None
        try:
            return Tokens(**json.loads(decrypt(sealed, owner=connection).get("tokens", "{}")))
        except StepError:
            # Starting again from the entered token could make the provider revoke all that followed it.
            self.end_turn(connection, grant, turn, None)
            raise

    def end_turn(self, connection: str, grant: str, turn: str, tokens: Tokens | None) -> None:
        row = self._find(connection, grant)
        if tokens:
            sealed = encrypt({"tokens": json.dumps(asdict(tokens))})
            current = row.filter(Q(holder=turn) | Q(version=tokens.version - 1))
            outages.persist(lambda: current.update(version=tokens.version, sealed_tokens=sealed))
        outages.persist(lambda: row.filter(holder=turn).update(holder=""))

    def _find(self, connection: str, grant: str) -> QuerySet[OAuthGrant]:
        if connection not in self.connections:
            raise StepError("connection_missing", f"This work does not use the connection {connection}.")
        return OAuthGrant.objects.filter(tenant=self.tenant_id, digest=grant)

    def _take(self, row: QuerySet[OAuthGrant], grant: str, turn: str) -> str | None:
        now = database_now()
        if not row.exists():
            if OAuthGrant.objects.filter(tenant=self.tenant_id).count() >= MAX_GRANTS:
                message = f"This tenant has used over {MAX_GRANTS:,} OAuth credentials in {UNUSED.days} days."
                raise StepError("too_many_tokens", message)
            new = OAuthGrant(tenant_id=self.tenant_id, digest=grant, held_until=now)
            OAuthGrant.objects.bulk_create([new], ignore_conflicts=True)
        free = row.filter(Q(holder__in=("", turn)) | Q(held_until__lt=now))
        is_taken = free.update(holder=turn, held_until=now + timedelta(seconds=TURN_SECONDS))
        return row.get().sealed_tokens if is_taken else None


def delete_unused_tokens(tenant_id: int) -> None:
    """Delete the tokens that nothing has used lately, unless a connection leads to them."""
    old = OAuthGrant.objects.filter(tenant=tenant_id, held_until__lt=database_now() - UNUSED)
    if not old.exists():
        return
    connections = Connection.objects.filter(tenant=tenant_id).exclude(sealed_secrets="")
    try:
        used = {_find_grant(unseal(connection, Access())) for connection in connections}
    except StepError:
        return  # A key is missing, and may come back.
    old.exclude(digest__in=used).delete()


def reset_unreadable_tokens(tenant_id: int, endpoint: Endpoint) -> None:
    """Once a connection's secrets are entered again, forget its tokens if their key is lost."""
    if digest := _find_grant(endpoint):
        drop_unreadable_tokens(OAuthGrant.objects.filter(tenant=tenant_id, digest=digest))


def drop_unreadable_tokens(grants: QuerySet[OAuthGrant]) -> None:
    for grant in grants:
        try:
            decrypt(grant.sealed_tokens, owner="")
        except StepError:
            grant.delete()


def _find_grant(endpoint: Endpoint) -> str:
    if endpoint.scheme == SINGER.scheme:
        tap = settings.TOWPATH_PROGRAMS.taps.get(endpoint.database)
        return name_grant(tap, endpoint) if tap and tap.renews else ""
    oauth = read_oauth(endpoint) if "token_url" in endpoint.options else None
    return oauth.grant if oauth else ""
