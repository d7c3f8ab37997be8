"""What each tenant loads, and what its targets must hold in the end."""

from dataclasses import dataclass
from typing import Any

SOURCE_TABLES = """
    CREATE SCHEMA {slug};
    CREATE TABLE {slug}.events (id bigserial PRIMARY KEY, note text);
    CREATE TABLE {slug}.sales (id bigserial PRIMARY KEY, region text, cents int);
    CREATE TABLE {slug}.accounts (id int PRIMARY KEY, cents int, changed_at timestamptz);
    CREATE TABLE {slug}.prices (sku int PRIMARY KEY, cents int);
"""
# 24 MB, which the first tenants copy. From the second quarter on, each note is one letter longer.
ARCHIVE_ROWS, ARCHIVE_TENANTS = 12_000, 3
ARCHIVE = f"""
    CREATE TABLE archive AS SELECT id, repeat('n', 2000 + (id > {ARCHIVE_ROWS} / 4)::int) AS note
    FROM generate_series(1, {ARCHIVE_ROWS}) id
"""
AGENT = "on-site"
SCHEDULED = ("events", "accounts", "north")
WORKFLOWS = (*SCHEDULED, "south", "nightly", "mirror")
REPLICATED = ("accounts", "prices", "sales")
# For each target table: its columns, and the query that gives the same rows from the source.
MIRRORS = {
    "events": ("id, note", "SELECT id, note FROM {slug}.events"),
    "sales": ("id, region, cents", "SELECT id, region, cents FROM {slug}.sales"),
    "accounts": ("id, cents", "SELECT id, cents FROM {slug}.accounts"),
    "prices": ("sku, cents", "SELECT sku, cents FROM {slug}.prices"),
    "totals": ("cents", "SELECT sum(cents) FROM {slug}.prices"),
}
MIRRORS |= {f"copy_of_{table}": MIRRORS[table] for table in REPLICATED}
# The steps that append to each table. No target has a key that would refuse a duplicate row.
APPENDERS = {"events": ("events",), "sales": ("north", "south"), "visits": ("visit",)}


@dataclass(frozen=True)
class Tenant:
    number: int
    warehouse_url: str

    @property
    def slug(self) -> str:
        return f"t{self.number:02}"

    @property
    def is_on_sqlite(self) -> bool:
        return self.warehouse_url.startswith("sqlite:")

    def name_target(self, table: str) -> str:
        return table if self.is_on_sqlite else f"{self.slug}.{table}"

    def choose_agent(self, workflow: str) -> dict[str, str]:
        """One tenant in each three runs the workflow on the remote agent.

        `north` and `south` never both do, so the agent and a worker compete for their table.
        """
        turn = WORKFLOWS.index(workflow) if workflow in WORKFLOWS else 0
        return {"agent": AGENT} if (self.number + self.number // 3 + turn) % 3 == 1 else {}


def define_workflows(tenant: Tenant, *, every_seconds: int) -> list[dict[str, Any]]:
    target = tenant.name_target

    def copy(step: str, source: dict[str, str], table: str, cursor: str = "", **how: Any) -> dict[str, Any]:
        return {
            "id": step,
            "copy": {
                "from": {"connection": "shop", **source},
                "to": {"connection": "warehouse", "table": target(table), "mode": "append", **how},
                **({"incremental": {"column": cursor}} if cursor else {}),
            },
        }

    def sql(step: str, table: str, run: str) -> dict[str, Any]:
        return {"id": step, "sql": {"connection": "warehouse", "run": run, "writes": [target(table)]}}

    def read(table: str) -> dict[str, str]:
        return {"table": f"{tenant.slug}.{table}"}

    def read_slowly(table: str, where: str = "true") -> dict[str, str]:
        return {"query": f"SELECT t.* FROM {tenant.slug}.{table} t, pg_sleep(0.2) WHERE {where}"}

    totals, visits = target("totals"), target("visits")
    pause = "pg_sleep(CASE WHEN id % 400 = 0 THEN 0.2 ELSE 0 END)"
    archive = {"query": f"SELECT id, note FROM archive, LATERAL {pause} {tenant.slug}_archive"}
    overflow = copy("overflow", archive, "archive", mode="replace")
    overflow["copy"]["cast"] = {"note": "text(2000)"}
    add_up = f"DELETE FROM {totals}; INSERT INTO {totals} SELECT sum(cents) FROM {target('prices')}"
    linger = "" if tenant.is_on_sqlite else "; SELECT pg_sleep(0.3)"
    # `accounts` follows its cursor, and the others, which have no such column, are compared.
    replicate = _replicate(tenant, "copy_of_") | {"changes": "cursor", "cursor": "changed_at"}
    steps = {
        "events": [copy("events", read("events"), "events", "id")],
        "accounts": [copy("accounts", read("accounts"), "accounts", "changed_at", mode="merge", key=["id"])],
        **{
            region: [copy(region, read_slowly("sales", f"region = '{region}'"), "sales", "id")]
            for region in ("north", "south")
        },
        "archive": [copy("archive", archive, "archive", mode="replace")],
        "overflow": [overflow],
        "mirror": [{"id": "mirror", "replicate": replicate}],
        "nightly": [
            copy("prices", read_slowly("prices"), "prices", mode="replace")
            | {"retries": 1, "retry_delay": "2s"},
            sql("totals", "totals", add_up),
            # Unlike a copy, it has no watermark to hide a second commit.
            sql("visit", "visits", f"INSERT INTO {visits} VALUES (:run){linger}")
            | {"needs": [], "with": {"run": "{{ run.id }}"}},
        ],
    }
    schedule = {"schedule": {"every": f"{every_seconds}s", "enabled": True}}
    return [
        {"name": name, "steps": steps[name], **tenant.choose_agent(name)}
        | (schedule if name in SCHEDULED else {})
        for name in steps
    ]


def define_stream(tenant: Tenant) -> dict[str, Any]:
    """Only the first tenants have one, since each needs a slot that decodes all the server's log."""
    replicate = _replicate(tenant, "log_of_") | {"changes": "log"}
    schedule = {"every": "5s", "enabled": True}
    steps = [{"id": "stream", "replicate": replicate}]
    return {"name": "stream", "schedule": schedule, "steps": steps, **tenant.choose_agent("stream")}


def _replicate(tenant: Tenant, prefix: str) -> dict[str, Any]:
    return {
        "from": {"connection": "shop", "tables": [f"{tenant.slug}.{table}" for table in REPLICATED]},
        "to": {"connection": "warehouse", "prefix": prefix}
        | ({} if tenant.is_on_sqlite else {"schema": "$(tenant)"}),
        "max_delete_percent": 100,  # Between two runs, `prices` may lose most of its rows.
    }
