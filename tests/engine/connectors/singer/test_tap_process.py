"""What a tap is given, and how its process ends."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from apps.engine import preview
from apps.engine.connectors.singer.catalog import Catalog
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError, Stopped, remove_citations
from apps.engine.programs.catalog import Tap
from apps.engine.programs.tap_settings import make_config
from apps.engine.steps import copy
from tests.support.taps import FIELDS, ON_SDK, entry, record, schema, state
from tests.support.waiting import wait_for


def list_processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has ended, or is another user's.
            found += [process] * ((process / "cwd").readlink() == folder)
    return found


def find_metadata(catalog):
    return {
        (stream["stream"], *one["breadcrumb"][1:]): one["metadata"]
        for stream in catalog["streams"]
        for one in stream["metadata"]
    }


def test_settings_come_in_a_private_file_and_are_masked_in_the_log_and_the_error(tap):
    rules = {"start": {"secret": False}, "db": {"secret": False}, "*": {}}
    tap.options |= {"settings": rules, "config": {"client_secret": "of-the-site"}}
    tap.settings = {
        "start": "2024-01-01",
        "db": "postgresql://me:in%20a-url@db/x",
        "auth": {"keys": ["first-line\nsecond-line"], "pin": 987654},
        "key_file": json.dumps({"id": "inner-value"}),
    }
    log = f"INFO {json.dumps(tap.settings)}\nERROR 401 for of-the-site, inner-value\nINFO Closing\n"
    with pytest.raises(StepError) as raised:
        tap.load("stray in a-url", log=log, then=1)

    assert raised.value.message == "tap-crm ended with exit code 1: “ERROR 401 for ***, ***”."
    assert "401" not in remove_citations(raised.value.message)
    [call] = tap.calls
    assert tap.was_given("config") == tap.settings | {"client_secret": "of-the-site"}
    assert call["modes"] == [0o600] and not Path(call["paths"]["--config"]).parent.exists()
    assert "2024-01-01" in tap.steps.log and "stray ***" in tap.steps.log
    for secret in ("a-url", "-line", "987654", "inner-value", "of-the-site"):
        assert secret not in f"{tap.steps.log} {call['arguments']} {call['environment']}"


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ("{}", "needs the setting `token`"),
        ("{'token': 'hunter2'}", "not valid JSON: .* at line 1, column 2"),
        ('["hunter2"]', "must be a JSON object"),
        ("[" * 5000, "nested too deeply"),
        (" " * 20_001, "longer than the limit"),
        ({"batch_config": {}}, "allows no setting `batch_config`"),
        ({"api_url": "hunter2"}, "has fixed the setting `api_url`"),
        ({"region": "hunter2"}, "must be one of: eu, us"),
        ({"repos": ["a/b", "hunter2"]}, "must match"),
        ({"host": "127.0.0.1"}, "private address"),
        ({"host": "/tmp"}, "one host's name"),
        ({"host": {"name": "127.0.0.1"}}, "takes a text"),
        ({"url": "http://me:hunter2@127.0.0.1:8000/"}, "private address"),
        ({"url": "postgresql://127.0.0.2/x?host=127.0.0.1"}, "URL of one server"),
        ({"url": "sqlite://127.0.0.2/x.db"}, "URL of one server"),
        ({"file": "/srv/drop/../other/x.csv"}, "outside the folders"),
        ({"file": "x.csv"}, "starts with a slash"),
        (
            {"host": "127.0.0.2", "url": "https://127.0.0.2/v1", "file": "/srv/drop/x.csv", "region": "eu"},
            None,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_site_decides_which_settings_a_tenant_may_give(settings, problem):
    rules = {"token": {"required": True}, "region": {"choices": ["eu", "us"]}, "repos": {"pattern": r"\w/\w"}}
    rules |= {"host": {"type": "host"}, "url": {"type": "url"}, "file": {"type": "path"}}
    tap = Tap.model_validate({"run": ["tap"], "settings": rules, "config": {"api_url": "fixed"}})
    text = settings if isinstance(settings, str) else json.dumps({"token": "hunter2", **settings})
    access = Access(networks=("127.0.0.2/32",), folders=(Path("/srv/drop"),))
    endpoint = Endpoint("crm", "singer", database="tap-crm", secrets={"settings": text}, access=access)
    if not problem:
        assert make_config(tap, endpoint) == json.loads(text) | {"api_url": "fixed"}
        return
    with pytest.raises(StepError, match=problem) as raised:
        make_config(tap, endpoint)
    assert "hunter2" not in raised.value.message


def test_only_the_stream_and_its_parents_are_selected_also_for_an_older_tap(tap):
    tap.options = {"catalog_option": "--properties"}
    fields = FIELDS | {"blob": {}, "at": {"type": "integer"}}
    users = entry("users", fields, {"blob": {"inclusion": "unsupported"}}, parent_tap_stream_id="teams")
    streams = [
        users,
        entry("teams", parent_tap_stream_id="orgs"),
        entry("orgs"),
        entry("bills", selected=True),
    ]
    tap.catalog = "A warning {\n" + json.dumps({"streams": [*streams, entry("regions")]}) + "\nDone"
    following = {"state": True, "replication_key": "at"}
    tap.load(
        schema(fields),
        record(9, stream="teams"),
        record(1),
        incremental=following,
        reading={"parent_streams": "regions"},
    )

    given = tap.was_given("properties")
    metadata = find_metadata(given)
    selected = [one["stream"] for one in given["streams"] if one["schema"]["selected"]]
    assert selected == ["users", "teams", "orgs", "regions"]
    assert [path[0] for path, one in metadata.items() if len(path) == 1 and one["selected"]] == selected
    assert (metadata["users",]["replication-method"], metadata["users",]["replication-key"]) == (
        "INCREMENTAL",
        "at",
    )
    assert (metadata["users", "name"]["selected"], metadata["users", "blob"]["selected"]) == (True, False)
    assert tap.rows("*") == [(1, None, None)]


@pytest.mark.parametrize(
    ("about", "options", "expected"),
    [
        ({}, {"is_incremental": True}, ("FULL_TABLE", None)),
        ({"valid_replication_keys": ["id"]}, {}, ("FULL_TABLE", None)),
        ({"valid_replication_keys": "id"}, {"is_incremental": True}, ("INCREMENTAL", "id")),
        ({"forced_replication_method": "FULL_TABLE"}, {"follow": "id"}, "cannot follow id"),
        ({"valid_replication_keys": ["id"]}, {"follow": "name"}, "Use id"),
        ({}, {"fields": ["nmae"]}, "Did you mean `name`"),
    ],
)
def test_the_replication_method(about, options, expected):
    chosen = Catalog("tap-crm", {"streams": [entry(**about)]}).find("users")
    if isinstance(expected, str):
        with pytest.raises(StepError, match=expected):
            chosen.select(**options)
    else:
        chosen.select(**options)
        assert (chosen.about["replication-method"], chosen.about.get("replication-key")) == expected


def test_the_state_never_passes_a_stream_that_did_not_come(tap):
    tap.options = {}
    with pytest.raises(StepError, match="Did you mean `users`"):
        tap.load(reading={"stream": "user"})
    with pytest.raises(StepError, match="sent records of people, and none of users"):
        tap.load(schema(stream="people"), record(1, stream="people"), state(1))
    with pytest.raises(StepError, match="without sending any message"):
        tap.load()
    tap.catalog = "usage: tap-crm"
    with pytest.raises(StepError, match="printed no catalog"):
        tap.load()


@pytest.mark.parametrize("then", ["hang", "repeat"])
def test_stop_ends_the_tap_and_all_that_it_started(tap, then):
    tap.will_send(schema(), record(1), state(1), log="INFO more than a pipe holds\n" * 6000, then=then)
    job = tap.prepare()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(copy.run, tap.make_spec(), job)
        try:
            wait_for(lambda: job.monitor.counts.bytes)
            assert len(list_processes_in(tap.folder)) == (3 if then == "hang" else 2)
        finally:
            job.monitor.stop()
        with pytest.raises(Stopped):
            running.result(30)
    assert not list_processes_in(tap.folder) and not tap.target.has_table("t")
    assert not Path(tap.calls[0]["paths"]["--config"]).exists()


def test_a_tap_on_the_sdk_that_is_signalled_loads_nothing_though_it_exits_with_0(tap, tmp_path):
    os.mkfifo(orders := tmp_path / "orders")
    tap.options |= {"run": ON_SDK, "config": {"api_key": "hunter2", "file": str(orders)}}
    job, spec = tap.prepare(), tap.make_spec(reading={"stream": "orders"})
    with ThreadPoolExecutor() as pool, orders.open("r+b", buffering=0) as pipe:
        running = pool.submit(copy.run, spec, job)
        pipe.write(b'{"id": 1, "updated_at": "2024-03-01T00:00:00Z"}\n')
        wait_for(lambda: "Signing in" in tap.steps.log)
        [process] = (
            one for one in list_processes_in(tap.folder) if b"reaper" not in (one / "cmdline").read_bytes()
        )
        os.kill(int(process.name), signal.SIGTERM)
        with pytest.raises(StepError, match="was ended by a signal"):
            running.result(30)
    assert not tap.target.has_table("t")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_reaper_ends_the_tap_and_loads_nothing(tap, number):
    tap.will_send(schema(), record(1), state(1), then="wait")
    job = tap.prepare()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(copy.run, tap.make_spec(), job)
        wait_for(lambda: job.monitor.counts.bytes)
        [reaper] = {int(one.name) for one in list_processes_in(tap.folder)} - {tap.calls[0]["pid"]}
        os.kill(reaper, number)
        with pytest.raises(StepError, match="so nothing was loaded") as raised:
            running.result(30)
    assert raised.value.transient and not tap.target.has_table("t")
    wait_for(lambda: not list_processes_in(tap.folder))


@pytest.mark.parametrize(("then", "rows"), [("repeat", 20), ("hang", 0)])
def test_a_preview_ends_a_tap_that_goes_on_or_is_slow(tap, then, rows, monkeypatch):
    tap.options = {}
    if then == "hang":
        monkeypatch.setattr("apps.engine.connectors.singer.source.SAMPLE_SECONDS", 0)
    tap.will_send(*[record(1, "a")] * rows, then=then)
    job = tap.prepare()
    job.monitor.programs = job.programs
    found = preview.preview(job.endpoints["tap"], job.monitor, {"stream": "users"})

    assert [(one["name"], one["kind"]) for one in found["columns"]] == [("id", "integer"), ("name", "text")]
    assert (found["rows"], found["keys"]) == ([["1", "a"]] * rows, [["id"]])
    assert not list_processes_in(tap.folder)


def test_a_tap_that_is_not_offered_or_not_installed_is_named(tap):
    job = tap.prepare()
    with pytest.raises(StepError, match="There is no tap named tap-crm"):
        copy.run(tap.make_spec(), replace(job, programs=job.programs.model_copy(update={"taps": {}})))
    tap.options["run"] = ["/nowhere/tap-crm"]
    with pytest.raises(StepError, match="cannot be started: No such file"):
        tap.load()
