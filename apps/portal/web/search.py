"""The search over workflows, runs, tables, connections and tenants, for Ctrl-K, the API and the command."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import Case, Q, QuerySet, When
from django.db.models.functions import Length
from django.utils.functional import cached_property
from django.utils.text import Truncator

from apps.connections.models import Connection
from apps.core.db.search import fold_case, match_text, split_words
from apps.core.errors import Invalid
from apps.core.formats import show_controls
from apps.nodes.nested_workflows import reveal_errors
from apps.permissions.models import Member
from apps.runs.models import Run
from apps.runs.web.filters import RunSearch, SiteRunSearch
from apps.tenants.models import Tenant
from apps.ui.filters import SearchFilter, read_id
from apps.ui.pagination import fetch, find_ids
from apps.ui.sites import MenuGroup, tenant_url
from apps.workflows.models import TableUse, Workflow

SHOWN = 5  # of each kind
CANDIDATES = 50  # The database picks this many of each kind, and `rank_name` orders them.
MAX_DETAIL_LENGTH = 140
# No index serves a shorter word, so the runs' text is not searched for one alone.
INDEXED_WORD = re.compile(r"[^\W_]{3}|[^\x00-\x7f]{2}")

Rows = QuerySet[Any]


class Rank(IntEnum):
    EXACT = 0
    START = 1
    IN_NAME = 2
    ELSEWHERE = 3


@dataclass(frozen=True)
class Hit:
    title: str
    url: str
    rank: Rank
    detail: str = ""
    tenant: Tenant | None = None
    icon: str = ""
    run: Run | None = None


@dataclass(frozen=True)
class Section:
    kind: str
    hits: Sequence[Hit]
    has_more: bool

    def describe(self) -> Iterator[dict[str, Any]]:
        for hit in self.hits:
            yield {
                "kind": self.kind,
                "tenant": hit.tenant and hit.tenant.slug,
                "title": hit.title,
                "detail": hit.detail,
                "run": hit.run and hit.run.pk,
                "url": hit.url,
            }


def rank_name(name: str, words: Sequence[str]) -> Rank:
    """Say how well a name matches. A table's begins after its connection, or after its schema."""
    name, folded = fold_case(name), [fold_case(word) for word in words]
    text = " ".join(folded)
    own = name.rpartition(": ")[2]
    forms = {own, own.rpartition(".")[2]}
    forms |= {re.sub(r"[-_.]", " ", form) for form in forms}
    if text in forms or name.replace(":", "") == text:
        return Rank.EXACT
    if any(form.startswith(text) for form in forms):
        return Rank.START
    return Rank.IN_NAME if all(word in name for word in folded) else Rank.ELSEWHERE


