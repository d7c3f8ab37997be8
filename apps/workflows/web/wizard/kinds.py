"""What the wizard can do with each kind of connection, as the catalogue says."""

from dataclasses import dataclass

from apps.engine.catalogue import Kind, get_kind, list_kinds


@dataclass(frozen=True)
class Abilities:
    source_key: str | None = None
    target_key: str | None = None
    modes: tuple[str, ...] = ()
    is_web: bool = False


def find_abilities(scheme: str) -> Abilities:
    if not (kind := get_kind(scheme)):
        return Abilities()
    source_key = next((key for key in ("table", "path") if key in kind.sources), None)
    return Abilities(source_key, kind.target, kind.modes, kind.address == "web")


def list_schemes(*, is_site_admin: bool) -> list[tuple[str, str]]:
    return [(kind.scheme, kind.title) for kind in list_kinds() if is_site_admin or not kind.site_admins_only]


def describe_fields() -> dict[str, dict[str, str]]:
    """For each scheme, the fields of the address form that it takes, with a label where it has its own."""
    return {kind.scheme: _describe(kind) for kind in list_kinds()}


def list_examples() -> dict[str, str]:
    return {kind.scheme: kind.example for kind in list_kinds()}


def _describe(kind: Kind) -> dict[str, str]:
    parts = {part.name: part.title for part in kind.parts}
    if kind.is_on_disk:
        return {"path": "Path", **parts}
    place = {"web": "Base path", "remote_folder": "Folder"}.get(kind.address, "Database")
    usual = {"host": "Host", "port": "Port", "database": place, "username": "User", "password": "Password"}
    return {**usual, **kind.labels, **parts}
