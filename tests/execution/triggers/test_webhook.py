import gzip
import json
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage

from apps.core.errors import Invalid
from apps.execution.actions.reload_rejects import reload_rejects
from apps.execution.actions.restart.preview import preview_restart
from apps.execution.actions.restart.service import restart_run
from apps.execution.actions.stop import stop_run
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import work_on
from apps.permissions.tokens import create_token
from apps.runs.models import Run
from tests.support.api import make_client
from tests.support.cast import apply, reload
from tests.support.running import run_now, wait_until_ended, work_off

pytestmark = pytest.mark.usefixtures("warehouse")
URL = "/api/v1/workflows/intake/listener/"
ROWS = b"sku,count\nA-1,3\nA-2,5\n"


def add(tenant, source="path: body.csv", listener="listener: true", first=""):
    return apply(
        tenant,
        f"""
        name: intake
        {listener}
        parameters: {{format: plain}}
        steps:
          {first}
          - id: load
            copy:
              from: {{connection: request, {source}}}
              to: {{connection: warehouse, table: stock}}
        """,
    )


def call(member, body=ROWS, media_type="text/csv", query="", **headers):
    return make_client(member).generic("POST", URL + query, body, media_type, headers=headers)


@pytest.mark.parametrize(
    ("path", "media_type", "body"),
    [
        ("body.csv", "application/x-www-form-urlencoded", ROWS),
        ("body.csv.gz", "application/gzip", gzip.compress(ROWS, mtime=0)),
        ("body.json", "application/json", b'[{"sku": "A-1", "count": 3}, {"sku": "A-2", "count": 5}]'),
        ("body.jsonl", "application/x-ndjson", b'{"sku": "A-1", "count": 3}\n{"sku": "A-2", "count": 5}\n'),
    ],
    ids=["csv", "gz", "json", "jsonl"],
)
def test_the_body_is_a_copy_s_source(transactional_db, acme, operator, warehouse, path, media_type, body):
    add(acme, f"path: {path}")

    answers = [call(operator, body, media_type, "?format=rich").status_code for _ in range(2)]
    work_off()

    assert answers == [202, 202]
    assert warehouse.query("SELECT * FROM stock") == [("A-1", 3), ("A-2", 5)] * 2
    run = Run.objects.first()
    assert (run.trigger, run.started_by, run.parameters) == ("listener", "operator", {"format": "rich"})


def test_restart_reads_the_same_body(transactional_db, acme, operator, warehouse):
    add(acme, first="- {id: gate, sql: {connection: warehouse, run: SELECT * FROM gate}}")
    call(operator)
    work_off()
    run = Run.objects.get(status="failed")

    warehouse.query("CREATE TABLE gate (id)")
    restart_run(member=operator, run=run)
    work_off()

    assert (reload(run).status, reload(run).loaded) == ("success", 2)


def test_a_bodys_rejected_rows_are_loaded_again_and_again(transactional_db, acme, operator, warehouse):
    warehouse.query("CREATE TABLE stock (sku text, count int)")
    warehouse.query("CREATE UNIQUE INDEX one ON stock (count)")
    copy = "from: {connection: request, path: body.csv}, to: {connection: warehouse, table: stock}"
    apply(acme, f"name: intake\nlistener: true\nsteps: [{{id: a, copy: {{{copy}, max_error_percent: 90}}}}]")
    call(operator, b"sku,count\nA,1\nB,1\nC,1\n")
    work_off()

    for loaded in 2, 3:
        warehouse.query("UPDATE stock SET count = NULL")
        run = reload_rejects(member=operator, node=Run.objects.latest("pk").nodes.get())
        work_off()
        assert warehouse.query("SELECT count(DISTINCT sku), count(*) FROM stock") == [(loaded, loaded)], (
            reload(run).error
        )


def test_a_run_without_a_call_says_that_it_has_no_body(transactional_db, acme):
    assert "through its listener" in run_now(add(acme)).error


