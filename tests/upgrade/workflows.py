"""The definitions in a snapshot. They are saved by the release, so they use only what it knows."""

DATABASES = ("postgresql", "mysql", "sqlite", "duckdb")
UNDOABLE = ("postgresql", "sqlite")
SOURCE_FORMATS = ("csv", "jsonl", "parquet", "xlsx")
TARGET_FORMATS = ("csv", "jsonl", "parquet")

ORDERS = {"connection": "shop", "table": "orders"}
BY_TIME = {"column": "updated_at"}
WITH_DELETIONS = BY_TIME | {"deletions": {"table": "deleted_orders", "column": "deleted_at"}}
MERGE = {"mode": "merge", "key": ["id"]}


def copy(step, source, connection, target, incremental=None, **options):
    """`target` is a table's name, or the keys of `to`."""
    to = {"connection": connection} | ({"table": target} if isinstance(target, str) else target)
    options |= {"incremental": incremental} if incremental else {}
    return {"id": step, "copy": {"from": source, "to": to, **options}}


def define_sources():
    """The hashes of the rows near a watermark depend on how each reader formats each type."""
    sources = {name: {"connection": name, "table": "typed"} for name in DATABASES}
    sources |= {name: {"connection": "inbox", "path": f"typed.{name}"} for name in SOURCE_FORMATS}
    steps = [copy(name, source, "staging", f"from_{name}", BY_TIME) for name, source in sources.items()]
    return {"name": "sources", "steps": steps}


def define_target(name):
    drops = {"connection": "inbox", "path": "drop-*.csv"}
    steps = [
        copy("appended", ORDERS, name, "appended", BY_TIME),
        copy("by_id", ORDERS, name, "by_id", {"column": "id"}),
        copy(
            "by_run",
            ORDERS,
            name,
            "by_run",
            {"column": "batch", "runs": {"table": "batches", "column": "id"}},
        ),
        copy("merged", ORDERS, name, {"table": "merged", **MERGE}, WITH_DELETIONS),
        copy("replaced", ORDERS, name, {"table": "replaced", "mode": "replace"}),
        copy("drops", drops, name, "drops", {"files": True}),
        copy("merged_drops", drops, name, {"table": "merged_drops", **MERGE}, {"files": True}),
    ]
    return {"name": f"into-{name}", "undo": 3 if name in UNDOABLE else 0, "steps": steps}


def define_notes():
    written = {"connection": "outbox", "path": "notes.csv"}
    return {
        "name": "read-notes",
        "steps": [copy("read", written, "staging", {"table": "notes", "mode": "replace"})],
    }


def define_folder():
    steps = [copy(name, ORDERS, "outbox", {"path": f"orders.{name}"}, BY_TIME) for name in TARGET_FORMATS]
    notes = {"columns": ["note", "remark"]}
    steps += [
        copy("notes", ORDERS, "outbox", {"path": "notes.csv"}, {"column": "id"}, **notes),
        define_notes()["steps"][0],
    ]
    return {"name": "into-folder", "steps": steps}


def define_rejects(name, **options):
    """Its target refuses one order until the table `rules` is emptied."""
    step = copy("load", ORDERS, "staging", name, {"column": "id"}, max_error_percent=50, **options)
    return {"name": name, "steps": [step]}


def define_flow():
    by_parity = {"connection": "shop", "query": "SELECT * FROM orders WHERE id % :parts = :item_n"}
    record = {"connection": "staging", "run": "CREATE TABLE IF NOT EXISTS seen (id)", "writes": ["seen"]}
    return {
        "name": "flow",
        "parameters": {"parts": {"type": "integer", "default": 2, "own_watermark": True}},
        "schedule": {"cron": "30 2 * * *"},
        "steps": [
            {
                "id": "parts",
                "for_each": {"connection": "shop", "query": "SELECT 0 AS n UNION SELECT 1", "as": "item"},
                "steps": [copy("load", by_parity, "staging", "looped", {"column": "id"})],
            },
            {"id": "record", "sql": record},
            {"id": "nested", "workflow": {"name": "uploaded"}},
        ],
    }


def define_moved(*, has_moved):
    """Between its two runs the step gets another name and target, and keeps its watermark."""
    if has_moved:
        step = copy("second", ORDERS, "staging", "moved_to", BY_TIME) | {"renamed_from": "first"}
    else:
        step = copy("first", ORDERS, "staging", "moved_from", BY_TIME)
    return {"name": "moved", "steps": [step]}


def define_all():
    upload = {"connection": "uploads", "path": "prices.csv"}
    return [
        define_sources(),
        *map(define_target, DATABASES),
        define_folder(),
        define_notes(),
        define_rejects("rejects"),
        define_rejects("masked_rejects", exclude=["remark"], compute={"item": "sha256(item)"}),
        {
            "name": "uploaded",
            "steps": [copy("load", upload, "warehouse", {"table": "prices", "mode": "replace"})],
        },
        define_flow(),
        define_moved(has_moved=False),
        {
            "name": "failing",
            "steps": [
                copy("first", ORDERS, "staging", "before_failure"),
                copy("second", {"connection": "inbox", "path": "late.csv"}, "staging", "after_failure"),
            ],
        },
        {
            "name": "posted",
            "listener": True,
            "steps": [copy("load", {"connection": "request", "path": "body.csv"}, "staging", "posted")],
        },
    ]
