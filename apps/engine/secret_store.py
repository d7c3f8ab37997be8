"""Where a connector keeps the tokens that it obtains, so that a token that rotates is never spent twice.

A connector finds the store at `Monitor.secret_store`. It takes a turn, renews the tokens if nobody else has,
and ends the turn with the result. Both calls are safe to repeat.
"""

from dataclasses import dataclass, field
from typing import Annotated, Protocol

from pydantic import Field

MAX_TOKEN_LENGTH = 16_000
# A turn that nobody ends passes to the next holder after this long.
TURN_SECONDS = 40

ConnectionName = Annotated[str, Field(max_length=100)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
TurnId = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Token = Annotated[str, Field(max_length=MAX_TOKEN_LENGTH)]


@dataclass(frozen=True)
class Tokens:
    """What the latest renewal gave. Before the first one, every field has its default."""

    version: Annotated[int, Field(ge=0, lt=2**31)] = 0  # the number of renewals
    refresh_token: Token = field(default="", repr=False)
    access_token: Token = field(default="", repr=False)
    renew_at: Annotated[float, Field(allow_inf_nan=False)] | None = None  # in seconds since 1970
    # A digest of the settings, such as the scope, that the access token was asked for with.
    settings: Annotated[str, Field(max_length=64)] = ""


class SecretStore(Protocol):
    """`grant` is a digest of the credentials that a person entered, and names the tokens that stem from them.

    So an edit of the connection and a renewal never overwrite each other, and a connection that is tested
    before it is saved finds its tokens afterwards. `turn` is a random id that the caller chooses.
    """

    def take_turn(self, connection: ConnectionName, grant: Digest, turn: TurnId) -> Tokens | None:
        """Hold the grant for TURN_SECONDS from now, and return its tokens. If another does, return None."""

    def end_turn(
        self, connection: ConnectionName, grant: Digest, turn: TurnId, tokens: Tokens | None
    ) -> None:
        """Commit the tokens, if any are given, and let go. It must work after Stop, and after a lost claim.

        If the turn has run out, the tokens are kept only if their version follows the stored one.
        """
