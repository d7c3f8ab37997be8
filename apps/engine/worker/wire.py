"""The HTTP API between a remote agent and the portal. Both ends use these paths, messages and errors.

Every call is a POST of JSON with `Authorization: Bearer TOKEN` and a Content-Length, and is safe to repeat.
The reply is 200 with the result as JSON, or an error status with `{"code": ..., "detail": ...}`.
Unknown keys are ignored, so that a patch release can add some.
"""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from importlib import metadata
from typing import Annotated, Any, BinaryIO, NotRequired, cast, get_type_hints
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator
from typing_extensions import TypedDict

ROOT = "/agent/v1/"
POLL = "poll"  # takes a `Poll`, and returns `Work`
SIGN_OFF = "sign-off"  # takes a `Poll`, from a process that is exiting
ORDER = "order"  # under `Claim.path`: takes {}, and returns the `Order`
ENDING = "ending"  # under `Claim.path`: takes the `Ending`
# Under `Claim.path`, the name of a method of `Portal` follows. Under requests/ID/, one of `SecretStore`.
CALLS = "calls/"

TOKEN_PREFIX = "tpa_"
MAX_SLOTS = 256
MAX_POLL_BYTES = 64 * 1024
MAX_BODY_BYTES = 32 * 1024 * 1024

# Bytes need not be text, and a float need not be finite.
_JSON = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64", ser_json_inf_nan="constants")


class Code(StrEnum):
    """Why a call was refused."""

    INSECURE = "insecure"  # plain HTTP from another machine
    BAD_TOKEN = "bad_token"  # unknown or revoked
    WRONG_VERSION = "wrong_version"  # only a poll gets this; poll again after `retry_after`
    CLAIM_LOST = "claim_lost"  # stop the step and forget it
    NOT_FOUND = "not_found"
    INVALID = "invalid"
    TOO_LARGE = "too_large"
    THROTTLED = "throttled"
    UNAVAILABLE = "unavailable"  # the portal's database is out of reach or busy
    STEP_ERROR = "step_error"  # the method raised a `StepError`, which `Failure.step_code` names
    STOPPED = "stopped"  # the method raised `Stopped`
    SERVER_ERROR = "server_error"


STATUSES = {
    Code.INVALID: 400,
    Code.BAD_TOKEN: 401,
    Code.INSECURE: 403,
    Code.NOT_FOUND: 404,
    Code.WRONG_VERSION: 409,
    Code.STOPPED: 409,
    Code.CLAIM_LOST: 410,
    Code.TOO_LARGE: 413,
    Code.STEP_ERROR: 422,
    Code.THROTTLED: 429,
    Code.SERVER_ERROR: 500,
    Code.UNAVAILABLE: 503,
}


@dataclass
class Failure(Exception):
    """A refused call, and the body of its reply."""

    code: Code
    detail: str
    retry_after: float = 0  # seconds
    step_code: str = ""
    is_transient: bool = False  # of the `StepError`

    def __str__(self) -> str:
        return self.detail

    @property
    def may_retry(self) -> bool:
        return self.code in (Code.THROTTLED, Code.UNAVAILABLE)


@dataclass(frozen=True)
class Claim:
    """A node that the agent may run. It has a lease, so fetch its order at once."""

    node: int
    id: UUID

    @property
    def path(self) -> str:
        return f"claims/{self.node}/{self.id}/"


class Poll(BaseModel):
    """An agent's process says that it is alive, and how much it can take.

    Fields may only be added, with defaults, so that an agent of any version can be told that it is wrong.
    """

    process: UUID  # chosen at random when the process starts
    version: Annotated[str, Field(pattern=r"^[0-9A-Za-z.+!_-]{1,40}$")]
    host: Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,255}$")]
    pid: Annotated[int, Field(ge=0, lt=2**31)]
    concurrency: Annotated[int, Field(ge=1, le=MAX_SLOTS)]
    free_slots: Annotated[int, Field(ge=0, le=MAX_SLOTS)] = 0  # for nodes
    # Only for nodes of tenants that have none running on the agent.
    free_spare_slots: Annotated[int, Field(ge=0, le=MAX_SLOTS)] = 0
    free_request_slots: Annotated[int, Field(ge=0, le=MAX_SLOTS)] = 0  # for requests and recoveries
    # Set after a poll that got no reply: the claims in hand. The process's other claims are then given back.
    holding: Annotated[list[UUID], Field(max_length=2 * MAX_SLOTS)] | None = None


