"""Connections' secrets that stay on the agent's machine, each bound to the address that it is meant for."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from apps.connections.credentials import attach
from apps.core.errors import Invalid
from apps.engine.endpoints import Endpoint, parse_url
from apps.engine.errors import StepError
from apps.workflows.files import read_text_file

VARIABLE_PREFIX = "TOWPATH_AGENT_CONNECTION_"
LONG_SECRET_LENGTH = 12
# Unlike the usual mask, data does not hold this by chance.
DATA_MASK = b"***local-secret***"
EXAMPLE = "postgresql://etl:PASSWORD@db.internal/shop"


@dataclass
class LocalSecrets:
    endpoints: dict[tuple[str, str], Endpoint] = field(default_factory=dict)  # by tenant and connection
    # Where the secrets came from. Steps must be kept from both.
    files: list[Path] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)

    def holds(self, tenant: str, connection: str) -> bool:
        return (tenant, connection) in self.endpoints

    def apply(self, tenant: str, given: Endpoint) -> Endpoint:
        """Return the endpoint to use in place of the portal's. Raise if the portal's leads elsewhere.

        Nothing of the portal's is mixed in, since an option or a secret could send the others astray.
        """
        if (local := self.endpoints.get((tenant, given.name))) is None:
            return given
        if differences := ", ".join(_list_differences(local, given)):
            raise StepError(
                "local_secret_refused",
                f"The agent keeps the secrets of connection {given.name} for another address, so it did not "
                f"connect. What differs: {differences}. Change the connection back, or ask whoever runs "
                "the agent to change its secrets too.",
            )
        return replace(local, access=given.access, agent=given.agent, pinned_to=given.pinned_to)

    def mask(self, tenant: str, body: bytes) -> bytes:
        """Mask a tenant's long secrets in JSON, even inside data, such as a preview of a server's echo.

        The engine masks every secret in messages. In data, a short one could well be an ordinary value.
        """
        for (owner, _), endpoint in self.endpoints.items():
            for secret in (*endpoint.secrets.values(), *endpoint.obtained) if owner == tenant else ():
                if len(secret) >= LONG_SECRET_LENGTH and secret not in endpoint.display_url:
                    for spelling in _list_spellings(secret):
                        body = body.replace(spelling.encode(errors="replace"), DATA_MASK)
        return body


def check_unmasked(reply: bytes) -> None:
    """Refuse data that comes back masked, such as a loop's item or a rejected row. It would load wrongly."""
    if DATA_MASK in reply:
        raise StepError(
            "local_secret_masked",
            "A value that this step needs contains a secret that the agent keeps, so the portal has it only "
            f"as {DATA_MASK.decode()}. Choose a secret that is not in the data, and read the source again.",
        )


def _list_spellings(secret: str) -> set[str]:
    """Return a text as JSON holds it, alone and inside other JSON, as answers and rejected rows are."""
    inner = (secret, json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1])
    return {json.dumps(text, ensure_ascii=False)[1:-1] for text in inner}


def _list_differences(local: Endpoint, given: Endpoint) -> Iterator[str]:
    """Name the parts that differ. An option that only the agent has, such as a stricter sslmode, is none."""
    port = local.kind.port
    pairs = {
        "kind": (local.scheme, given.scheme),
        "host": (local.host.lower(), given.host.lower()),
        "port": (local.port or port, given.port or port),
        "database or path": (local.database.rstrip("/"), given.database.rstrip("/")),
        "user": (local.username, given.username),
    }
    yield from (name for name, (ours, theirs) in pairs.items() if ours != theirs)
    yield from (
        name for name, text in given.options.items() if text.split() != local.options.get(name, "").split()
    )


