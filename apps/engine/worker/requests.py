"""A short call to a tenant's system, such as a preview or settling a claim, and its reply.

Workers, commands and remote agents all answer with `answer_request`. Only what is in `handlers` can be asked.
"""

import json
import logging
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, NoReturn, TypeVar, get_type_hints

from pydantic import ConfigDict, StringConstraints, TypeAdapter

from apps.engine.endpoints import Endpoint, scrub
from apps.engine.errors import StepError, Stopped
from apps.engine.monitor import Monitor
from apps.engine.worker import wire
from apps.engine.worker.handlers import HANDLERS

MAX_ANSWER_CHARACTERS = 8_000_000
MAX_ERROR_CHARACTERS = 4_000
MALFORMED = "The agent's answer is not of the expected form. Check that it has the portal's version."

T = TypeVar("T")
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    id: str  # which the reply must name
    handler: str  # a key of `HANDLERS`
    tenant: str  # the slug of the connection's tenant
    endpoint: Endpoint
    # This and the answer are JSON as ASCII text, since a source's names and values may be any text at all.
    arguments: str
    seconds: float | None  # its time limit; settling may have large files to publish, and has none


@dataclass(frozen=True)
class Reply:
    """Either an answer, or an error with its code."""

    answer: Annotated[str, StringConstraints(max_length=MAX_ANSWER_CHARACTERS)] = ""
    error: Annotated[str, StringConstraints(max_length=MAX_ERROR_CHARACTERS)] = ""
    code: Annotated[str, StringConstraints(pattern=r"^\w{0,50}$")] = ""

    @classmethod
    def refuse(cls, code: str, message: str) -> "Reply":
        text = message[:MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
        return cls(error=text, code=code)


def answer_request(request: Request, monitor: Monitor | None = None) -> Reply:
    """Call the request's handler within its time limit. Every failure is a reply that holds no secret."""
    monitor, endpoint = monitor or Monitor(), request.endpoint
    if (handler := HANDLERS.get(request.handler)) is None:
        return Reply.refuse("unknown_request", "The agent does not know this request. Upgrade it.")
    try:
        arguments = load_arguments(handler.function, json.loads(request.arguments))
        with monitor.stopping_after(request.seconds) if request.seconds else nullcontext():
            answer = json.dumps(handler.function(endpoint, monitor, **arguments), default=asdict)
    except Stopped:
        within = f" within {request.seconds:g} seconds" if request.seconds else ""
        return Reply.refuse("timeout", f"Connection {endpoint.name} did not answer{within}.")
    except StepError as error:
        return Reply.refuse(error.code, scrub(error.message, [endpoint]))
    except Exception:
        logger.error(scrub(f"Could not answer {request.handler}.\n{traceback.format_exc()}", [endpoint]))
        return Reply.refuse("internal", "The worker had an internal error, and its log says why.")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        message = f"The answer from {endpoint.name} is over {MAX_ANSWER_CHARACTERS:,} characters long."
        return Reply.refuse("too_large", message)
    return Reply(answer)


def dump_arguments(handler: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a handler's arguments as JSON values."""
    assert HANDLERS[handler.__name__].function is handler
    options: dict[str, Any] = {"mode": "json", "by_alias": True, "exclude_unset": True}
    return {
        name: _find_type(handler, name).dump_python((one,), **options)[0] for name, one in arguments.items()
    }


def load_arguments(handler: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _find_type(handler, name).validate_python((value,))[0] for name, value in values.items()}


def read_answer(handler: Callable[..., T], reply: Reply) -> T:
    """Return the answer in a reply. Raise StepError if it is an error, or not what the handler returns."""
    if reply.error:
        raise StepError(reply.code, reply.error)
    try:
        given = json.loads(reply.answer, parse_constant=_refuse_constant)
        answer: T = wire.conform(_read_hints(handler)["return"], given)
    except (wire.Failure, ValueError, RecursionError) as error:
        # Neither kind of message quotes the answer, which may hold a tenant's rows.
        logger.warning("An answer to %s was refused: %s", handler.__name__, error)
        raise StepError("malformed_answer", MALFORMED) from None
    return answer


@cache
def _read_hints(function: Callable[..., Any]) -> dict[str, Any]:
    return get_type_hints(function, include_extras=True)


@cache
def _find_type(function: Callable[..., Any], name: str) -> TypeAdapter[tuple[Any]]:
    # In a tuple, since pydantic takes no configuration for a bare TypedDict or dataclass.
    single: Any = GenericAlias(tuple, _read_hints(function)[name])
    return TypeAdapter(single, config=ConfigDict(extra="forbid"))


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