def test_a_bad_call_starts_nothing_and_keeps_nothing(acme, operator, viewer, outsider, client):
    add(acme, listener="listener: {max_megabytes: 1}")
    packed = {"Content-Encoding": "gzip"}
    default_storage.save(f"payloads/{acme.pk}/earlier", ContentFile(b""))
    kept = default_storage.listdir(f"payloads/{acme.pk}")

    for response, status, words in [
        (client.post(URL), 401, "credentials"),
        (call(viewer), 403, "run"),
        (call(outsider), 404, "no such"),
        (call(operator, query="?formt=x"), 400, "no parameter `formt`"),
        (call(operator, query="?format=x&format=y"), 400, "more than once"),
        (call(operator, b""), 400, "empty"),
        (call(operator, b"[]", "application/json"), 400, "reads it as csv"),
        (call(operator, media_type="multipart/form-data; boundary=x"), 400, "not a form"),
        (call(operator, gzip.compress(ROWS)[:-6], **packed), 400, "not complete gzip"),
        (call(operator, ROWS * 50_000), 413, "1 MB"),
        (call(operator, gzip.compress(ROWS * 50_000), **packed), 413, "1 MB"),
    ]:
        assert (response.status_code, words in response.json()["detail"]) == (status, True), response.json()
    assert not Run.objects.exists()
    assert default_storage.listdir(f"payloads/{acme.pk}") == kept


def test_calls_past_the_rate_are_told_to_wait(acme, operator):
    add(acme, listener="listener: {max_calls_per_minute: 2}")

    answers = [call(operator) for _ in range(3)]

    assert [answer.status_code for answer in answers] == [202, 202, 429]
    assert answers[2]["Retry-After"] == "60"


def test_a_body_that_nothing_would_read_is_refused(acme, operator):
    source = "name: intake\nsteps: [{id: tidy, sql: {connection: warehouse, run: SELECT 1}}]\n"
    apply(acme, source)
    assert call(operator, b"").status_code == 409

    apply(acme, source + "listener: true")

    assert "would be lost" in call(operator).json()["detail"]
    assert call(operator, b"").status_code == 202


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"listener": ""}, "Add `listener: true`"),
        ({"source": "table: rows"}, "plain name"),
        ({"source": "path: ../body.csv"}, "plain name"),
        ({"listener": "schedule: {every: 1h}"}, "sends no body"),
    ],
)
def test_a_misuse_of_the_body_is_refused_when_saved(acme, options, message):
    with pytest.raises(Invalid, match=message):
        add(acme, **options)


def test_the_real_site_takes_a_chunked_gzip_body_but_not_a_cut_one(acme, operator, portal_command, warehouse):
    add(acme)
    site = urlsplit(portal_command.up("--concurrency", 1).url)
    bearer = {"Authorization": f"Bearer {create_token(member=operator)[1]}"}

    def send(body, headers, hang_up=False):
        web = HTTPConnection(site.hostname, site.port, timeout=30)
        web.request("POST", URL, body, bearer | headers)
        if hang_up:
            web.sock.shutdown(socket.SHUT_WR)
        answer = json.load(web.getresponse())
        web.close()
        return answer

    assert "not arrive whole" in send(ROWS, {"Content-Length": "500"}, hang_up=True)["detail"]
    cut = b"%x\r\n%s\r\n" % (len(ROWS), ROWS)
    assert "not arrive whole" in send(cut, {"Transfer-Encoding": "chunked"}, hang_up=True)["detail"]
    packed = gzip.compress(ROWS)
    answer = send(iter([packed[:9], packed[9:]]), {"Content-Encoding": "gzip"})

    assert wait_until_ended(Run.objects.get()).pk == answer["id"]
    assert warehouse.query("SELECT * FROM stock") == [("A-1", 3), ("A-2", 5)]


def test_bodies_that_overwrite_load_in_the_order_of_their_calls(transactional_db, acme, operator, warehouse):
    intake = add(acme)
    apply(acme, intake.version.source.replace("table: stock", "table: stock, mode: merge, key: [sku]"))
    first, stopped, last = (call(operator, f"sku,count\nA-1,{n}\n".encode()).json()["id"] for n in (1, 2, 3))
    slow = claim_node("default")
    stop_run(member=operator, run=Run.objects.get(pk=stopped))

    work_off()
    work_on(slow)
    work_off()

    assert warehouse.query("SELECT * FROM stock") == [("A-1", 3)]
    assert [Run.objects.get(pk=pk).status for pk in (first, last)] == ["success", "success"]
    assert "overwrite what it loaded" in preview_restart(slow.run, slow, member=operator).warnings[0]
