"""One attempt at a node: it makes the engine's `Job` from the order, and ties its callbacks to the portal."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING
from uuid import UUID

from apps.engine.endpoints import Endpoint
from apps.engine.job import Job, Report, Result, Table
from apps.engine.worker.endings import Ended, Ending
from apps.engine.worker.heartbeat import Heartbeat
from apps.engine.worker.host import Host
from apps.engine.worker.orders import Order
from apps.engine.worker.portal import MAX_REPORTS, REPORTS_PER_CALL, Portal

if TYPE_CHECKING:
    from apps.engine.definition.copy import CopySpec


class Attempt:
    def __init__(self, order: Order, portal: Portal, host: Host) -> None:
        self.order, self.portal, self.host = order, portal, host
        self.heartbeat = Heartbeat(order, portal, host)
        self.monitor = self.heartbeat.monitor
        self.monitor.secret_store = self.monitor.uploads = portal
        self.monitor.programs = self.programs = host.programs.offer_to(order.tenant)
        if host.pool is not None:
            host.pool.assign(order.pool_owner)
        self.monitor.pool = host.pool if order.pool_owner else None

    def make_job(self, order: Order) -> Job:
        """Return the job of the attempt's own order, or of one that a probe was given."""
        portal = self.portal
        return Job(
            {name: self.adapt(endpoint) for name, endpoint in order.endpoints.items()},
            order.claim,
            self.monitor,
            stream=order.stream,
            run_id=order.run_id,
            parameters=order.parameters,
            access=self.host.adapt(Endpoint("", "https", access=order.access)).access,
            programs=self.programs,
            for_date=order.for_date,
            keeping=order.keeping,
            mask_key=order.mask_key,
            is_test_run=order.is_test_run,
            may_be_idle=order.may_be_idle,
            is_stream=order.is_stream,
            list_varying=partial(_list_varying, order),
            keep_reports=self._keep_reports,
            claim_models=portal.claim_models,
            find_shared_tables=lambda built: portal.find_shared_tables(list(built)),
            register_log=portal.register_log,
            explain_release=portal.explain_release,
        )

    def adapt(self, endpoint: Endpoint) -> Endpoint:
        """Return the endpoint as this machine opens it, and keep its secrets out of all that is sent."""
        endpoint = self.host.adapt(endpoint)
        known = self.heartbeat.endpoints
        # The first is kept, since it may since have obtained tokens.
        if known.get(endpoint.name) != endpoint:
            known[endpoint.name] = endpoint
        return known[endpoint.name]

    def aim(self, job: Job, tables: list[Table]) -> Job:
        """Return the job for a load into these tables."""
        return replace(job, find_loaders=lambda known: self.portal.find_loaders(tables, list(known)))

    def settle(self, claims: Iterable[UUID], target: Endpoint) -> None:
        """Make sure that other nodes' claims of unknown outcome can commit no more, and tell the portal."""
        from apps.engine import ledger  # It loads the drivers.

        for claim in claims:
            self.portal.record_settlement(claim, ledger.settle(target, claim))

    def disconnect(self) -> None:
        if self.monitor.pool:
            self.monitor.pool.close()

    def finish(self, result: Result | None = None) -> Ending:
        return Ending(Ended.FINISHED, result=result or Result(), warnings=self.monitor.warnings)

    def _keep_reports(self, reports: Sequence[Report]) -> None:
        if len(reports) > MAX_REPORTS:
            shown = f"{MAX_REPORTS:,} are shown, with failures and tables first"
            self.monitor.log(f"Of {len(reports):,} results, {shown}.", logging.WARNING)
            ranked = sorted(range(len(reports)), key=lambda at: _rank(reports[at]))
            reports = [reports[at] for at in sorted(ranked[:MAX_REPORTS])]
        clean = self.heartbeat.clean
        for start in range(0, len(reports), REPORTS_PER_CALL):
            batch = reports[start : start + REPORTS_PER_CALL]
            self.portal.keep_reports(
                start, [replace(one, message=clean(one.message), detail=clean(one.detail)) for one in batch]
            )


def _rank(report: Report) -> tuple[bool, bool]:
    return report.status in ("success", "skipped"), report.table is None


def _list_varying(order: Order, copy: "CopySpec") -> list[str]:
    return order.varying.get(copy.replica.options if copy.replica else "", [])
