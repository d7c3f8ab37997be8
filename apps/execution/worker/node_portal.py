"""The portal as one claimed node's step sees it. A worker calls it directly, and a remote agent over HTTP."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from functools import partial, wraps
from typing import Any, BinaryIO, TypeVar, cast
from uuid import UUID

from django.core.files.storage import default_storage
from django.utils.functional import cached_property

from apps.cdc.register import explain_release, register_log
from apps.cdc.services import release_for_reset
from apps.connections.models import UPLOADS, Connection
from apps.connections.token_store import TokenStore
from apps.connections.uploads import TenantUploads
from apps.core.db import outages
from apps.core.db.locks import Busy, database_now, lock_run
from apps.engine.definition.dbt import DbtSpec
from apps.engine.definition.placeholders import fill_spec
from apps.engine.definition.reset import ResetSpec
from apps.engine.definition.schedule import REQUEST
from apps.engine.endpoints import Endpoint
from apps.engine.job import Report, Settlement, StoredFile, Table
from apps.engine.limits import make_storable
from apps.engine.monitor import FileEvent, Message
from apps.engine.secret_store import Tokens
from apps.engine.worker.endings import Progress
from apps.engine.worker.orders import ApplyLog, Item, ListTables, Order, RunStep
from apps.engine.worker.portal import REPORTS_PER_CALL, PortalUnreachable, RejectBatch, Review
from apps.execution.orchestration import loops
from apps.execution.orchestration.run_status import refresh_status
from apps.execution.orchestration.variables import gather_variables, name_stream
from apps.execution.triggers.webhook import find_body
from apps.execution.worker import checks, dbt_claims, orders, recovery, table_lists
from apps.execution.worker.checks import require
from apps.execution.worker.claims import (
    check_held,
    mark_run_started,
    needs_start_mark,
    reload_held,
    renew_lease,
)
from apps.execution.worker.reports import record_reports
from apps.execution.worker.table_keys import AgentKeys
from apps.execution.worker.table_loaders import find_loaders
from apps.execution.worker.table_locks import take_locks
from apps.locks.services import find_unsettled
from apps.nodes import rejects
from apps.nodes.counts import set_counts
from apps.nodes.logs import write_log
from apps.nodes.models import FileOperation, Kind, Node, RejectPart
from apps.runs.models import DRY_SCOPES
from apps.runs.status import Status

# Of one claim of a remote agent.
MAX_FILE_EVENTS = 2_000_000
MAX_REJECT_BATCHES = 20_000

T = TypeVar("T", bound=type)


def _reporting_outages(portal: T) -> T:
    """Have a class's public methods raise PortalUnreachable in place of the database's own errors."""

    def wrap(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except outages.ERRORS as error:
                outages.note(error)
                raise PortalUnreachable("The portal's database was out of reach.") from error

        return call

    for name, method in inspect.getmembers(portal, inspect.isfunction):
        if not name.startswith("_"):
            setattr(portal, name, wrap(method))
    return portal


@_reporting_outages
class NodePortal:
    """A `Portal`, whose docstrings say what each method does. It keeps nothing that it could not read again.

    For a remote agent, the caller has checked the arguments' types and limits, and that the claim is held.
    These methods check that each call suits the node, and the contents that the types leave open.
    """

    def __init__(self, node: Node, *, is_remote: bool = False) -> None:
        self.node, self.is_remote = node, is_remote
        self._order: Order | None = None

    def make_order(self) -> Order:
        if needs_start_mark(self.node.run):
            mark_run_started(self.node)
        order = self._order = orders.make_order(self.node, is_remote=self.is_remote)
        if isinstance(order.work, RunStep) and order.work.reloads and not self.is_remote:
            self._rejected_parts  # noqa: B018 (the engine may read on a thread with no database connection)
        return order

    def beat(self, renew: bool) -> bool:
        return (renew_lease if renew else check_held)(self.node) == Status.RUNNING

    def save_progress(self, progress: Progress) -> bool:
        """It waits for no lock and writes little, so Stop is never late."""
        with suppress(Busy), lock_run(self.node.tenant_id, self.node.run_id, wait=0) as now:
            node = reload_held(self.node)
            saved = save_events(node, progress, now, is_remote=self.is_remote)
            set_counts(node, progress.counts, activity=progress.activity or "", saved_events=saved)
            # A planner that raced the claim may have left the run as Waiting.
            if node.run.status == Status.WAITING:
                refresh_status(node.run)
            return True
        return False

    def take_locks(self, tables: list[Table]) -> list[UUID]:
        require(self._is_leaf, "Only a step takes locks.")
        take_locks(self.node, self._confine(tables))
        unsettled = find_unsettled(self.node) if tables and self.node.target_connection else []
        return [node.claim for node in unsettled if node.claim]

    def record_settlement(self, claim: UUID, settlement: Settlement) -> None:
        node = self.node
        require(self._is_leaf and node.target_connection, "This node has no target to ask.")
        is_doubted = str(claim) in node.doubted_claims
        for earlier in node.run.nodes.filter(claim=claim) if is_doubted else find_unsettled(node):
            # An agent has no say in another's nodes, nor in another tenant's. Recovery asks about those.
            is_own = is_doubted or (earlier.tenant_id, earlier.agent) == (node.tenant_id, node.agent)
            if earlier.claim != claim or (self.is_remote and not is_own):
                continue
            if self.is_remote:
                settlement = checks.check_settlement(earlier, settlement)
            recovery.settle_late(earlier, settlement, through=node)

    def keep_rejects(self, batch: RejectBatch) -> None:
        if not self.is_remote:
            # A worker that was presumed dead can add only to its own attempt, unless it has handed that back.
            rejects.store_batch(self.node, batch)
            return
        require(self._is_leaf, "Only a step rejects rows.")
        require(self.node.reject_parts.count() < MAX_REJECT_BATCHES, "The step rejects too many rows.")
        checks.check_rejects(batch)
        # Under the lock of the node's row, since a slow call may be repeated while it is still under way.
        rejects.store_batch(
            self.node, batch, lambda: not reload_held(self.node).reject_parts.filter(batch=batch.id).exists()
        )

    def drop_rejects(self) -> None:
        self.node.reject_parts.all().delete()

    def read_rejects(self, page: int) -> list[str] | None:
        parts = self._rejected_parts
        return rejects.read_lines(parts[page]) if page < len(parts) else None

    def list_uploads(self) -> list[StoredFile]:
        self._require_uploads()
        return TenantUploads(self.node.tenant_id).list_uploads()

    def open_upload(self, key: str) -> BinaryIO:
        self._require_uploads()
        return TenantUploads(self.node.tenant_id).open_upload(key)

    def open_body(self) -> BinaryIO:
        body = find_body(self.node.run)
        require(body and REQUEST in orders.list_connections(self.node), "This step reads no call's body.")
        return cast(BinaryIO, default_storage.open(body))

    def find_former_target(self, connection: str) -> Endpoint:
        is_former = not self.is_remote or connection in orders.list_former_targets(self.node)
        require(is_former, "This step has kept no watermark in that connection.")
        return orders.open_endpoints(self.node, [connection], is_remote=self.is_remote)[connection]

    def open_probe(self, place: int) -> Order | None:
        require(self.node.kind == Kind.PROBE, "This node is not a probe.")
        return orders.make_probe_order(self.node, place, is_remote=self.is_remote)

    def take_turn(self, connection: str, grant: str, turn: str) -> Tokens | None:
        return self._tokens.take_turn(connection, grant, turn)

    def end_turn(self, connection: str, grant: str, turn: str, tokens: Tokens | None) -> None:
        outages.persist(partial(self._tokens.end_turn, connection, grant, turn, tokens))

    def find_loaders(self, tables: list[Table], known: list[str]) -> dict[str, datetime]:
        return find_loaders(self.node, self._confine(tables), known, hide_names=self.is_remote)

    def claim_models(self, models: Table) -> bool:
        require(self._is_leaf and isinstance(self.node.spec.action, DbtSpec), "This step does not run dbt.")
        return dbt_claims.claim_models(self.node, *self._confine([models]))

    def find_shared_tables(self, built: list[Table]) -> list[Table]:
        return dbt_claims.find_shared_tables(self.node, self._confine(built))

    def keep_reports(self, start: int, reports: list[Report]) -> None:
        if self.is_remote:
            require(self._is_leaf and not start % REPORTS_PER_CALL, "These reports do not suit the node.")
            reports = checks.check_reports(self.node, reports, database_now())
        outages.persist(partial(record_reports, self.node, start, reports))

    def review_tables(self, items: list[Item]) -> Review:
        return table_lists.review(self.node, self._check_tables(items))

    def keep_tables(self, items: list[Item]) -> None:
        require(self.node.kind == Kind.LOOP, "Only a loop records its tables.")
        table_lists.store_listing(self.node, self._check_tables(items))

    def register_log(self, name: str, server: str) -> None:
        node, spec = self.node, self._is_replicate and self.node.spec.replicate
        require(spec and spec.follows_log and node.run.scope not in DRY_SCOPES, "This node follows no log.")
        assert spec
        # The record has the connections as the portal knows them, and a worker's order has just those.
        order = None if self.is_remote else self._order
        if order and isinstance(work := order.work, ListTables | ApplyLog):
            endpoints, spec = order.endpoints, (work if isinstance(work, ListTables) else work.listing).spec
        else:
            endpoints = orders.open_endpoints(node, spec.connections, is_remote=False)
            spec = fill_spec(spec, gather_variables(node))
        if self.is_remote and not AgentKeys(node).is_shared(f"postgresql:{server}"):
            server = f"{node.agent}@{server}"
        register_log(node, name_stream(node), endpoints, spec.log, name, server)

    def explain_release(self) -> str:
        require(self._is_replicate, "This node follows no log.")
        return explain_release(self.node.workflow, name_stream(self.node))

    def release_slots(self) -> list[str]:
        action = self.node.spec.action if self._is_leaf else None
        require(isinstance(action, ResetSpec) and not action.table, "This node does not reset its workflow.")
        return release_for_reset(self.node.workflow, may_connect=not self.is_remote)

    @property
    def _is_leaf(self) -> bool:
        return self.node.kind not in (Kind.LOOP, Kind.PROBE, Kind.QUEUE)

    @property
    def _is_replicate(self) -> bool:
        """Whether the node works on all the tables of a replicate step."""
        return self.node.is_log or (self.node.kind == Kind.LOOP and self.node.is_replicate)

    @property
    def _tokens(self) -> TokenStore:
        return TokenStore(self.node.tenant_id, orders.list_connections(self.node))

    @cached_property
    def _rejected_parts(self) -> list[RejectPart]:
        rejecter = orders.find_rejecter(self.node)
        return list(rejecter.reject_parts.all()) if rejecter else []

    def _confine(self, tables: list[Table]) -> list[Table]:
        return AgentKeys(self.node).confine(tables) if self.is_remote and tables else tables

    def _require_uploads(self) -> None:
        if self.is_remote:
            names = orders.list_connections(self.node)
            own = Connection.objects.filter(tenant=self.node.tenant_id, scheme=UPLOADS, name__in=names)
            require(own.exists(), "This step reads no uploads.")

    def _check_tables(self, items: list[Item]) -> list[Item]:
        require(self._is_replicate, "This node lists no tables.")
        items = checks.check_tables(items) if self.is_remote else items
        if self.node.kind == Kind.LOOP:
            loops.check_items(self.node, items)
        return items


def save_events(node: Node, progress: Progress, now: datetime, *, is_remote: bool) -> int:
    """Store the events that the node lacks, and return how many it then has. Hold the run's lock."""
    saved = node.saved_events or 0
    events = progress.events[max(saved - progress.start, 0) :]
    if is_remote:  # Its clock may be wrong.
        events = [replace(one, at=min(max(one.at, node.started_at or now), now)) for one in events]
    write_log(node.run_id, node, [one for one in events if isinstance(one, Message)])
    files = [one for one in events if isinstance(one, FileEvent)]
    if files and not (is_remote and saved > MAX_FILE_EVENTS):
        FileOperation.objects.bulk_create(
            FileOperation(
                run_id=node.run_id,
                node=node,
                **asdict(one) | {name: make_storable(getattr(one, name)) for name in ("path", "destination")},
            )
            for one in files
        )
    return max(saved, min(progress.start, 2**30)) + len(events)
