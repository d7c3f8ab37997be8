"""The tenants at work: their sources change, and they start runs through the API."""

import threading
import time
from collections import Counter
from contextlib import closing, suppress
from random import Random
from typing import Any
from uuid import uuid4

import httpx
import psycopg

from benchmarks.soak.site import Site
from benchmarks.soak.workflows import WORKFLOWS

ADD_ROWS = """
    INSERT INTO {slug}.events (note) SELECT md5(random()::text) FROM generate_series(1, {rows});
    INSERT INTO {slug}.sales (region, cents)
    SELECT (ARRAY['north', 'south'])[n % 2 + 1], random() * 9999 FROM generate_series(1, {rows} + 1) n;
"""
CHANGE_ROWS = """
    INSERT INTO {slug}.accounts SELECT n, random() * 9999, now() FROM generate_series({key}, {key} + 5) n
    ON CONFLICT (id) DO UPDATE SET cents = excluded.cents, changed_at = excluded.changed_at;
    DELETE FROM {slug}.prices WHERE sku % 7 = {key} % 7;
    INSERT INTO {slug}.prices SELECT n, random() * 9999 FROM generate_series({key}, {key} + 20) n
    ON CONFLICT DO NOTHING;
"""
COUNT_READY = "SELECT count(*) FROM nodes_node WHERE ready_at <= now() AND agent = 'default'"
PATIENCE_SECONDS = 180


class Api:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.answers: Counter[int] = Counter()
        self.started: list[int] = []
        self._client = httpx.Client(base_url=f"{site.url}/api/v1/", trust_env=False, timeout=60)

    def close(self) -> None:
        self._client.close()

    def call(self, slug: str, method: str, path: str, body: object = None) -> httpx.Response:
        """Repeat a call until it is answered, as the API's manual says to."""
        headers = {"Authorization": f"Bearer {self.site.tokens[slug]}", "Idempotency-Key": str(uuid4())}
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                response = self._client.request(method, path, headers=headers, json=body)
                self.answers[response.status_code] += 1
                if not response.is_server_error:
                    return response
            time.sleep(0.5)
        raise TimeoutError(f"The API did not answer {method} {path} in {PATIENCE_SECONDS} s.")

    def start(self, slug: str, workflow: str) -> int:
        run: dict[str, Any] = self.call(slug, "POST", f"workflows/{workflow}/run/").raise_for_status().json()
        self.started.append(run["id"])
        return run["id"]


def render_changes(slug: str, random: Random, template: str = ADD_ROWS + CHANGE_ROWS) -> str:
    return template.format(slug=slug, rows=random.randint(1, 20), key=random.randint(1, 200))


def change_sources(site: Site, random: Random, ended: threading.Event) -> None:
    """Each source changes about every two seconds. Some rows commit after later ones have been loaded."""
    while not ended.wait(0.2):
        with (
            suppress(psycopg.OperationalError),
            psycopg.connect(site.shop_url, autocommit=True) as prompt,
            closing(psycopg.connect(site.shop_url)) as tardy,
        ):
            if random.random() < 0.3:
                tardy.execute(render_changes(random.choice(site.tenants).slug, random, ADD_ROWS))
            for tenant in random.sample(site.tenants, len(site.tenants)):
                prompt.execute(render_changes(tenant.slug, random))
                ended.wait(2 / len(site.tenants))
            tardy.commit()


def start_runs(site: Site, api: Api, random: Random, ended: threading.Event) -> None:
    """Keep every worker busy, with a short queue. A third of the runs fall to the remote agent."""
    slots = site.size.workers * site.size.concurrency
    while not ended.wait(0.3):
        for (ready,) in site.ask_portal(COUNT_READY):
            for _ in range(slots - ready):
                slug, workflow = random.choice(site.tenants).slug, random.choice(WORKFLOWS)
                api.start(slug, workflow)
                if workflow == "south":
                    api.start(slug, "north")  # which wants the same table
