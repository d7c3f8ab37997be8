"""`towpath agent run`. Unlike the other commands, it never sets Django up."""

import logging.config
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from apps.ops.cli.output import announce
from apps.ops.cli.processes import concurrency_option, spares_option
from config import logs

F = TypeVar("F", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False)


def _option(flag: str, name: str, variable: str, help: str, **more: Any) -> Callable[[F], F]:
    return click.option(flag, name, envvar=variable, show_envvar=True, help=help, **more)


@click.command("run")
@_option(
    "--url",
    "url",
    "TOWPATH_AGENT_URL",
    "The portal's address, such as https://etl.example.com.",
    required=True,
)
@concurrency_option
@spares_option
@_option(
    "--allow-address",
    "addresses",
    "TOWPATH_AGENT_ALLOW_ADDRESSES",
    "A host, network or unix socket that steps may reach, such as db:5432, 10.1.0.0/16 or *:443. "
    "Repeat it for more, or put spaces between them in the variable.",
    multiple=True,
    metavar="HOST[:PORT]",
)
@_option(
    "--allow-folder",
    "folders",
    "TOWPATH_AGENT_ALLOW_FOLDERS",
    "A folder that steps may use. With any address or folder, all others are refused. "
    "Repeat it for more, or put colons between them in the variable.",
    multiple=True,
    type=FOLDER,
)
@_option(
    "--secrets", "secrets_file", "TOWPATH_AGENT_SECRETS_FILE", "Secrets that stay here, as TOML.", type=FILE
)
@_option(
    "--programs", "programs_file", "TOWPATH_PROGRAMS_FILE", "The programs that steps may run.", type=FILE
)
@_option(
    "--ca-file", "ca_file", "TOWPATH_AGENT_CA_FILE", "The CA that signed the portal's certificate.", type=FILE
)
@_option(
    "--token-file", "token_file", "TOWPATH_AGENT_TOKEN_FILE", "In place of TOWPATH_AGENT_TOKEN.", type=FILE
)
@_option(
    "--state-folder",
    "state_folder",
    "TOWPATH_AGENT_STATE_FOLDER",
    "Where the OAuth tokens of local secrets are kept.",
    default="~/.local/state/towpath-agent",
    type=FOLDER,
)
@_option(
    "--shutdown-seconds",
    "shutdown_seconds",
    "TOWPATH_SHUTDOWN_SECONDS",
    "How long steps have to finish when the agent is stopped.",
    default=8.0,
    type=click.FloatRange(0, 86_400),
)
def run(**options: Any) -> None:
    """Run a remote agent's steps here. It needs only HTTPS to the portal, and TOWPATH_AGENT_TOKEN.

    The exit code is 1 if a setting is wrong, and 3 if the token is unknown or revoked.
    """
    logging.config.dictConfig(logs.configure_logging())
    from apps.ops.agent.poller import Agent, TurnedAway
    from apps.ops.agent.settings import load_settings

    try:
        Agent(load_settings(**options), announce).run()
    except TurnedAway as error:
        failure = click.ClickException(str(error))
        failure.exit_code = error.exit_code  # type: ignore[misc]
        raise failure from None
