"""What a token can do with claims. Most tests go over every method of the Portal, so they cover new ones."""

import json
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from uuid import uuid4

import pytest
from django.core.files.base import ContentFile
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from apps.connections.mask_keys import load_mask_key
from apps.connections.uploads import save_upload
from apps.engine.job import Result
from apps.engine.monitor import Counts, Message
from apps.engine.worker import wire
from apps.engine.worker.endings import Ending, Progress
from apps.engine.worker.portal import RejectBatch
from apps.execution.actions.stop import stop_run
from apps.execution.worker.recovery import sweep_leases
from apps.nodes.models import Node
from apps.ops.tenants.suspension import suspend_tenant
from apps.permissions.members import command_line_member
from apps.workflows.agents import save_agent
from tests.agents.caller import METHODS, Caller, Unreadable, pin, refusal
from tests.agents.messages import Messages
from tests.support.cast import apply, connect, reload
from tests.support.running import read_log, start

MESSAGES = {
    **{wire.CALLS + name: Messages(method.arguments) for name, method in METHODS.items()},
    wire.ORDER: Messages(dict),
    wire.ENDING: Messages(Ending),
}
STEPS = {
    "copy": "copy: {from: {connection: shop, table: a}, to: {connection: warehouse, table: a, mode: append}}",
    "replicate": "replicate: {from: {connection: shop, tables: ['*']}, to: {connection: warehouse}}",
}


@pytest.fixture
def begin(depot, acme):
    """Start a workflow that reads acme's connection `shop`, and return its first claim."""
    connect(acme, "shop", "postgresql://etl:own-password@127.0.0.1:1/shop")

    def begin(step=STEPS["copy"]):
        start(apply(acme, f"name: load\nagent: depot\nsteps: [{{id: a, {step}}}]"))
        return depot.claim()

    return begin


@pytest.fixture
def claim(begin):
    return begin()


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def attempt(caller, claim, call, message=None):
    """Return a call's code and its reply. Whatever it changes is undone."""
    body = json.dumps(MESSAGES[call].valid if message is None else message)
    with undone():
        try:
            return "ok", caller.post(claim.path + call, body).decode()
        except wire.Failure as failure:
            return failure.code, failure.detail


def list_served(caller, claim):
    return {call for call in MESSAGES if attempt(caller, claim, call)[0] not in ("claim_lost", "stopped")}


def get_node(claim):
    return Node.objects.get(pk=claim.node)


def test_another_agent_s_claim_is_like_none_and_nothing_is_read_or_written(depot, claim, acme, globex):
    assert list_served(depot, claim) == set(MESSAGES)
    absent = wire.Claim(999_999, uuid4())

    for stranger in Caller("neighbour", acme), Caller("foreign", globex):
        stranger.poll()
        with CaptureQueriesContext(connection) as queries:
            for call in MESSAGES:
                there, nowhere = (
                    refusal(stranger.post, one.path + call, **{"wsgi.input": Unreadable()})
                    for one in (claim, absent)
                )
                assert there == nowhere and there.code == "claim_lost"
        assert all(one["sql"].startswith(("SELECT", "EXECUTE")) for one in queries)


def test_a_claim_that_is_not_held_can_only_store_a_rotated_token(depot, claim):
    late, long_ago = {"calls/end_turn"}, timezone.now() - timedelta(hours=1)
    assert list_served(depot, replace(claim, id=uuid4())) == late

    Node.objects.update(lease_until=long_ago)
    assert list_served(depot, claim) == set(MESSAGES) - {"order"}
    sweep_leases()
    assert list_served(depot, claim) == late

    Node.objects.update(finished_at=long_ago)
    assert not list_served(depot, claim)


def test_a_node_that_was_never_claimed_takes_no_call(depot, begin):
    claim = begin(f"steps: [{{id: b, {STEPS['copy']}}}]")
    group = replace(claim, node=get_node(claim).parent_id)

    assert not list_served(depot, group)