def load_secrets(file: Path | None, environment: Mapping[str, str]) -> LocalSecrets:
    """Read the secrets file and the variables. No error quotes a value."""
    reader = _Reader(file.parent if file else Path(), environment)
    if file:
        for tenant, connections in _parse(file, reader.read_file(file)).items():
            if not isinstance(connections, dict) or not all(
                isinstance(one, dict) for one in connections.values()
            ):
                raise Invalid(
                    f"{file}: Put each connection under a line such as [acme.shop], its tenant and name."
                )
            for name, keys in connections.items():
                reader.add(f"{file}: [{tenant}.{name}]", tenant, name, keys)
    for variable in sorted(name for name in environment if name.startswith(VARIABLE_PREFIX)):
        if not (found := re.fullmatch(r"([\w-]+)/([\w.-]+)=(.+)", reader.read_variable(variable).strip())):
            raise Invalid(f"{variable} must name the tenant, the connection and its URL: acme/shop={EXAMPLE}")
        reader.add(variable, found[1], found[2], {"url": found[3]})
    return reader.secrets


def _parse(file: Path, text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Invalid(f"{file} is nested too deeply.") from None
    except tomllib.TOMLDecodeError as error:
        # Its message can quote a character, or a password that it took for a key.
        place = found[1] if (found := re.search(r"\(at (line \d+)", str(error))) else "its end"
        if re.search("overwrite|twice", str(error)):
            raise Invalid(f"{file}, {place}: This key or connection is given twice.") from None
        raise Invalid(
            f"{file}, {place}: This is not TOML. Write key = 'value', in straight quotes."
        ) from None


class _Reader:
    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        self.secrets = LocalSecrets()
        self._folder, self._environment = folder, environment

    def add(self, origin: str, tenant: str, name: str, keys: Mapping[str, object]) -> None:
        try:
            if self.secrets.holds(tenant, name):
                raise Invalid("This connection is given twice.")
            self.secrets.endpoints[tenant, name] = _make_endpoint(name, self._read_values(keys))
        except (Invalid, StepError) as error:
            raise Invalid(f"{origin}: {error}") from None

    def _read_values(self, keys: Mapping[str, object]) -> dict[str, str]:
        """Return the keys, with each KEY_env and KEY_file replaced by KEY and its value."""
        values: dict[str, str] = {}
        for key, text in keys.items():
            if not isinstance(text, str) or not text.strip() or "\0" in text:
                raise Invalid(f"`{key}` must be text in quotes, and not empty.")
            name = re.sub("_(env|file)$", "", key)
            if name in values:
                raise Invalid(f"Give only one of `{name}`, `{name}_env` and `{name}_file`.")
            if key == f"{name}_env":
                if not re.fullmatch(r"[A-Za-z_]\w{0,199}", text, re.ASCII):
                    raise Invalid(f"`{key}` takes the name of a variable, such as SHOP_PASSWORD, with no $.")
                text = self.read_variable(text).rstrip("\r\n")
            elif key == f"{name}_file":
                if not text.isprintable() or len(text) > 500:
                    raise Invalid(f"`{key}` takes the path of a file. The text itself goes in `{name}`.")
                text = self.read_file(self._folder / os.path.expanduser(text)).rstrip("\r\n")  # noqa: PTH111
            elif re.fullmatch(r"\$\{\w+\}", text):
                raise Invalid(f"A variable in `{key}` is not filled in. Use `{key}_env`.")
            values[name] = text
        return values

    def read_variable(self, name: str) -> str:
        if not self._environment.get(name, "").strip():
            raise Invalid(f"The environment variable {name} is not set, or is empty.")
        self.secrets.variables.append(name)
        return self._environment[name]

    def read_file(self, file: Path) -> str:
        self.secrets.files.append(file.absolute())
        return read_secret_file(file)


def read_secret_file(file: Path) -> str:
    if not (text := read_text_file(file)).strip():
        raise Invalid(f"{file} is empty.")
    return text


def _make_endpoint(name: str, values: dict[str, str]) -> Endpoint:
    if "url" not in values:
        raise Invalid("Give the `url` that the secrets are meant for, as the portal shows it.")
    endpoint = parse_url(name, values.pop("url"))
    if password := values.pop("password", ""):
        if "\n" in password:
            raise Invalid("The password has several lines. Give only the password.")
        endpoint = replace(endpoint, secrets={"password": password})
    endpoint = attach(endpoint, values)
    if not endpoint.secrets or endpoint.path:
        raise Invalid("It holds no password or other secret for a server. Add one, or leave it out.")
    return endpoint