@dataclass(frozen=True)
class Question:
    """A request or a recovery. Its answer is posted to `path`."""

    id: str
    request: JsonValue  # a `Request`, for `convert`

    @property
    def path(self) -> str:
        return f"requests/{self.id}/answer"


@dataclass(frozen=True)
class Work:
    agent: str  # the name of the token's agent
    pause_seconds: float  # until the next poll, unless a slot becomes free first
    claims: tuple[Claim, ...] = ()
    questions: tuple[Question, ...] = ()


@cache
def get_version() -> str:
    return metadata.version("towpath")


def is_compatible(version: str) -> bool:
    """Return whether an agent of this version may work for this portal: the first two numbers must match."""
    return version.split(".")[:2] == get_version().split(".")[:2]


def encode(kind: Any, value: Any) -> bytes:
    """Return a value of the given type as JSON. Half of a surrogate pair, as in a file's name, becomes ?."""
    return json.dumps(simplify(kind, value), ensure_ascii=False, separators=(",", ":")).encode(
        errors="replace"
    )


def simplify(kind: Any, value: Any) -> Any:
    """Return a value of the given type as plain lists, dictionaries and scalars."""
    return _adapt(kind).dump_python((value,), mode="json", by_alias=True, warnings=False)[0]


def decode(kind: Any, body: bytes) -> Any:
    """Return JSON as a value of the given type. The error for anything else quotes none of the values."""
    try:
        return _make_validator(kind).validate_json(b"[%b]" % body)[0]
    except ValidationError as error:
        raise _describe_invalid(error) from None


def conform(kind: Any, value: Any) -> Any:
    """Like `decode`, for JSON that has been parsed."""
    try:
        return _make_validator(kind).validate_python((value,))[0]
    except ValidationError as error:
        raise _describe_invalid(error) from None


def _describe_invalid(error: ValidationError) -> Failure:
    first = error.errors(include_input=False, include_url=False, include_context=False)[0]
    if "recursion limit" in first["msg"]:
        return Failure(Code.INVALID, "The message is nested too deeply.")
    place = re.sub(r"[^\w.]", "?", ".".join(map(str, first["loc"][1:])), flags=re.ASCII)[:100]
    return Failure(Code.INVALID, f"{place or 'The message'}: {first['msg'][:200]}.")


def convert(kind: Any, value: JsonValue) -> Any:
    """Undo `simplify`."""
    return decode(kind, json.dumps(value).encode())


@cache
def _adapt(kind: Any) -> TypeAdapter[tuple[Any]]:
    # In a tuple, since pydantic takes no configuration for a bare dataclass or TypedDict.
    return TypeAdapter(tuple[kind], config=_JSON)


@cache
def _make_validator(kind: Any) -> SchemaValidator:
    return SchemaValidator(fail_fast(_adapt(kind).core_schema), {"val_json_bytes": "base64"})


def fail_fast(schema: Any) -> Any:
    """Return a core schema that stops at a collection's first wrong item. A million errors take 1 GB."""
    if isinstance(schema, list):
        return [fail_fast(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {key: value if key == "default" else fail_fast(value) for key, value in schema.items()}
    is_collection = copy.get("type") in ("list", "tuple", "set", "frozenset", "dict")
    return copy | {"fail_fast": True} if is_collection else copy


class Method:
    """How a method of a Protocol is called: its arguments are one JSON object, and its result is JSON."""

    def __init__(self, function: Callable[..., Any]) -> None:
        hints = get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.name, self.result = function.__name__, hints["return"]
        self._signature = inspect.Signature(parameters)
        fields = {
            one.name: hints[one.name] if one.default is one.empty else NotRequired[hints[one.name]]
            for one in parameters
        }
        self.arguments = cast(Any, TypedDict)(self.name, fields)

    @property
    def returns_file(self) -> bool:
        """Whether the reply is not JSON but the bytes of a file, of any size."""
        return self.result is BinaryIO

    def encode_arguments(self, *args: Any, **kwargs: Any) -> bytes:
        return encode(self.arguments, self._signature.bind(*args, **kwargs).arguments)

    def decode_arguments(self, body: bytes) -> dict[str, Any]:
        return dict(decode(self.arguments, body))


@cache
def list_methods(protocol: type) -> dict[str, Method]:
    """Return a Protocol's public methods by name. Nothing else can be called."""
    functions = inspect.getmembers(protocol, inspect.isfunction)
    return {name: Method(function) for name, function in functions if not name.startswith("_")}
