"""The keys of a provisioning file. None stands for a key that is left out, which changes nothing."""

from functools import cache
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model

from apps.connections.credentials import list_parts
from apps.engine.definition.base import Names, Text

MAX_TENANTS = 5000


def _refuse_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Give a number here, not true or false.")
    return value


Count = Annotated[Annotated[int, BeforeValidator(_refuse_flag)], Field(ge=1, lt=2**31)]
Days = Annotated[Count | None, BeforeValidator(lambda days: None if days == "forever" else days)]


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)
    # The keys whose value may also come from KEY_env or KEY_file.
    secret_keys: ClassVar[tuple[str, ...]] = ()


class UserSpec(Entry):
    secret_keys = ("initial_password",)
    email: str | None = None
    initial_password: Text | None = Field(None, repr=False)


class DescribedSpec(Entry):
    description: str | None = None


class AgentSpec(DescribedSpec):
    remote: bool | None = None


class RoleSpec(Entry):
    grants: dict[str, Names] | None = None
    own_runs_only: bool | None = None


class ConnectionSpec(Entry):
    url: Text | None = Field(None, repr=False)
    password: Text | None = Field(None, repr=False)
    agent: str | None = None
    description: str | None = None
    roles: Names | None = None

    @property
    def parts(self) -> dict[str, str]:
        given = {name: getattr(self, name) for name in self.secret_keys if name not in ("url", "password")}
        return {name: text for name, text in given.items() if text is not None}


@cache
def make_connection_spec() -> type[ConnectionSpec]:
    """Add a key for each part that an installed connector takes, such as a certificate."""
    fields: dict[str, Any] = {part.name: (str | None, Field(None, repr=False)) for part in list_parts()}
    model = create_model("ConnectionSpec", __base__=ConnectionSpec, **fields)
    model.secret_keys = ("url", "password", *fields)
    return model


class RuleSpec(Entry):
    kinds: Names | None = None
    types: Names | None = None


class ChannelSpec(Entry):
    secret_keys = ("url",)
    medium: Literal["email", "slack", "teams", "webhook"] | None = None
    recipients: Names | None = None
    url: Text | None = Field(None, repr=False)
    rules: list[RuleSpec] | None = None


class AllowancesSpec(Entry):
    networks: Names | None = None
    folders: Names | None = None


class TenantSpec(Entry):
    name: Text | None = None
    time_zone: Text | None = None
    max_running_nodes: Count | None = None
    required_sign_in: Literal["any", "totp", "oidc"] | None = None
    # As in the API, None keeps for ever. `model_fields_set` tells it from a key that is left out.
    keep_runs_days: Days = None
    keep_logs_days: Days = None
    keep_rejects_days: Days = None
    roles: dict[str, RoleSpec] | None = None
    members: dict[str, Text] | None = None
    allowances: AllowancesSpec | None = None
    agents: Names | None = None
    connections: dict[str, ConnectionSpec] | None = None
    channels: dict[str, ChannelSpec] | None = None
    workflows: Names | None = None
    variables: dict[str, str] = {}


class SiteSpec(Entry):
    defaults: dict[str, Any] | None = None
    tenants: dict[str, TenantSpec] | None = None
    users: dict[str, UserSpec] | None = None
    workflow_types: dict[str, DescribedSpec] | None = None
    agents: dict[str, AgentSpec] | None = None
    channels: dict[str, ChannelSpec] | None = None
