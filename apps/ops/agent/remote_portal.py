"""The `Portal` of a step on a remote agent. Its methods are calls over HTTP, made from their signatures."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from apps.engine.errors import StepError, Stopped
from apps.engine.secret_store import SecretStore
from apps.engine.worker import wire
from apps.engine.worker.heartbeat import SILENCE_IN_LEASES
from apps.engine.worker.portal import BadReport, ClaimLost, Portal
from apps.engine.worker.wire import Code, Failure
from apps.ops.agent.client import REPLY_SECONDS, persist
from apps.ops.agent.local_secrets import check_unmasked
from apps.ops.agent.settings import Settings

# This may carry the only copy of a token that has just rotated.
IRREPLACEABLE, IRREPLACEABLE_SECONDS = "end_turn", 600


@dataclass
class RemotePortal:
    """The calls under one claim's or one request's path. Any thread may make them."""

    settings: Settings
    path: str
    is_time_up: Callable[[], bool]  # whether the agent's shutdown can wait no longer
    tenant: str = ""
    lease_seconds: float = 20
    # A process that makes no call for this long has hung with its heartbeat, and the kernel ends it.
    silence_seconds: int = 120
    # When the heartbeat stops the step, unless a beat is answered first. No call may hold it up past that.
    _stops_at: float = math.inf

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in wire.list_methods(Portal):
            raise AttributeError(name)
        return partial(self._call, wire.list_methods(Portal)[name])

    def send(self, path: str, body: bytes, *, seconds: float) -> bytes:
        """Post to a whole path, again and again for at most so long."""
        return persist(partial(self._post, path, body), seconds=seconds, is_over=self.is_time_up)

    def note_contact(self) -> None:
        self._stops_at = time.monotonic() + SILENCE_IN_LEASES * self.lease_seconds

    def _call(self, method: wire.Method, /, *args: Any, **kwargs: Any) -> Any:
        name, path = method.name, self.path + wire.CALLS + method.name
        if name in wire.list_methods(SecretStore) and self._is_local(*args, **kwargs):
            return getattr(self.settings.token_store, name)(*args, **kwargs)
        body = method.encode_arguments(*args, **kwargs)
        # By then the portal has taken the node back, and an open transaction only holds others up.
        repeat = partial(persist, seconds=SILENCE_IN_LEASES * self.lease_seconds, is_over=self._is_over)
        try:
            if method.returns_file:
                return repeat(lambda: self.settings.client.download(path, body, seconds=self._choose_wait()))
            # The heartbeat repeats the first two itself, with fresher arguments.
            if name == "beat":
                # A beat that hangs must leave time for another before the lease runs out.
                reply = self._post(path, body, max(self.lease_seconds / 4, 2))
                self.note_contact()
            elif name == "save_progress":
                reply = self._post(path, body)
            elif name == IRREPLACEABLE:
                reply = persist(partial(self._post, path, body), seconds=IRREPLACEABLE_SECONDS)
            else:
                reply = repeat(lambda: self._post(path, body, self._choose_wait()))
            check_unmasked(reply)
            return wire.decode(method.result, reply)
        except Failure as failure:
            if isinstance(error := _translate(failure), ClaimLost):
                self._stops_at = 0
            raise error from None

    def _is_over(self) -> bool:
        return self.is_time_up() or time.monotonic() > self._stops_at

    def _choose_wait(self) -> float:
        """Return the seconds that one try may wait for its reply."""
        return min(REPLY_SECONDS, max(self._stops_at - time.monotonic(), self.lease_seconds / 10))

    def _is_local(self, connection: str, *args: Any, **kwargs: Any) -> bool:
        return self.settings.secrets.holds(self.tenant, connection)

    def _post(self, path: str, body: bytes, seconds: float = REPLY_SECONDS) -> bytes:
        signal.alarm(self.silence_seconds)
        return self.settings.client.post(path, self.settings.secrets.mask(self.tenant, body), seconds=seconds)


def _translate(failure: Failure) -> Exception:
    match failure.code:
        case Code.CLAIM_LOST | Code.BAD_TOKEN:
            return ClaimLost()
        case Code.STOPPED:
            return Stopped()
        case Code.STEP_ERROR:
            return StepError(failure.step_code, failure.detail, transient=failure.is_transient)
    return BadReport(failure.detail)
