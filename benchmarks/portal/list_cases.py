"""The addresses that `benchmarks.portal.lists` asks for. Import it after Django is set up."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import date, timedelta

from apps.portal.api import site_urls, urls
from apps.runs.api.filters import API_SORT_KEYS
from apps.runs.web.filters import SORT_KEYS

DAY = date.today() - timedelta(days=200)
TABLE = f"tables/{5:064x}/"
RUN_FILTERS = (
    *("status=failed", "status=running", "status=success&status=warning", "status=waiting"),
    *("workflow=orders-05", "scope=test", "all_scopes=1", "execution_type=manual", "restarted=yes"),
    *("version=2", "duration_from=3400", "duration_from=10&duration_to=600", "records_from=99990"),
    *(f"{name}_from={DAY}&{name}_to={DAY}" for name in ("started", "finished", "for_date")),
    *(f"started_to={DAY}", "time_from=23:00&time_to=01:00", "time_from=03:00&time_to=03:01"),
    *("trigger=listener", "started_by=analyst", "mine=1", "agent=premises", "id=70000"),
    *("external_id=ticket-7000", "note=finance", "parameters=region-17", "error=duplicate", "error=space"),
    *("metrics=timed out", "metrics=490000", "metrics=nowhere", "metrics=extract"),
    *("file_metrics=batch-7000", "file_metrics=incoming"),
    f"status=failed&workflow=orders-05&started_from={DAY}&sort=-duration",
)
RUN_SEARCHES = (
    *("orders", "timed out", "stock failed", "finance", "70000", str(DAY), "nowhere", "zq"),
    *("no space left", "ожидания", "ошибка"),
)
AUDIT_QUERIES = (
    *("q=restart", "q=70000", "q=nowhere", f"at_from={DAY}&at_to={DAY}", "actor=analyst", "channel=browser"),
    *("action=run.note", "action=token.revoke", "subject=70000", "sort=actor", "sort=-subject"),
)
ALERT_QUERIES = ("state=open", "kind=failed", "kind=late", "workflow=orders-05", "q=orders", "q=nowhere")
# A sort, and a filter whose first row is far down the list in that order.
DEEP_RUNS = (
    ("-id", f"started_to={DAY}"),
    ("started", f"started_from={DAY}"),
    ("-started", f"started_to={DAY}"),
    ("duration", "duration_from=600"),
    ("status", "status=success"),
    ("workflow,-started", "workflow=orders-05"),
    ("-records", "records_to=50000"),
)


@dataclass(frozen=True)
class Case:
    path: str  # under a tenant's address or the console's or, after `api/`, under either API's
    in_tenant: bool = True
    in_console: bool = True
    skip_to: str = ""  # a filter whose first row the page comes after


def list_cases() -> list[Case]:
    cases = [*_list_pages(), *_list_calls()]
    for root in ("", "api/"):
        cases += _vary(f"{root}runs/", [*RUN_FILTERS, *(f"q={text}" for text in RUN_SEARCHES)])
        cases += _vary(f"{root}runs/", _list_sorts(API_SORT_KEYS if root else SORT_KEYS))
        cases += _vary(f"{root}runs/", ["tenant=tenant-07", "sort=tenant", "sort=-tenant"], in_tenant=False)
        cases += _vary(f"{root}audit/", AUDIT_QUERIES)
        cases += _vary(f"{root}audit/", ["tenant=tenant-07", "sort=tenant"], in_tenant=False)
        cases += _vary(f"{root}alerts/", ALERT_QUERIES)
        cases += _vary(f"{root}tables/", ["q=feed-1999"], in_console=False)
    return cases


def _list_pages() -> Iterator[Case]:
    for path in ("runs/", "audit/", "alerts/"):
        yield from (Case(path), Case(f"{path}?page=100"))
    yield from map(Case, ("", "locks/", "tasks/", "schedules/", "channels/"))
    yield from (Case(path, in_console=False) for path in ("workflows/", "tables/", TABLE))
    yield from (Case(f"records/{name}/", in_tenant=False) for name in ("runs", "nodes", "workflows"))
    queries = ["p=100", "status__exact=failed", "q=timed out", "q=nowhere", "run__tenant__id__exact=8"]
    yield from _vary("records/nodes/", queries, in_tenant=False)


def _list_calls() -> Iterator[Case]:
    own, site = (
        {prefix for prefix, view, _ in one.router.registry if hasattr(view, "list") and "(" not in prefix}
        for one in (urls, site_urls)
    )
    yield from (Case(f"api/{name}/", name in own, name in site) for name in sorted(own | site))
    yield from (Case(f"api/runs/?sort={sort}", skip_to=query) for sort, query in DEEP_RUNS)
    yield Case("api/audit/?sort=-at", skip_to=f"at_to={DAY}")
    yield Case("api/nodes/?limit=100", in_tenant=False, skip_to="run=70000")
    queries = ["run=70000", "status=failed", "status=running", "tenant=tenant-07", "q=timed out", "q=nowhere"]
    yield from _vary("api/nodes/", queries, in_tenant=False)
    yield from _vary("api/alert-deliveries/", ["state=failed", "state=pending"])
    yield from (Case(f"api/{TABLE}{name}/", in_console=False) for name in ("loads", "verifications"))


def _list_sorts(keys: Iterable[str]) -> list[str]:
    sorts = [*(sign + key for key in keys for sign in ("", "-")), "status,-duration", "workflow,-started"]
    return [f"sort={sort}" for sort in sorts]


def _vary(path: str, queries: Iterable[str], in_tenant: bool = True, in_console: bool = True) -> list[Case]:
    return [Case(f"{path}?{query}", in_tenant, in_console) for query in queries]
