"""How quickly Ctrl-K and the lists' searches answer with a million runs, 2,000 workflows and 5,000 tables."""

from benchmarks.harness import print_table
from benchmarks.portal.big_site import make_parser, open_big_site, sign_in, time_pages
from benchmarks.portal.lists import generate

TEXTS = (
    *("o", "ord", "orders-05", "stock failed", "70000", "ticket-7000", "timed out", "finance"),
    *("table_4999", "nowhere", "Zürich", "deadlock", "orders zq", "ошибка", "ожидания", "no space left"),
)
LISTS = (
    *("runs/?q=nowhere", "runs/?q=deadlock", "runs/?q=Zürich", "workflows/?q=timed out"),
    *("workflows/?q=failing", "tables/?q=feed-1999"),
)


def main() -> None:
    options = make_parser(__doc__).parse_args()
    with open_big_site(options, generate=generate) as server:
        from benchmarks.portal.history import ANALYST, BIG_TENANT, SITE_ADMIN
        from benchmarks.portal.list_cases import DAY

        texts = (*TEXTS, str(DAY))
        analyst, admin, home = sign_in(server, ANALYST), sign_in(server, SITE_ADMIN), f"/t/{BIG_TENANT}/"
        cases = [(f"tenant: {text}", analyst, f"{home}search/?q={text}") for text in texts]
        cases += [(f"console: {text}", admin, f"/admin/search/?q={text}") for text in texts]
        cases += [(route, analyst, home + route) for route in LISTS]
        rows = time_pages(cases, options.repeats)
    print_table(["search", "median, ms", "p95, ms"], rows)


if __name__ == "__main__":
    main()
