import os
import sys
import time
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from apps.engine.connectors import connect
from apps.engine.definition.arrival import ArrivalOptions
from apps.engine.errors import FileAwaited, StepError
from apps.engine.files.arrival import list_arrived
from tests.engine.steps.conftest import Feed


@pytest.fixture
def look(steps, outbox, monkeypatch):
    """Look under the default settings. `meanwhile` takes the place of the pause, whose lengths are noted."""
    monkeypatch.delenv("TOWPATH_FILE_QUIET_SECONDS")

    def run(meanwhile=lambda: None, awaited="", singly=False, **options):
        with connect(steps.endpoints["outbox"]) as store:
            store.monitor.stopped.wait = lambda seconds: (run.pauses.append(seconds), meanwhile())
            return len(
                list_arrived(store, "*.csv", ArrivalOptions(**options), awaited=awaited, singly=singly)
            )

    run.pauses = []
    (outbox / "a.csv").write_text("id\n1\n")
    return run


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("outbox", ["sftp"], indirect=True)
@pytest.mark.parametrize(("ending", "too_soon", "enough"), [("\n", 20, 40), ("", 200, 400)])
def test_a_stall_that_cannot_be_seen_is_sat_out(look, outbox, ending, too_soon, enough):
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
def test_a_stalled_upload_is_known_by_its_open_file(look, outbox):
    with (outbox / "a.csv").open("a"):
        backdate(outbox / "a.csv", 30)
        with pytest.raises(FileAwaited):
            look()
    assert look() == 1


def test_yesterdays_marker_does_not_vouch_for_todays_file(look, outbox):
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
def test_an_empty_json_array_does_not_hold_up_a_feed(steps, sqlite, way):
    feed = Feed(steps, "inbox", sqlite, "merge", reading={"path": "a.json"}, **way)
    for text in ("[]", '[{"id": 1}]', "[]", '[{"id": 2}]'):
        (steps.inbox / "a.json").write_text(text)
        feed.run()
    assert feed.ids == [1, 2]
