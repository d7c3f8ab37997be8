"""List the tables of a replicate step, and apply its source's log. Drivers are imported late."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import UUID

from apps.engine.definition.replicate import ReplicateSpec
from apps.engine.definition.table_patterns import is_chosen
from apps.engine.errors import StepError
from apps.engine.job import Job, Result, Table
from apps.engine.worker.attempt import Attempt
from apps.engine.worker.endings import FAILED_TABLE, Ended, Ending, Listing, hash_items
from apps.engine.worker.orders import ApplyLog, Item, ListTables
from apps.engine.worker.portal import Review
from apps.engine.worker.rejects import RejectWriter
from apps.engine.worker.traces import format_trace


def list_tables(work: ListTables, attempt: Attempt) -> Ending:
    """List the step's tables, and say which of them need a node of their own."""
    if not work.follows_log:
        attempt.monitor.pool = None  # Connecting once more matters only to runs as short as a log's.
    job = attempt.make_job(attempt.order)
    review = _list_all(work, job, attempt)
    if review.is_changed:
        attempt.portal.keep_tables(review.items)
    if work.follows_log:
        listing = _plan_log(work, review, job)
    else:
        listing = Listing([item for item in review.items if _is_wanted(work, item)])
    return replace(attempt.finish(), listing=listing)


def apply_log(work: ApplyLog, attempt: Attempt) -> Ending:
    return _LogNode(work, attempt).run()


def _list_all(work: ListTables, job: Job, attempt: Attempt) -> Review:
    from apps.engine.replicate import tables

    return attempt.portal.review_tables(tables.list_tables(work.spec, job, work.others))


def _plan_log(work: ListTables, review: Review, job: Job) -> Listing:
    from apps.engine.cdc.joining import plan_items
    from apps.engine.connectors import connect_database

    warned = len(job.monitor.warnings)
    *alone, last = plan_items(work.spec, review.items, job)
    if not (review.is_changed or any("log" in item for item in alone)):
        del job.monitor.warnings[:warned]  # They stay in the log. Otherwise every run would end as Warning.
    own = {item["table"] for item in alone}
    alone = [item for item in alone if _is_wanted(work, item)]
    if work.only_tables and not any(_is_wanted(work, item) for item in last["tables"]):
        return Listing(alone)
    logged, written = [item for item in review.items if item["table"] not in own], []
    if review.is_changed and (present := [item for item in logged if not item.get("gone")]):
        with connect_database(job.endpoints[work.spec.target.connection], job.monitor) as target:
            written = [target.identify(item["target"]) for item in present]
    return Listing(alone, logged, hash_items(review.items), written)


def _is_wanted(work: ListTables, item: Mapping[str, Any]) -> bool:
    return not work.only_tables or is_chosen(item["target"], work.only_tables)


class _MustSettle(Exception):
    """A claim of unknown outcome may have written one of the tables, and moved the position."""

    def __init__(self, claims: list[UUID]) -> None:
        self.claims = claims


class _LogNode:
    def __init__(self, work: ApplyLog, attempt: Attempt) -> None:
        self.work, self.attempt, self.portal = work, attempt, attempt.portal
        self.spec: ReplicateSpec = work.listing.spec
        self.job = replace(attempt.make_job(attempt.order), prepare_commit=self._save_rejects)
        self.keepers: dict[str, RejectWriter] = {}  # by table
        self.identities: dict[str, str] = {}  # of the tables' copies
        self.settled: set[UUID] = set()

    def run(self) -> Ending:
        from apps.engine.cdc.joining import follows_log

        items: list[Item] = [
            item | {"repair": True} if self._must_compare(item) else item
            for item in self._recall_tables()
            if follows_log(self.spec, item)
        ]
        try:
            result = self._apply(items)
        except StepError as error:
            return self._fail(error, {item["table"]: item for item in items})
        for report in result.outputs["tables"]:
            report["warnings"] = [*map(self.attempt.heartbeat.clean, report["warnings"])]
        return self.attempt.finish(result)

    def _recall_tables(self) -> list[Item]:
        if self.work.items is not None:
            return self.work.items
        items = _list_all(self.work.listing, self.job, self.attempt).items
        self.job.monitor.warnings.clear()  # The loop has them.
        return items

    def _must_compare(self, item: Item) -> bool:
        is_repaired = self.attempt.order.is_repair and _is_wanted(self.work.listing, item)
        return is_repaired or item["table"] in self.work.restarted

    def _apply(self, items: list[Item]) -> Result:
        from apps.engine.steps import log

        # An earlier attempt that did commit has left no changes, so no lock would lead to it.
        unsettled = list(self.attempt.order.doubted_claims)
        while True:
            if unsettled:
                self.attempt.disconnect()  # Settling needs a connection too, and there may be room for one.
                self.attempt.settle(unsettled, self.job.endpoints[self.spec.target.connection])
                self.settled.update(unsettled)
            try:
                return log.run(self.spec, items, self.job, self._lock, self._prepare)
            except _MustSettle as found:
                unsettled = found.claims
                self.job.monitor.warnings.clear()

    def _lock(self, tables: list[Table]) -> None:
        if self.keepers:  # The engine has started over.
            self.keepers.clear()
            self.portal.drop_rejects()
        if unsettled := [claim for claim in self.portal.take_locks(tables) if claim not in self.settled]:
            raise _MustSettle(unsettled)

    def _prepare(self, item: Mapping[str, Any], job: Job, table: Table) -> Job:
        self._save_rejects()  # so that memory does not grow with the number of tables
        copy, name = self.spec.make_copy(item), item["table"]
        self.identities[name] = table.digest
        keeper = self.keepers[name] = RejectWriter(self.portal, keep_rows=copy.diagnostics, table=name)
        return replace(self.attempt.aim(job, [table]), keep_rejects=keeper.add)

    def _save_rejects(self) -> None:
        for keeper in self.keepers.values():
            keeper.save()

    def _fail(self, error: StepError, items: Mapping[str, Item]) -> Ending:
        self.attempt.disconnect()
        name = getattr(error, "table", "")
        if name in self.keepers:
            with suppress(StepError):  # the step's own error matters more
                self.keepers[name].save()
        blame = {FAILED_TABLE: items[name], "identity": self.identities.get(name, "")} if name else {}
        trace = format_trace(error)
        return Ending(
            Ended.FAILED, result=Result(blame), error_code=error.code, error=error.message, trace=trace
        )
