"""The portal's store of the tokens that connectors obtain."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from datetime import timedelta

from django.db.models import Q, QuerySet

from apps.connections.encryption import decrypt, encrypt
from apps.connections.models import OAuthGrant
from apps.core.db.locks import database_now
from apps.engine.errors import StepError
from apps.engine.secret_store import TURN_SECONDS, Tokens

MAX_GRANTS = 5000  # of one tenant


@dataclass(frozen=True)
class TokenStore:
    """A SecretStore for the named connections. Call it outside a transaction, so that it commits at once."""

    tenant_id: int
    connections: Collection[str]

    def take_turn(self, connection: str, grant: str, turn: str) -> Tokens | None:
        row, now = self._find(connection, grant), database_now()
        if not row.exists():
            if OAuthGrant.objects.filter(tenant=self.tenant_id).count() >= MAX_GRANTS:
                message = f"This tenant has used over {MAX_GRANTS:,} OAuth credentials. Try again in a week."
                raise StepError("too_many_tokens", message)
            new = OAuthGrant(tenant_id=self.tenant_id, digest=grant, held_until=now)
            OAuthGrant.objects.bulk_create([new], ignore_conflicts=True)
        free = row.filter(Q(holder__in=("", turn)) | Q(held_until__lt=now))
        if not free.update(holder=turn, held_until=now + timedelta(seconds=TURN_SECONDS)):
            return None
        try:
            return Tokens(
                **json.loads(decrypt(row.get().sealed_tokens, owner=connection).get("tokens", "{}"))
            )
        except StepError:
            # Their key is lost. The connection's own secrets were readable, so they have been entered again.
            return Tokens()

    def end_turn(self, connection: str, grant: str, turn: str, tokens: Tokens | None) -> None:
        row = self._find(connection, grant)
        if tokens:
            sealed = encrypt({"tokens": json.dumps(asdict(tokens))})
            current = row.filter(Q(holder=turn) | Q(version=tokens.version - 1))
            current.update(version=tokens.version, sealed_tokens=sealed)
        row.filter(holder=turn).update(holder="")

    def _find(self, connection: str, grant: str) -> QuerySet[OAuthGrant]:
        if connection not in self.connections:
            raise StepError("connection_missing", f"This work does not use the connection {connection}.")
        return OAuthGrant.objects.filter(tenant=self.tenant_id, digest=grant)
