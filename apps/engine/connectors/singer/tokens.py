"""Keeps the tokens that a tap renews by rewriting its config file."""

import json
import time
from collections.abc import Mapping
from typing import Any, Self
from uuid import uuid4

from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.monitor import Monitor
from apps.engine.programs.catalog import Tap
from apps.engine.programs.tap_settings import name_grant
from apps.engine.secret_store import MAX_TOKEN_LENGTH, TURN_SECONDS, Tokens

WAIT_SECONDS = 1


class RenewedTokens:
    """Holds a turn at the tokens while the tap runs, since two runs would spend the same refresh token."""

    def __init__(self, tap: Tap, endpoint: Endpoint, monitor: Monitor) -> None:
        if monitor.secret_store is None:
            message = f"{endpoint.database} renews its tokens, and there is nowhere to keep them here."
            raise StepError("bad_settings", message)
        self.keys, self.monitor, self.store = tap.renews, monitor, monitor.secret_store
        self._turn = endpoint.name, name_grant(tap, endpoint), uuid4().hex
        self._renewed: Tokens | None = None

    def __enter__(self) -> Self:
        is_first = True
        while (stored := self.store.take_turn(*self._turn)) is None:
            if is_first:
                self.monitor.log("Waiting for another run of the tap that uses the same tokens.")
            is_first = False
            self.monitor.stopped.wait(WAIT_SECONDS)
            self.monitor.check()
        self._stored, self._taken_at = stored, time.monotonic()
        self.values: dict[str, Any] = json.loads(stored.refresh_token or "{}")
        return self

    def __exit__(self, *exception: object) -> None:
        self.store.end_turn(*self._turn, self._renewed)

    def keep(self) -> None:
        """Store the tokens that were noted, and go on holding the turn."""
        if renewed := self._renewed:
            # Under another id, they are stored as the next version, and the turn is not ended.
            self.store.end_turn(*self._turn[:2], uuid4().hex, renewed)
            self._stored, self._renewed = renewed, None
        if time.monotonic() - self._taken_at > TURN_SECONDS / 4:
            self.store.take_turn(*self._turn)
            self._taken_at = time.monotonic()

    def note(self, config: Mapping[str, Any]) -> None:
        """Take the config as the tap left it."""
        values = {key: config[key] for key in self.keys if key in config}
        if not values or values == self.values:
            return
        self.values = values
        if len(text := json.dumps(values)) > MAX_TOKEN_LENGTH:
            self.monitor.warn(
                f"The tap's new tokens are not kept: they exceed {MAX_TOKEN_LENGTH:,} characters."
            )
        else:
            self._renewed = Tokens(self._stored.version + 1, refresh_token=text)
