"""Run a step, list a loop's items, or probe for work. Modules that load drivers are imported late."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from importlib import import_module
from itertools import count
from pathlib import Path
from typing import Any

from apps.engine.definition.base import StepSpec
from apps.engine.definition.change_choices import WatermarkChoices
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.flow import MAX_ITERATIONS
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.reset import ResetSpec, WatermarkSpec
from apps.engine.definition.schedule import REQUEST
from apps.engine.endpoints import Endpoint
from apps.engine.errors import StepError
from apps.engine.job import Job, Reload, Result, Table, TargetSession
from apps.engine.monitor import Counts
from apps.engine.ssh.tunnel import open_ahead
from apps.engine.worker.attempt import Attempt
from apps.engine.worker.endings import Ended, Ending, Listing
from apps.engine.worker.orders import ListItems, Order, RunStep
from apps.engine.worker.rejects import RejectWriter, read_rejects


def run_step(work: RunStep, attempt: Attempt) -> Ending:
    order, portal, action = attempt.order, attempt.portal, _make_action(work, attempt)
    is_verify = work.kind == "verify"
    runner = import_module("apps.engine.steps.verify" if is_verify else load_step_kinds()[work.kind].module)
    source = action.source.connection if isinstance(action, CopySpec) else ""
    with (
        _open_job(order, action, attempt) as job,
        open_ahead(job.endpoints.get(source)),
        TargetSession() as session,
    ):
        job = replace(job, window=work.window, target_session=session)
        if work.awaited is not None:
            from apps.engine.steps.file_wait import check_arrived

            check_arrived(action, job, work.awaited)
        tables = runner.find_tables(action, job) if hasattr(runner, "find_tables") else []
        unsettled = portal.take_locks(tables)
        if action.target_connection and (unsettled or order.doubted_claims):
            # Settling needs a connection too, and the target's user may be allowed only one.
            session.close()
            attempt.disconnect()
            attempt.settle(unsettled, job.endpoints[action.target_connection])
            if earlier := _adopt_earlier_attempt(attempt, job.endpoints[action.target_connection]):
                return earlier
        keeper = RejectWriter(portal, keep_rows=getattr(action, "diagnostics", True))
        job = replace(
            attempt.aim(job, tables),
            keep_rejects=keeper.add,
            prepare_commit=keeper.save,
            reload=Reload(work.reloads, partial(read_rejects, portal)) if work.reloads else None,
            reporting=work.reporting,
            is_repair=order.is_repair,
            varying_constants=job.list_varying(action) if isinstance(action, CopySpec) else (),
        )
        try:
            with session:  # Closing it rolls back, which must not wait for the rejected rows to be saved.
                result = runner.run(action, job)
        except StepError:
            with suppress(StepError):  # the step's own error matters more
                keeper.save()
            raise
    if isinstance(action, ResetSpec) and not action.table:
        for warning in portal.release_slots():
            attempt.monitor.warn(warning)
    if is_verify and isinstance(action, CopySpec):
        return _conclude_verify(action, tables[0], order.stream, result)
    return attempt.finish(result)


def list_items(work: ListItems, attempt: Attempt) -> Ending:
    from apps.engine.steps.items import list_files, list_query

    job = attempt.make_job(attempt.order)
    lister = list_query if work.query else list_files
    items: list[Any] = lister(job.endpoints[work.connection], work.query or work.path, job, MAX_ITERATIONS)
    return replace(attempt.finish(), listing=Listing(items))


def probe_for_work(attempt: Attempt) -> Ending:
    """Ask each copy whether it has anything new. An error counts as work: the step will then report it."""
    from apps.engine.steps.copy import has_work

    how = Ended.NO_WORK
    for order in iter(map(attempt.portal.open_probe, count()).__next__, None):
        assert isinstance(order.work, RunStep)
        attempt.heartbeat.allow(order.timeout)
        copy = _make_action(order.work, attempt)
        assert isinstance(copy, CopySpec)
        with _open_job(order, copy, attempt) as job:
            if copy.source.waits or has_work(copy, job):
                how = Ended.FINISHED
                break
    attempt.monitor.counts = Counts()  # What it read is no part of the run's counts.
    return Ending(how)


def _make_action(work: RunStep, attempt: Attempt) -> StepSpec:
    """Return what the step's module runs: a table's own copy, and with the user's keep-or-reset choices."""
    action = work.action
    if isinstance(action, ReplicateSpec):
        assert work.item
        action = action.make_copy(work.item)
    if not (given := work.choices):
        return action
    choices = WatermarkChoices(
        given.made,
        given.prefix,
        lambda name: attempt.adapt(attempt.portal.find_former_target(name)),
        given.altered_at,
    )
    if isinstance(action, WatermarkSpec):
        return action.model_copy(update={"copy_": action.copy_.with_choices(choices)})
    assert isinstance(action, CopySpec)
    return action.with_choices(choices)


@contextmanager
def _open_job(order: Order, action: StepSpec, attempt: Attempt) -> Iterator[Job]:
    """Yield a step's job. A call's body is put in a folder, under the name that the step reads."""
    job = attempt.make_job(order)
    if not (REQUEST in action.connections and isinstance(action, CopySpec)):
        yield job
        return
    from apps.engine.connectors.uploads import download

    with tempfile.TemporaryDirectory(prefix="towpath-body-") as folder:
        path = Path(folder, Path(action.source.path or "").name)
        download(attempt.portal.open_body(), path, attempt.monitor)
        os.utime(path, (0, 0))  # A file of this moment would be taken for an upload that may yet grow.
        access = replace(job.access, folders=(Path(folder).resolve(),))
        body = Endpoint(REQUEST, "file", path=folder, access=access)
        yield replace(job, endpoints={**job.endpoints, REQUEST: body})


def _adopt_earlier_attempt(attempt: Attempt, target: Endpoint) -> Ending | None:
    """Settle the earlier attempts at this very step. If one turns out to have committed, end as it did."""
    from apps.engine import ledger

    for claim in attempt.order.doubted_claims:
        if (settlement := ledger.settle(target, claim)).outcome == "done":
            attempt.monitor.log("An earlier attempt had committed after all, so nothing was written again.")
            attempt.monitor.counts = settlement.counts
            result = replace(settlement.result, marks=())
            return Ending(Ended.FINISHED, result=result, warnings=settlement.warnings, adopted=claim)
    return None


def _conclude_verify(copy: CopySpec, table: Table, stream: str, result: Result) -> Ending:
    from apps.engine.verify.report import REAL_PROBLEMS

    # Several streams may each load a part of one table.
    part = sha256(json.dumps([table.digest, stream, copy.target.scope], sort_keys=True).encode()).hexdigest()
    found = result.outputs["verification"]
    found |= {"table": copy.target.table or "", "identity": table.digest, "part": part}
    counts = ", ".join(f"{found[name]:,} {name}" for name in REAL_PROBLEMS if found[name])
    warnings = [f"Rows differ from the source: {counts}."] if counts else []
    return Ending(Ended.FINISHED, result=result, warnings=warnings)