class Search:
    def __init__(self, member: Member | None, text: str, *, is_site_admin: bool = False) -> None:
        """Search what the member may see or, without one, the whole site."""
        if member is None and not is_site_admin:
            raise ValueError("Only a site admin may search the whole site.")
        text = text.encode(errors="replace").decode()  # A command's argument may be no valid UTF-8.
        try:
            self.text: str = SearchFilter(fields=()).field.clean(text)
        except ValidationError as error:
            raise Invalid(error.messages[0]) from None
        self.member, self.words = member, split_words(self.text)

    def find(self, *, menu: Sequence[MenuGroup] = (), tenants: Rows | None = None) -> list[Section]:
        """Return the kinds that have a match, with the best match first.

        `tenants` are those that the user may open. The whole site's search has them all.
        """
        found: dict[str, Iterable[Hit]] = {"page": self._find_pages(menu)}
        if not self.words:
            return [Section("page", pages, False)] if (pages := list(found["page"])) else []
        found |= {
            "tenant": self._find_tenants(tenants if self.member else Tenant.objects.all()),
            "workflow": self._find_workflows(),
            "run": self._find_runs(),
            "table": self._find_tables(),
            "connection": self._find_connections(),
        }
        ranked = {kind: sorted(hits, key=lambda hit: hit.rank) for kind, hits in found.items()}
        sections = [Section(kind, hits[:SHOWN], len(hits) > SHOWN) for kind, hits in ranked.items() if hits]
        return sorted(sections, key=lambda section: section.hits[0].rank)

    def _restrict(self, model: Any) -> Rows:
        rows: Rows = model.objects.restrict(self.member) if self.member else model.objects.all()
        return rows.exclude(Q((f"{model.ownership.tenant}__in", self._closed_tenants)))

    @cached_property
    def _closed_tenants(self) -> list[int]:
        """Return the ids of those that are being deleted, whose pages no longer open."""
        if self.member:
            return []
        return list(Tenant.objects.exclude(deleting_since=None).values_list("pk", flat=True))

    def _match(self, rows: Rows, *fields: str, tenant: str = "", first: Sequence[Any] = ()) -> Rows:
        """Return the rows that match in `name` or the other fields, the likeliest first."""
        if tenant and self.member is None:
            fields += (f"{tenant}__name", f"{tenant}__slug")
        rows = rows.filter(*(match_text(["name", *fields], word) for word in self.words))
        in_name = Q(*(match_text(["name"], word) for word in self.words))
        likely = Case(
            When(Q(name__istartswith=self.words[0]) & ~Q(name__contains=": "), then=0),
            When(in_name, then=1),
            default=2,
        )
        ends_alike = Case(When(name__iendswith=self.words[-1], then=0), default=1)
        return rows.order_by(*first, likely, ends_alike, Length("name"), "name", "pk")

    def _find_pages(self, menu: Sequence[MenuGroup]) -> Iterator[Hit]:
        words = [fold_case(word) for word in self.words]
        for group in menu:
            for entry in group.entries:
                if not entry.is_permitted or not (words or entry.is_listed):
                    continue
                rank, known = rank_name(entry.title, words), fold_case(f" {entry.title} {entry.keywords}")
                if rank < Rank.ELSEWHERE or all(f" {word}" in known for word in words):
                    # The first keyword is the page's usual name, as `workflows` is that of Data Transforms.
                    usual = max(rank_name(entry.keywords.partition(" ")[0], words), Rank.START)
                    yield Hit(entry.title, entry.url, min(rank, usual), group.title, icon=entry.icon)

    def _find_tenants(self, tenants: Rows | None) -> Iterator[Hit]:
        if tenants is None:
            return
        for one in self._match(tenants.filter(deleting_since=None), "slug")[:CANDIDATES]:
            rank = min(rank_name(one.name, self.words), rank_name(one.slug, self.words))
            detail = f"{one.slug}, suspended" if one.suspended_at else one.slug
            yield Hit(one.name, tenant_url(one.slug), rank, detail)

    def _find_workflows(self) -> Iterator[Hit]:
        rows = self._restrict(Workflow).select_related("tenant")
        in_use_first = [Case(When(archived_at=None, then=0), default=1)]
        for one in self._match(rows, "description", tenant="tenant", first=in_use_first)[:CANDIDATES]:
            url = tenant_url(one.tenant.slug, "workflow", one.name)
            detail = _shorten("Archived" if one.archived_at else one.description)
            yield Hit(one.name, url, rank_name(one.name, self.words), detail, one.tenant)

    def _find_tables(self) -> Iterator[Hit]:
        rows = self._restrict(TableUse).exclude(name="").select_related("workflow__tenant")
        uses = self._match(rows, tenant="workflow__tenant")
        # A table has a use for each workflow that writes or reads it.
        seen: set[tuple[int, str]] = set()
        while len(seen) <= SHOWN and (batch := list(uses[:CANDIDATES])):
            for one in batch:
                tenant = one.workflow.tenant
                if (tenant.pk, one.identity) not in seen:
                    seen.add((tenant.pk, one.identity))
                    url = tenant_url(tenant.slug, "table", one.identity)
                    yield Hit(one.name, url, rank_name(one.name, self.words), tenant=tenant)
            if len(batch) < CANDIDATES:
                return
            for tenant_id, identity in seen:
                uses = uses.exclude(workflow__tenant=tenant_id, identity=identity)

    def _find_connections(self) -> Iterator[Hit]:
        rows = self._restrict(Connection).select_related("tenant")
        for one in self._match(rows, "description", "host", "database", "path", tenant="tenant")[:CANDIDATES]:
            url = tenant_url(one.tenant.slug, "connections_connection_change", one.pk)
            yield Hit(one.name, url, rank_name(one.name, self.words), _shorten(one.full_address), one.tenant)

    def _find_runs(self) -> Iterator[Hit]:
        """Yield the runs with this number or external id, and then the newest that match."""
        visible: Any = self._restrict(Run).select_related("tenant").defer("trace").order_by("-id")
        number = read_id(" ".join(self.words).lower().removeprefix("run").strip())
        exact = list(visible.filter(pk=number)) if number else []
        exact += fetch(visible, find_ids(visible.filter(external_id=self.text), SHOWN + 1))
        others = []
        if INDEXED_WORD.search(self.text):
            search = RunSearch() if self.member else SiteRunSearch()
            listed = search.search(visible.history().filter(is_routine=False), self.text, self.member)
            others = fetch(visible, find_ids(listed, SHOWN + 1))
        runs = list(islice(dict.fromkeys([*exact, *others]), SHOWN + 1))
        reveal_errors(self.member, runs)
        for run in runs:
            rank = Rank.EXACT if run in exact else Rank.ELSEWHERE
            url = tenant_url(run.tenant.slug, "run", run.pk)
            yield Hit(str(run), url, rank, _shorten(self._choose_detail(run)), run.tenant, run=run)

    def _choose_detail(self, run: Run) -> str:
        """Return the text that the run was found by, or else its problem."""
        problem = run.error or run.warning
        texts = [f"{run.error_step}: {problem}" if run.error_step else problem, run.note, run.external_id]
        return max(texts, key=lambda text: sum(fold_case(word) in fold_case(text) for word in self.words))


def _shorten(text: str) -> str:
    return Truncator(" ".join(show_controls(text[: 10 * MAX_DETAIL_LENGTH]).split())).chars(MAX_DETAIL_LENGTH)
