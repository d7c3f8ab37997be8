"""The panels that can be placed on a tenant's pages. Apps register theirs in web/parts.py."""

from dataclasses import dataclass

from apps.ui.panels import Panel


@dataclass(frozen=True)
class WebPart:
    title: str
    panel_class: type[Panel]
    home_position: int | None = None  # None keeps it off a new tenant's home page.


registry: dict[str, WebPart] = {}


def register(part: WebPart) -> None:
    registry[part.panel_class.id] = part


def list_home_parts() -> list[WebPart]:
    parts = [part for part in registry.values() if part.home_position is not None]
    return sorted(parts, key=lambda part: part.home_position or 0)
