import os
import sys
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from apps.engine.connectors import connect, folder
from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.errors import FileAwaited, StepError
from apps.engine.formats.read import arrival
from apps.engine.formats.read.arrival import list_arrived
from tests.engine.conftest import Feed


@pytest.fixture
def look(steps, outbox, monkeypatch):
    """Check for files with the default settings. `meanwhile` replaces each pause, which is recorded."""
    monkeypatch.delenv("TOWPATH_FILE_QUIET_SECONDS")

    def run(meanwhile=lambda: None, awaited="", singly=False, pattern="*.csv", **options):
        with connect(steps.endpoints["outbox"]) as store:
            store.monitor.stopped.wait = lambda seconds: (run.pauses.append(seconds), meanwhile())
            return len(
                list_arrived(store, pattern, ArrivalOptions(**options), awaited=awaited, singly=singly)
            )

    run.pauses = []
    (outbox / "a.csv").write_text("id\n1\n")
    return run


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
@pytest.mark.parametrize(("ending", "too_soon", "enough"), [("\n", 20, 40), ("", 200, 400)])
def test_a_stalled_upload_is_waited_for_where_open_files_cannot_be_seen(
    look, outbox, ending, too_soon, enough
):
    (outbox / "a.csv").write_text("id" + "\n1234" * 1000 + ending)
    backdate(outbox / "a.csv", too_soon)
    with pytest.raises(FileAwaited, match="still being written"):
        look()
    assert look(quiet_for="10s") == 1
    backdate(outbox / "a.csv", enough)
    assert look() == 1


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
def test_one_delivery_is_awaited_whole_but_a_steady_flow_is_not(look, outbox):
    for age in range(50, 400, 50):
        if age < 300:
            with pytest.raises(FileAwaited):
                look(singly=True)
        (outbox / f"{age}.csv").write_text("id\n1\n")
        backdate(outbox / f"{age}.csv", age)
    assert look(singly=True) == 7


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
def test_a_server_whose_clock_is_hours_ahead_has_fresh_files_too(look, outbox):
    backdate(outbox / "a.csv", 5 - 7200)
    with pytest.raises(FileAwaited):
        look()
    backdate(outbox / "a.csv", 40 - 7200)
    assert look() == 1


def test_a_fresh_file_is_watched_for_a_second_and_a_growing_one_for_longer(look, outbox):
    assert look() == 1
    assert 0 < sum(look.pauses) <= 1
    (outbox / "a.csv").write_text("id\n1\n")
    with pytest.raises(FileAwaited, match="still being written") as caught:
        look(lambda: (outbox / "a.csv").write_text("id\n1\n2\n"))
    backdate(outbox / "a.csv", 3)
    with pytest.raises(FileAwaited):
        look(awaited=caught.value.what)
    backdate(outbox / "a.csv", 12)
    assert look(awaited=caught.value.what) == 1
    with pytest.raises(FileAwaited):
        look(quiet_for="1m")


@pytest.mark.parametrize("outbox", ["folder", "s3"], indirect=True)
def test_an_old_file_or_an_object_costs_no_pause(look, outbox):
    if isinstance(outbox, os.PathLike):
        backdate(outbox / "a.csv", 2)
    assert (look(), look.pauses) == (1, [])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_stalled_upload_is_detected_by_its_open_file(look, outbox):
    with (outbox / "a.csv").open("a"):
        backdate(outbox / "a.csv", 30)
        with pytest.raises(FileAwaited):
            look()
    assert look() == 1


def test_yesterdays_marker_does_not_count_for_todays_file(look, outbox):
    (outbox / "_SUCCESS").touch()
    assert (look(marker="_SUCCESS"), look.pauses) == (1, [])
    backdate(outbox / "_SUCCESS", 86_400)
    with pytest.raises(FileAwaited, match="older"):
        look(marker="_SUCCESS")


def test_a_time_of_day_is_on_the_given_day_in_the_tenants_zone():
    began = datetime(2026, 3, 29, 22, tzinfo=UTC)  # the clocks went forward that morning
    deadline = ArrivalOptions(wait_until="06:30").find_deadline(began.date(), began, ZoneInfo("Europe/Paris"))
    assert deadline == datetime(2026, 3, 29, 4, 30, tzinfo=UTC)


