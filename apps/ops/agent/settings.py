"""What whoever runs an agent has chosen, checked before it first calls the portal."""

import ctypes
import logging
import os
import re
import stat
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from apps.core.errors import Invalid
from apps.engine.allowlist import AddressRule, Allowlist, parse_address_rule
from apps.engine.programs.catalog import Programs, load_programs
from apps.engine.worker.wire import TOKEN_PREFIX
from apps.ops.agent.client import Client, load_authorities, parse_portal_url
from apps.ops.agent.local_secrets import LocalSecrets, load_secrets, read_secret_file
from apps.ops.agent.token_store import FolderTokenStore

TOKEN_VARIABLE = "TOWPATH_AGENT_TOKEN"
LIMITS_PREFIX = "TOWPATH_AGENT_ALLOW"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    client: Client
    allowlist: Allowlist
    secrets: LocalSecrets = field(repr=False)
    token_store: FolderTokenStore
    programs: Programs
    concurrency: int
    spares: int
    shutdown_seconds: float


def load_settings(
    *,
    url: str,
    token_file: Path | None,
    ca_file: Path | None,
    secrets_file: Path | None,
    programs_file: Path | None,
    state_folder: str,
    addresses: Sequence[str],
    folders: Sequence[str],
    concurrency: int,
    spares: int,
    shutdown_seconds: float,
) -> Settings:
    """Raise Invalid if anything is wrong. The token and the secrets are taken out of the environment."""
    client = Client(parse_portal_url(url), _read_token(token_file), load_authorities(ca_file))
    secrets = load_secrets(secrets_file, os.environ)
    _erase_variables([TOKEN_VARIABLE, *secrets.variables])
    for file in (secrets_file, token_file):
        if file and file.stat().st_mode & (stat.S_IROTH | stat.S_IWOTH):
            logger.warning("Every user of this machine can open %s. Run `chmod 600` on it.", file)
    try:
        programs = load_programs(programs_file or Path(os.devnull))
    except ValueError as error:
        raise Invalid(str(error)) from None
    state = _parse_folder(state_folder, "--state-folder")
    own = [path.absolute() for path in (*secrets.files, token_file, ca_file, programs_file, state) if path]
    allowed = tuple(_parse_folder(one, "--allow-folder") for one in folders)
    allowlist = Allowlist(tuple(map(_parse_rule, addresses)), allowed, tuple(own))
    if allowlist.is_open:
        _check_meant_open()
    return Settings(
        client,
        allowlist,
        secrets,
        FolderTokenStore(state),
        programs,
        concurrency,
        spares,
        shutdown_seconds,
    )


def _check_meant_open() -> None:
    """Refuse to run without limits if a variable tried to set some, and otherwise say what that means."""
    if tried := sorted(name for name in os.environ if name.startswith(LIMITS_PREFIX)):
        raise Invalid(
            f"{tried[0]} is empty or misspelt, so nothing would be limited. "
            f"Set {LIMITS_PREFIX}_ADDRESSES or {LIMITS_PREFIX}_FOLDERS, or remove it."
        )
    logger.warning(
        "The portal's site admins can point this agent at any server on its network, and at the files "
        "of its user. Limit that with --allow-address and --allow-folder."
    )


def _read_token(file: Path | None) -> str:
    token = (read_secret_file(file) if file else os.environ.get(TOKEN_VARIABLE, "")).strip()
    advice = "A site admin makes one with `towpath agent token NAME`."
    if not token:
        raise Invalid(f"Set {TOKEN_VARIABLE} to the agent's token, or give --token-file. {advice}")
    if not re.fullmatch(rf"{TOKEN_PREFIX}[\w-]{{1,200}}", token, re.ASCII):
        raise Invalid(
            f"{file or TOKEN_VARIABLE} must hold only a token that starts with {TOKEN_PREFIX}. {advice}"
        )
    return token


def _parse_folder(text: str, option: str) -> Path:
    if not text.strip():  # as an unset variable leaves it, which must not mean the current folder
        raise Invalid(f"{option} is empty. Give a folder's path.")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 (Path's raises for a user without a home)


def _parse_rule(text: str) -> AddressRule:
    try:
        return parse_address_rule(text)
    except ValueError as error:
        raise Invalid(f"--allow-address: {error}.") from None


def _erase_variables(names: Iterable[str]) -> None:
    """Unset variables, and overwrite their values, which /proc would go on showing to other programs."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    for name in names:
        if value := getenv(os.fsencode(name)):
            ctypes.memset(value, 0, len(ctypes.string_at(value)))
        os.environ.pop(name, None)
