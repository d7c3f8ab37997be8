"""The portal refuses a remote agent's reports whose contents are wrong, and stores nothing of them."""

import json
import tracemalloc
from uuid import uuid4

import pytest
from django.core.files.storage import FileSystemStorage

from apps.engine.columns import Reject
from apps.engine.job import Mark, Result, Table
from apps.engine.worker.endings import Ended, Ending, Listing
from apps.engine.worker.portal import BadReport, RejectBatch
from apps.execution.actions.verify import start_verify
from apps.execution.worker.dispatch import claim_node
from apps.execution.worker.execute import record_ending
from apps.nodes.rejects import read_rejects
from tests.support.boundary import add_remote_agent, open_portal
from tests.support.cast import apply, connect, reload
from tests.support.running import start

pytestmark = pytest.mark.django_db

COPY = "copy: {from: {connection: dw, table: s}, to: {connection: dw, table: t, mode: replace}}"
REPLICATE = "replicate: {from: {connection: dw}, to: {connection: dw, schema: copies}, changes: log}"
ITEM = {"table": "public.t", "schema": "public", "target": "copies.t"}


@pytest.fixture
def define(acme):
    add_remote_agent("depot", acme)
    connect(acme, "dw", "postgresql://user@127.0.0.1:1/dw")
    return lambda step: apply(acme, f"name: flow\nagent: depot\nsteps: [{{id: a, {step}}}]")


def claim(*, has_begun=True):
    portal = open_portal(claim_node("depot"))
    if has_begun:
        portal.take_locks([])
    return portal


def finish(outputs=None, marks=(), **facts):
    return Ending(Ended.FINISHED, result=Result(outputs or {}, marks), **facts)


def refuse(portal, cases):
    for reason, ending in cases:
        with pytest.raises(BadReport, match=reason):
            record_ending(portal, ending)
    assert reload(portal.node).status == "running"


def test_a_step_s_ending(define):
    start(flow := define(COPY))
    portal, deep = claim(has_begun=False), []
    refuse(portal, [("without asking to begin", finish())])
    portal.take_locks([])
    for _ in range(100):
        deep = [deep]

    def mark(stream):
        return Mark(stream, "t", 1, "id", None, "a\0b")

    cases = [
        ("too large", finish({"a": "x" * 2_000_000})),
        ("nested too deeply", finish({"a": deep})),
        ("not finite", finish({"a": float("nan")})),
        ("NUL", finish({"a\0": 1})),
        ("schema changes", finish({"schema_changes": [{"kind": "added"}]})),
        ("not of the node's workflow", finish(marks=[mark("globex/flow/a")])),
        ("not of the node's workflow", finish(marks=[mark(flow.stream_prefix)])),
        ("too many watermarks", finish(marks=[mark(f"{flow.stream_prefix}a")] * 1001)),
        ("not in doubt", finish(adopted=uuid4())),
        ("Only a probe", Ending(Ended.NO_WORK)),
    ]
    refuse(portal, cases)

    record_ending(portal, finish(marks=[mark(f"{flow.stream_prefix}a")], listing=Listing([1])))
    assert (reload(portal.node).status, flow.watermarks.get().value) == ("success", "a\\0b")


def test_a_verification(define, editor):
    start_verify(member=editor, workflow=define(COPY))

    refuse(claim(), [("verification", finish()), ("verification", finish({"verification": {"rows": -1}}))])


def test_a_listing_and_the_log_s_outputs(define):
    start(define(REPLICATE))
    loop = claim(has_begun=False)
    wrong = [[1], [ITEM | {"table": "a.b.c"}], [ITEM | {"gone": "never"}], [ITEM, ITEM]]
    refuse(loop, [("missing", finish()), *(("table", finish(listing=Listing(items))) for items in wrong)])
    for items in wrong:
        with pytest.raises(BadReport):
            loop.keep_tables(items)
    assert loop.review_tables([ITEM | {"postponed": {"until": "never"}}]).items == [ITEM]

    record_ending(loop, finish(listing=Listing([], [ITEM], "0" * 32)))
    outputs = {"tables": [{"item": ITEM}], "position": "", "snapshot_at": "soon"}
    blame = Ending(Ended.FAILED, result=Result({"failed_table": "t", "identity": ""}))
    refuse(claim(), [("log's outputs", finish(outputs)), ("failed table", blame)])


def test_rejected_rows(define):
    start(define(COPY))
    portal, row = claim(), vars(Reject("bad_value", "is no number", value="\ud800"))
    changes = [{"more": 1}, {"row": []}, {"row": {"a": 1}}, {"line": "1"}, {"code": None}]
    wrong = ["[", "[]", json.dumps(row, indent=1), *(json.dumps(row | change) for change in changes)]

    def keep(*lines):
        portal.keep_rejects(RejectBatch(uuid4(), [("bad_value", "n", "is no number", 1)], list(lines)))

    for lines in ([json.dumps(row)] * 2, *([line] for line in wrong)):
        with pytest.raises(BadReport):
            keep(*lines)
    keep(json.dumps(row))
    assert portal.node.reject_parts.count() == 1


def test_rejected_rows_are_kept_once_if_a_slow_call_is_repeated(define, monkeypatch):
    start(define(COPY))
    portal, save = claim(), FileSystemStorage.save
    batch = RejectBatch(uuid4(), [("bad_value", "n", "", 1)], [json.dumps(vars(Reject("bad_value", "")))])

    def save_slowly(*arguments):
        monkeypatch.setattr(FileSystemStorage, "save", save)
        open_portal(portal.node).keep_rejects(batch)
        return save(*arguments)

    monkeypatch.setattr(FileSystemStorage, "save", save_slowly)
    portal.keep_rejects(batch)

    assert len(list(read_rejects(portal.node.reject_parts.all()))) == 1


def test_a_long_wrong_report_is_refused_in_little_memory(define):
    start(define(REPLICATE))
    loop, items = claim(has_begun=False), [dict.fromkeys(map(str, range(50_000))), *[{}] * 50_000]
    loop.keep_tables([ITEM])

    tracemalloc.start()
    try:
        with pytest.raises(BadReport):
            loop.keep_tables(items)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_calls_that_do_not_suit_the_node(define, acme):
    connect(acme, "other", "postgresql://user:secret@127.0.0.1:1/other")
    start(define(COPY))
    portal = claim()
    calls = {
        "find_former_target": ["other"],
        "open_probe": [0],
        "open_body": [],
        "list_uploads": [],
        "claim_models": [Table("a", "a")],
        "keep_tables": [[ITEM]],
        "review_tables": [[ITEM]],
        "register_log": [f"towpath_{'0' * 20}", ""],
        "release_slots": [],
    }
    for name, arguments in calls.items():
        with pytest.raises(BadReport):
            getattr(portal, name)(*arguments)
