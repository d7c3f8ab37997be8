"""The `Portal` of a step on a remote agent. Its methods are calls over HTTP, made from their signatures."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from apps.engine.errors import StepError, Stopped
from apps.engine.secret_store import SecretStore
from apps.engine.worker import wire
from apps.engine.worker.portal import BadReport, ClaimLost, Portal
from apps.engine.worker.wire import Code, Failure
from apps.ops.agent.client import REPLY_SECONDS, persist
from apps.ops.agent.local_secrets import check_unmasked
from apps.ops.agent.settings import Settings

# The heartbeat repeats these itself, with fresher arguments.
UNREPEATED = ("beat", "save_progress")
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

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in wire.list_methods(Portal):
            raise AttributeError(name)
        return partial(self._call, wire.list_methods(Portal)[name])

    def send(self, path: str, body: bytes, *, seconds: float) -> bytes:
        """Post to a whole path, again and again for at most so long."""
        return persist(partial(self._post, path, body), seconds=seconds, is_over=self.is_time_up)

    def _call(self, method: wire.Method, /, *args: Any, **kwargs: Any) -> Any:
        name, path = method.name, self.path + wire.CALLS + method.name
        if name in wire.list_methods(SecretStore) and self._is_local(*args, **kwargs):
            return getattr(self.settings.token_store, name)(*args, **kwargs)
        body = method.encode_arguments(*args, **kwargs)
        # By then the portal has taken the node back, and an open transaction only holds others up.
        seconds = 2 * self.lease_seconds
        try:
            if method.returns_file:
                download = partial(self.settings.client.download, path, body)
                return persist(download, seconds=seconds, is_over=self.is_time_up)
            if name in UNREPEATED:
                reply = self._post(path, body)
            elif name == IRREPLACEABLE:
                reply = persist(partial(self._post, path, body), seconds=IRREPLACEABLE_SECONDS)
            else:
                reply = self.send(path, body, seconds=seconds)
            check_unmasked(reply)
            return wire.decode(method.result, reply)
        except Failure as failure:
            raise _translate(failure) from None

    def _is_local(self, connection: str, *args: Any, **kwargs: Any) -> bool:
        return self.settings.secrets.holds(self.tenant, connection)

    def _post(self, path: str, body: bytes) -> bytes:
        signal.alarm(self.silence_seconds)
        # A beat that hangs must leave time for another before the lease runs out.
        seconds = max(self.lease_seconds / 4, 2) if path.endswith("/beat") else REPLY_SECONDS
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
