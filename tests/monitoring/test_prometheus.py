from prometheus_client.parser import text_string_to_metric_families

from apps.execution.agents import Reporter
from apps.monitoring.rollups import update_rollups
from tests.support.api import make_client
from tests.support.running import run_now, start


def scrape(client, token="site-secret"):
    return client.get("/metrics", headers={"Authorization": f"Bearer {token}"})


def test_only_the_sites_token_opens_the_metrics(client, settings, tenant_admin):
    assert scrape(client, "").status_code == 404
    settings.TOWPATH_METRICS_TOKEN = "site-secret"
    assert [scrape(client, token).status_code for token in ("", "é", "site-secret")] == [401, 401, 200]
    assert make_client(tenant_admin).get("/metrics").status_code == 401


def test_the_metrics_say_what_happened(transactional_db, client, settings, prices, inbox, globex):
    settings.TOWPATH_METRICS_TOKEN = "site-secret"
    loaded = run_now(prices)
    (inbox / "prices.csv").unlink()
    run_now(prices)
    update_rollups()
    start(prices)
    Reporter("worker", agent="default", concurrency=4).report()
    found = {
        " ".join([one.name.removeprefix("towpath_"), *sorted(one.labels.values())]): one.value
        for family in text_string_to_metric_families(scrape(client).text)
        for one in family.samples
    }
    assert found.pop("queue_wait_seconds default") > 0
    assert found.pop("workflow_data_timestamp_seconds acme prices") == loaded.new_data_at.timestamp()
    assert found["clocks"] == found["rows_24h globex loaded"] == 0
    assert {name: value for name, value in found.items() if value} == {
        "workflow_health acme failing prices": 1,
        "workflow_unhealthy acme prices": 1,
        "workers default": 1,
        "worker_slots default": 4,
        "nodes_queued default": 1,
        "runs_active acme queued": 1,
        "runs_ended_1h acme success": 1,
        "runs_ended_1h acme failed": 1,
        "rows_24h acme received": 3,
        "rows_24h acme loaded": 3,
        "workflows_failed_24h acme": 1,
    }