def test_an_empty_json_array_is_no_rows(steps, sqlite):
    def load(text, **details):
        (steps.inbox / "a.json").write_text(text)
        return steps.copy("inbox", sqlite, path="a.json", **details)

    assert (load("[]").files, sqlite.has_table("t")) == (1, False)
    load('[{"id": 1}]')
    assert load(" [ ]\n").loaded == load('{"data": []}', mode="merge", key=["id"]).loaded == 0
    for text, cause in (("[]", "allow_empty"), ("", "a.json"), ("[", "not valid JSON")):
        with pytest.raises(StepError, match=cause):
            load(text, mode="replace")
    assert load("[]", mode="replace", options={"allow_empty": True}).deleted == 1


@pytest.mark.parametrize("way", [{"files": True}, {"column": "id"}])
def test_an_empty_json_array_does_not_block_a_feed(steps, sqlite, way):
    feed = Feed(steps, "inbox", sqlite, "merge", reading={"path": "a.json"}, **way)
    for text in ("[]", '[{"id": 1}]', "[]", '[{"id": 2}]'):
        (steps.inbox / "a.json").write_text(text)
        feed.run()
    assert feed.ids == [1, 2]


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
def test_a_server_that_gives_its_local_time_west_of_utc_has_fresh_files_too(look, outbox):
    backdate(outbox / "a.csv", 5 * 3600 + 5)
    with pytest.raises(FileAwaited):
        look()
    assert look(quiet_for="2h") == 1
    backdate(outbox / "a.csv", 5 * 3600 + 40)
    assert look() == 1


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
def test_a_slow_clock_is_detected_from_a_file_that_grows(look, outbox):
    def send(text, age):
        (outbox / "a.csv").write_text(text)
        backdate(outbox / "a.csv", age)

    send("id\n1", 600)
    with pytest.raises(FileAwaited) as caught:
        look(lambda: send("id\n12\n", 600))
    assert sum(look.pauses) > 2
    backdate(outbox / "a.csv", 605)
    with pytest.raises(FileAwaited):
        look(awaited=caught.value.what)
    backdate(outbox / "a.csv", 640)
    assert look(awaited=caught.value.what) == 1


def test_a_file_on_a_network_disk_is_fresh_whatever_date_its_sender_gives_it(look, outbox, monkeypatch):
    monkeypatch.setattr(folder, "_is_on_network", lambda path: True)
    backdate(outbox / "a.csv", 30 * 86_400)
    with pytest.raises(FileAwaited):
        look()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_an_open_file_is_awaited_whatever_date_its_sender_gives_it(look, outbox):
    with (outbox / "a.csv").open("a"):
        backdate(outbox / "a.csv", 30 * 86_400)
        with pytest.raises(FileAwaited):
            look()


@pytest.mark.parametrize("outbox", ["folder", "sftp"], indirect=True)
def test_an_upload_that_broke_off_is_not_taken_hours_later(look, outbox):
    (outbox / "a.csv").write_text(("id" + "\n123456" * 10_000)[:65_536])
    backdate(outbox / "a.csv", 20 * 3600)
    with pytest.raises(FileAwaited):
        look()
    assert look(quiet_for="1m") == 1


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
@pytest.mark.parametrize(
    ("name", "cut", "whole"),
    [
        ("b.csv", b"123\n" * 2048, b"123\n" * 2049),
        ("b.parquet", b"PAR1" + b"x" * 5000, b"PAR1" + b"x" * 5000 + b"PAR1"),
        ("b.xlsx", b"x" * 5000, b"x" * 5000 + b"PK\x05\x06" + bytes(18)),
        ("b.json", b"[" + b"1," * 3000, b"[" + b"1," * 3000 + b"1]"),
        ("b.csv.gz", b"x" * 8192, b"x" * 8200),
    ],
    ids=["csv", "parquet", "xlsx", "json", "gzip"],
)
def test_a_long_stall_is_detected_by_the_files_end(look, outbox, name, cut, whole):
    def look_after_a_minute(content):
        (outbox / name).write_bytes(content)
        backdate(outbox / name, 60)
        return look(pattern=name)

    with pytest.raises(FileAwaited):
        look_after_a_minute(cut)
    assert look_after_a_minute(whole) == 1


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
def test_a_file_that_the_worker_saw_long_ago_is_not_waited_for_again(look, outbox, monkeypatch):
    (outbox / "a.csv").write_text("id\n1")
    backdate(outbox / "a.csv", 3605)
    with pytest.raises(FileAwaited):
        look()
    monkeypatch.setattr(arrival, "monotonic", lambda: time.monotonic() + 60)
    assert (look(), look.pauses) == (1, [1])