def test_withdrawing_the_tenant_or_revoking_the_token_ends_every_call(depot, claim):
    save_agent(name="depot", tenants=[])
    assert not list_served(depot, claim)

    depot.token.delete()
    assert {attempt(depot, claim, call)[0] for call in MESSAGES} == {"bad_token"}


def test_a_suspended_tenant_s_step_can_only_stop(depot, claim, acme):
    suspend_tenant(tenant=acme)

    assert list_served(depot, claim) == {"ending", "calls/beat", "calls/save_progress", "calls/end_turn"}
    assert depot.call(claim, "beat", True) is False
    assert refusal(depot.fetch_order, claim).code == "claim_lost"
    assert get_node(claim).run.status == "cancelled"


@pytest.mark.parametrize("step", STEPS)
def test_no_call_reveals_a_secret_outside_its_claim(depot, begin, step, acme, globex, settings, tmp_path):
    settings.TOWPATH_PORTAL_URLS = ["postgresql://towpath:portal-password@127.9.8.7/portal"]
    save_agent(name="depot", tenants=[acme, globex])
    connect(acme, "payroll", "postgresql://etl:other-password@127.0.0.1:1/payroll")
    for name in "shop", "payroll":
        connect(globex, name, "postgresql://etl:globex-password@127.0.0.1:1/shop")
    uploads = [
        save_upload(member=command_line_member(one), file=ContentFile(b"uploaded rows", "uploaded.csv"))
        for one in (acme, globex)
    ]
    claim = begin(STEPS[step])
    load_mask_key(acme.pk)

    replies = [attempt(depot, claim, call)[1] for call in MESSAGES]
    for call, messages in MESSAGES.items():
        for text in "payroll", *(one.stored_as for one in uploads):
            message = json.loads(json.dumps(messages.valid).replace("warehouse", text))
            replies.append(attempt(depot, claim, call, message)[1] if message != messages.valid else "")

    seen = " ".join(replies)
    hidden = ["other-password", "globex", "portal-password", "127.9.8.7", "uploaded", settings.SECRET_KEY]
    hidden += [str(settings.TOWPATH_HOME), *settings.TOWPATH_ENCRYPTION_KEYS]
    assert "own-password" in seen and [one for one in hidden if str(one) in seen] == []
    assert depot.fetch_order(claim).mask_key == b""


def test_a_step_that_reads_uploads_gets_its_own_tenant_s(depot, begin, acme, globex):
    own, foreign = (
        save_upload(member=command_line_member(one), file=ContentFile(one.slug.encode(), "a.csv"))
        for one in (acme, globex)
    )
    claim = begin(STEPS["copy"].replace("shop, table: a", f"{own.connection.name}, path: a.csv"))

    (listed,) = depot.call(claim, "list_uploads")

    assert depot.call(claim, "open_upload", listed.key) == b"acme"
    for key in foreign.stored_as, f"{listed.key}/../../../{foreign.stored_as}":
        assert refusal(depot.call, claim, "open_upload", key).code == "step_error"


@pytest.mark.parametrize("step", STEPS)
def test_a_wrong_report_is_refused_and_none_causes_an_internal_error(depot, begin, step):
    claim, wrong = begin(STEPS[step]), []
    Node.objects.update(has_begun=True)

    for call, messages in MESSAGES.items():
        # What the types refuse does not depend on the step.
        for place, message, is_wrong in messages.vary() if call != wire.ORDER else ():
            if step == "copy" or not is_wrong:
                code, detail = attempt(depot, claim, call, message)
                if code not in (["invalid"] if is_wrong else ["invalid", "ok", "step_error"]):
                    wrong.append(f"{call}{place}: {code}")
                assert "xxxx" not in detail or code != "invalid"

    assert wrong == []


