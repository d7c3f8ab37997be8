"""Fleet's table: a row for each tenant, a column for each common workflow, and a cell for each workflow."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from html import escape
from math import inf

from django.utils.safestring import SafeString
from django.utils.timezone import localtime

from apps.core.db.search import fold_case, split_words
from apps.core.formats import format_data_age, format_name, format_prose, show_controls
from apps.health.assess import UNHEALTHY, Assessment, Health
from apps.health.web.status import LOOKS
from apps.tenants.models import Tenant
from apps.ui.sites import tenant_url

MAX_COLUMNS = 20
MAX_COLUMNS_BESIDE_OTHERS = 10
RANKS = {health: rank for rank, health in enumerate(Health)}
LABELS = dict(Health.choices)


@dataclass(frozen=True)
class Row:
    slug: str
    name: str
    suspended_at: datetime | None
    cells: list[Assessment]

    @property
    def is_unhealthy(self) -> bool:
        return any(cell.health in UNHEALTHY for cell in self.cells)

    def keep_health(self, health: str) -> "Row":
        return replace(self, cells=[cell for cell in self.cells if cell.health == health])

    def count_health(self) -> list[int]:
        found = [cell.health for cell in self.cells]
        return [found.count(health) for health in RANKS]


def list_rows(assessments: Iterable[Assessment]) -> list[Row]:
    tenants = Tenant.objects.filter(deleting_since=None).values_list("pk", "slug", "name", "suspended_at")
    rows = {pk: Row(slug, name, suspended_at, []) for pk, slug, name, suspended_at in tenants}
    for one in assessments:
        if row := rows.get(one.tenant_id):  # unless it is being deleted
            row.cells.append(one)
    return list(rows.values())


def search_rows(rows: list[Row], search: str) -> list[Row]:
    """Keep the cells in which each word is part of the tenant's name or slug, or of the workflow's name."""
    if not (words := split_words(fold_case(search))):
        return rows
    found = []
    for row in rows:
        tenant = fold_case(f"{row.name} {row.slug}")
        cells, rest = row.cells, [word for word in words if word not in tenant]
        for word in rest:
            cells = [cell for cell in cells if word in cell.workflow_name.casefold()]
        if cells or not rest:
            found.append(replace(row, cells=cells))
    return found


def sort_rows(rows: list[Row]) -> list[Row]:
    """Sort by the number of failing workflows, then of stale ones, then by the age of their data."""

    def rank(row: Row) -> tuple[object, ...]:
        failing, stale, paused, never_run, _ = row.count_health()
        idle = bool(row.suspended_at), not row.cells
        dates = [one.data_as_of for one in row.cells if one.health in UNHEALTHY and one.data_as_of]
        oldest = min(dates).timestamp() if dates else inf
        return *idle, -failing, -stale, oldest, -paused, -never_run, row.name.casefold(), row.slug

    return sorted(rows, key=rank)


def choose_columns(rows: Sequence[Row], page: Sequence[Row]) -> list[str]:
    """Return the names that at least a third of the tenants share, as far as they occur on this page."""
    active = [row for row in rows if row.cells and not row.suspended_at]
    counts = Counter(cell.workflow_name for row in active for cell in row.cells)
    shown = {cell.workflow_name for row in page if not row.suspended_at for cell in row.cells}
    common = [name for name in shown if counts[name] >= max(2, len(active) / 3)]
    limit = MAX_COLUMNS if len(common) == len(shown) <= MAX_COLUMNS else MAX_COLUMNS_BESIDE_OTHERS
    return sorted(sorted(common, key=lambda name: (-counts[name], name))[:limit])


@dataclass(frozen=True)
class Line:
    """A row, ready for the template."""

    row: Row
    home_url: str
    narrow_url: str
    summary: str
    columns: SafeString
    others: SafeString
    left_out: int
    notes: SafeString


class Layout:
    """Draws cells. A page has hundreds, which a template would take longer to render than all the rest."""

    FEW_TENANTS = 3

    def __init__(self, columns: list[str], *, is_narrowed: bool, chosen: str) -> None:
        self.columns, self.skips_ok = columns, not (chosen or is_narrowed)
        self.max_others, self.max_notes = (300, 300) if is_narrowed else (12, 2)

    def draw(self, row: Row, narrow_url: str) -> Line:
        cells = [] if row.suspended_at else row.cells
        cells = sorted(cells, key=lambda cell: (RANKS[cell.health], cell.workflow_name))
        others = {cell.workflow_name: cell for cell in cells}
        placed = [others.pop(name, None) for name in self.columns]
        shown = list(others.values())[: self.max_others]
        troubled = [cell for cell in cells if cell.health not in (Health.OK, Health.NEVER_RUN)]
        counts = zip(Health, row.count_health(), strict=True)
        return Line(
            row=row,
            home_url=tenant_url(row.slug),
            narrow_url=narrow_url,
            summary=", ".join(f"{count:,} {_name_health(health)}" for health, count in counts if count),
            columns=SafeString("".join(self._draw_column(row, cell) for cell in placed)),
            others=SafeString("".join(self._draw_cell(row, cell) for cell in shown)),
            left_out=len(others) - len(shown),
            notes=SafeString("".join(self._draw_note(row, cell) for cell in troubled[: self.max_notes])),
        )

    def _draw_column(self, row: Row, cell: Assessment | None) -> str:
        return f"<td>{self._draw_cell(row, cell) if cell else ''}</td>"

    def _draw_cell(self, row: Row, cell: Assessment) -> str:
        name, (tone, icon), label = escape(cell.workflow_name), LOOKS[cell.health], LABELS[cell.health]
        as_of = cell.data_as_of
        age = format_data_age(as_of, brief=True) if as_of else "–"
        data = f"data from {localtime(as_of):%Y-%m-%d %H:%M}" if as_of else "no data"
        spoken = f"{escape(row.name)}, {name}: {label}, {data}"
        # Tab stops only where there is something to look into, or it would take 500 presses to pass a page.
        skip = ' tabindex="-1"' if cell.health == Health.OK and self.skips_ok else ""
        return (
            f'<a id="fleet-{cell.workflow_id}" class="tp-tile tp-status tp-{tone}"{skip} '
            f'href="{cell.find_url(row.slug)}" aria-label="{spoken}" '
            f'title="{name}: {label}. {escape(show_controls(cell.reason))}">'
            f'<span class="tp-icon" data-icon="{icon}"></span>'
            f"<b>{format_name(cell.workflow_name)}</b>{age}</a>"
        )

    def _draw_note(self, row: Row, cell: Assessment) -> str:
        tone, url, name = LOOKS[cell.health][0], cell.find_url(row.slug), escape(cell.workflow_name)
        return (
            f'<li><a class="tp-status tp-{tone}" tabindex="-1" href="{url}">'
            f"{name} is {_name_health(cell.health)}</a> {format_prose(cell.reason)}</li>"
        )


def _name_health(health: Health) -> str:
    return "OK" if health == Health.OK else LABELS[health].lower()
