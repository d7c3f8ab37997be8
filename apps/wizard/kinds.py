"""What the wizard can do with each kind of connection, as its connector says."""

from dataclasses import dataclass

from apps.engine.endpoints import EXAMPLES, parse_url
from apps.engine.errors import StepError


@dataclass(frozen=True)
class Abilities:
    source_key: str | None = None
    is_writable: bool = False
    title: str = ""


def find_abilities(scheme: str) -> Abilities:
    from apps.engine.connectors import find_connector  # It is slow to load, and few pages need it.

    try:
        connector = find_connector(scheme)
    except (ImportError, KeyError, StepError):
        return Abilities()  # Its driver is not installed.
    return Abilities(connector.source_key, connector.is_writable(), connector.__name__)


def list_schemes() -> list[tuple[str, str]]:
    found = {scheme: find_abilities(scheme) for scheme in EXAMPLES}
    return [(scheme, abilities.title) for scheme, abilities in found.items() if abilities.source_key]


def takes_path(scheme: str) -> bool:
    example = parse_url("", EXAMPLES[scheme])
    return bool(example.path and not example.host)