def test_an_oversized_report_is_refused_unread(depot, claim, monkeypatch):
    too_long = {"CONTENT_LENGTH": str(wire.MAX_BODY_BYTES + 1), "wsgi.input": Unreadable()}
    monkeypatch.setattr("apps.agents.api.http.MAX_VALUES", 500)

    for call in MESSAGES:
        for options in too_long, {"body": b"[" + b"0," * 500 + b"0]"}:
            with undone():
                assert refusal(depot.post, claim.path + call, **options).code == "too_large"


def test_checking_a_list_stops_at_its_first_wrong_item():
    body = json.dumps({"tables": [1] * 1000}).encode()

    failure = refusal(METHODS["take_locks"].decode_arguments, body)

    assert failure.detail.startswith("tables.0:") and failure.__context__.error_count() == 1


def test_only_the_portal_s_public_methods_can_be_called(depot, claim):
    for name in "make_order", "_require_uploads", "__init__", "node":
        assert refusal(depot.post, claim.path + wire.CALLS + name).code == "not_found"


def test_a_step_s_reports_reach_its_run_once_however_often_they_are_sent(depot, claim):
    progress = Progress(Counts(received=3, inserted=3), events=[Message(20, "Read three rows.")])

    assert set(depot.fetch_order(claim).endpoints) == {"shop", "warehouse"}
    for _ in range(2):
        depot.call(claim, "take_locks", [])
        depot.call(claim, "save_progress", progress)
    depot.end(claim, progress=progress)

    run = get_node(claim).run
    assert (run.status, run.received, read_log(run).count("Read three rows.")) == ("success", 3, 1)
    assert refusal(depot.end, claim).code == "claim_lost"


def test_a_step_hears_of_stop(depot, claim, acme):
    assert depot.call(claim, "beat", True)

    stop_run(member=command_line_member(acme), run=get_node(claim).run)

    assert not depot.call(claim, "beat", False)
    assert refusal(depot.call, claim, "take_locks", []).code == "stopped"


def test_a_step_s_log_lines_and_rejected_rows_are_limited(depot, claim, monkeypatch):
    monkeypatch.setattr("apps.nodes.logs.MAX_LINES", 10)
    monkeypatch.setattr("apps.execution.worker.node_portal.MAX_REJECT_BATCHES", 2)

    for number in range(3):
        depot.call(claim, "save_progress", Progress(events=[Message(20, "x" * 30_000)] * 8, start=8 * number))
        with suppress(wire.Failure):
            depot.call(claim, "keep_rejects", RejectBatch(uuid4(), [("bad_value", "a", "It is wrong.", 1)]))

    node = get_node(claim)
    assert node.run.log.count() == 11 and len(read_log(node.run)) < 10 * 21_000
    assert node.reject_parts.count() == 2


def test_a_step_that_calls_too_often_costs_no_other_its_lease(depot, acme, settings, frozen_meter):
    start(pin(acme, steps=2))
    noisy, quiet = depot.poll().claims
    settings.TOWPATH_API_CALLS_PER_MINUTE = 2
    depot.call(noisy, "beat", True), depot.call(noisy, "beat", True)

    assert refusal(depot.call, noisy, "beat", True).code == "throttled"
    assert depot.call(quiet, "beat", True) and depot.poll()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"{}", "how: Field required"),
        (b"[" * 1000, "nested too deeply"),
        (
            wire.encode(Ending, Ending("finished", result=Result({"a": "x" * 1_000_001}))),
            "outputs are too large",
        ),
    ],
    ids=["wrong", "deep", "large"],
)
def test_a_refused_ending_goes_to_the_ledger_at_once_with_the_reason(depot, claim, body, reason):
    depot.call(claim, "take_locks", [])

    assert reason in refusal(depot.post, claim.path + wire.ENDING, body).detail

    (question,) = depot.poll().questions
    assert question.request["handler"] == "settle"
    log = read_log(reload(get_node(claim).run))
    assert "The portal refused its agent's report" in log and reason in log
