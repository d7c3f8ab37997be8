"""What every call under /agent/ goes through: HTTPS, the token, the limits, and errors as JSON.

A call's body is read last, once all else has been checked.
"""

import logging
import math
import re
import traceback
from collections.abc import Callable
from functools import wraps
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt

from apps.agents.tokens import authenticate
from apps.core.db import outages
from apps.core.db.locks import Busy
from apps.engine.errors import StepError, Stopped
from apps.engine.worker import wire
from apps.engine.worker.portal import BadReport, ClaimLost, PortalUnreachable
from apps.engine.worker.wire import Code, Failure
from apps.portal.api.throttles import meter
from apps.portal.web.middleware.proxies import is_from_this_machine
from apps.workflows.models import Agent

# Each value becomes an object, so a body of tiny ones would take far more memory than its size.
MAX_VALUES = 2_000_000
STRING = re.compile(rb'"[^"]*"?')

View = Callable[..., HttpResponseBase]
logger = logging.getLogger(__name__)


def endpoint(view: View) -> View:
    """Call `view(request, agent, ...)` for the token's agent, and turn whatever it raises into a reply."""

    @wraps(view)
    def serve(request: HttpRequest, **names: Any) -> HttpResponseBase:
        try:
            response = view(request, _admit(request), **names)
        except Exception as error:
            failure = explain(error, view.__name__)
            response = reply(Failure, failure, status=wire.STATUSES[failure.code])
            if failure.retry_after:
                response["Retry-After"] = str(math.ceil(failure.retry_after))
            # Django would log each call of every agent during an outage, which `explain` has noted.
            response._has_been_logged = failure.code == Code.UNAVAILABLE  # type: ignore[attr-defined]
        response["Cache-Control"] = "no-store"
        return response

    return csrf_exempt(serve)


def reply(kind: Any, value: Any, *, status: int = 200) -> HttpResponse:
    return HttpResponse(wire.encode(kind, value), content_type="application/json", status=status)


def count_call(caller: str, who: str) -> None:
    limit = settings.TOWPATH_API_CALLS_PER_MINUTE
    if wait := meter.count(caller, limit):
        raise Failure(Code.THROTTLED, f"{who} may make {limit:,} calls a minute.", retry_after=wait)


def read_body(request: HttpRequest, limit: int = wire.MAX_BODY_BYTES) -> bytes:
    length = request.META.get("CONTENT_LENGTH", "")
    if not re.fullmatch(r"[0-9]{1,18}", length):
        raise Failure(Code.INVALID, "The call needs a body, and a Content-Length header.")
    if int(length) > limit:
        raise Failure(Code.TOO_LARGE, f"The message has {int(length):,} bytes, and the limit is {limit:,}.")
    try:
        body = request.read(int(length))
    except OSError:
        body = b""
    if len(body) < int(length):
        raise Failure(Code.UNAVAILABLE, "The message was cut short. Send it again.")
    if has_too_many_values(body, MAX_VALUES):
        raise Failure(Code.TOO_LARGE, f"The message has over {MAX_VALUES:,} values.")
    return body


def has_too_many_values(body: bytes, limit: int) -> bool:
    """Count the commas and brackets outside JSON's strings, without parsing it."""
    if _count_separators(body) <= limit:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    # A value has at most a key and a text, with two quotes each.
    return unescaped.count(b'"') > 4 * limit or _count_separators(STRING.sub(b"", unescaped)) > limit


def _count_separators(text: bytes) -> int:
    return sum(map(text.count, (b",", b"[", b"{")))


def _admit(request: HttpRequest) -> Agent:
    if not (request.is_secure() or is_from_this_machine(request)):
        raise Failure(
            Code.INSECURE,
            "An agent on another machine must call over HTTPS. If it does, the portal must name the proxy "
            "that ends TLS in TOWPATH_TRUSTED_PROXIES, and that proxy must send X-Forwarded-Proto.",
        )
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or (agent := authenticate(text.strip())) is None:
        # Only failures are counted, so another client at the same address cannot lock out a valid token.
        caller = f"from {request.META.get('REMOTE_ADDR', '')}"[:64]
        if wait := meter.count(caller, settings.TOWPATH_API_FAILURES_PER_MINUTE):
            detail = "Too many calls from this address had no valid token. Check yours."
            raise Failure(Code.THROTTLED, detail, retry_after=wait)
        raise Failure(
            Code.BAD_TOKEN,
            "This is not an agent's token, or it was revoked. Make one with `towpath agent token NAME`.",
        )
    if request.method != "POST":
        raise Failure(Code.INVALID, "Every call of an agent is a POST.")
    return agent


def explain(error: Exception, call: str) -> Failure:
    """Return what to tell the agent about an error, and log it if it is the portal's own."""
    match error:
        case Failure():
            return error
        case ClaimLost():
            return Failure(Code.CLAIM_LOST, "This agent does not hold that claim.")
        case Stopped():
            return Failure(Code.STOPPED, "The step was told to stop.")
        case StepError():
            return Failure(Code.STEP_ERROR, error.message, step_code=error.code, is_transient=error.transient)
        case BadReport():
            return Failure(Code.INVALID, str(error))
    if is_outage := outages.is_temporary(error):
        outages.note(error)
    if is_outage or isinstance(error, Busy | PortalUnreachable):
        return Failure(Code.UNAVAILABLE, "The portal cannot use its database just now. Try again shortly.")
    _log_error(error, call)
    return Failure(Code.SERVER_ERROR, "The portal had an internal error, and its log says where.")


def _log_error(error: Exception, call: str) -> None:
    """Log where an error arose, but not its message, which may quote a password or a row."""
    trace = "".join(traceback.format_tb(error.__traceback__))
    logger.error("An agent's call of %s failed with %s:\n%s", call, type(error).__name__, trace)
