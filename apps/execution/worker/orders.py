"""Make the order for a claimed node. This connects to no tenant's system."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any
from uuid import UUID

from django.conf import settings

from apps.connections.endpoints import (
    explain_other_agent,
    find_access,
    hand_to_agent,
    hide_site,
    load_endpoints,
)
from apps.connections.mask_keys import load_mask_key
from apps.engine.definition.base import StepSpec
from apps.engine.definition.change_choices import WatermarkChoice
from apps.engine.definition.columns import ShapeOptions
from apps.engine.definition.copy import CopySpec
from apps.engine.definition.durations import to_seconds
from apps.engine.definition.kinds import load_step_kinds
from apps.engine.definition.outline import selects_by_date
from apps.engine.definition.placeholders import dump, fill, fill_spec, find_formulas
from apps.engine.definition.replicate import ITEM, ReplicateSpec
from apps.engine.definition.reset import WatermarkSpec
from apps.engine.definition.schedule import REQUEST
from apps.engine.endpoints import Access, Endpoint
from apps.engine.errors import StepError
from apps.engine.job import UndoRetention, Window
from apps.engine.worker.endings import hash_items
from apps.engine.worker.orders import ApplyLog, Choices, ListItems, ListTables, Order, Probe, RunStep, Work
from apps.execution.orchestration import loops
from apps.execution.orchestration.create_nodes import make_node
from apps.execution.orchestration.variables import gather_bound_values, gather_variables, name_stream
from apps.execution.triggers.webhook import check_body
from apps.execution.worker import file_wait, table_lists
from apps.execution.worker.openlineage import make_reporting_environment
from apps.execution.worker.postponed_tables import fail_if_postponed
from apps.execution.worker.queue import FOREGROUND
from apps.nodes.models import LISTING, Kind, Node
from apps.runs.models import DRY_SCOPES, Scope
from apps.workflows.models import DEFAULT_AGENT
from apps.workflows.streams import find_binding

PROBE_TIMEOUT = "1h"
# What a formula may use that differs between a load and the run that verifies it.
_VARIES = re.compile(r"\brun\W+(id|date)\b|\bsteps\b")


def make_order(node: Node, *, is_remote: bool) -> Order:
    """Raise StepError if the step cannot begin, as when a connection is missing."""
    if node.kind == Kind.PROBE:
        # Like a step, it is refused here if its definition has become invalid, and not once it has begun.
        _ = node.run.definition
        return _address(node, Probe(), is_remote, timeout=PROBE_TIMEOUT)
    if node.is_log or (node.kind == Kind.LOOP and node.is_replicate):
        return _order_replicate(node, is_remote)
    return _order_items(node, is_remote) if node.kind == Kind.LOOP else _order_step(node, is_remote)


def make_probe_order(probe: Node, place: int, *, is_remote: bool) -> Order | None:
    """Return the order for asking one of the run's copies whether it has anything new."""
    for step, written in islice(probe.run.definition.copies.items(), place, place + 1):
        node = make_node(probe.run, None, step, "copy", probe.queued_at)
        node.pk, node.claim, node.agent = probe.pk, probe.claim, probe.agent
        variables = gather_variables(node)
        copy = fill_spec(written, variables)
        return _address(
            node,
            RunStep(kind="copy", action=copy, choices=_make_choices(node, copy, variables)),
            is_remote,
            _list_stored_connections(node, copy),
            timeout=min(node.spec.timeout, PROBE_TIMEOUT, key=to_seconds),
            stream=name_stream(node),
            parameters=gather_bound_values(node, variables),
            for_date=_find_date(node),
        )
    return None


def list_connections(node: Node) -> set[str]:
    """Return the names of the connections that a node's own work uses."""
    if node.kind == Kind.PROBE:
        return {name for copy in node.run.definition.copies.values() for name in copy.connections}
    if node.kind == Kind.LOOP and not node.is_replicate:
        return {name} if (name := loops.get_loop(node).connection) else set()
    return set(node.spec.action.connections) if node.spec.action else set()


def list_former_targets(node: Node) -> set[str]:
    """Return the connections whose ledgers may hold a watermark that the user chose to keep for the node."""
    steps = node.run.definition.copies if node.kind == Kind.PROBE else [node.step]
    bindings = (find_binding(node.version or node.run.version, step) for step in steps)
    return {name for one in bindings if one for turn in one.turns if (name := turn.get("connection"))}


def open_endpoints(
    node: Node, names: Collection[str], *, is_remote: bool, access: Access | None = None
) -> dict[str, Endpoint]:
    endpoints = load_endpoints(node.tenant_id, names, access)
    for _, endpoint in sorted(endpoints.items()):
        if endpoint.pinned_to:
            _require_its_agent(node, endpoint)
    if not is_remote:
        return endpoints
    return {name: hand_to_agent(endpoint, node.agent) for name, endpoint in endpoints.items()}


def _require_its_agent(node: Node, endpoint: Endpoint) -> None:
    # A command stands in for the workflow's agent.
    agent = (node.definition.agent or node.run.agent) if node.agent == FOREGROUND else node.agent
    if agent != endpoint.pinned_to:
        named = None if agent == DEFAULT_AGENT else agent
        raise StepError("other_agent", explain_other_agent(endpoint.name, endpoint.pinned_to, named))


def find_rejecter(node: Node) -> Node | None:
    """Return the node whose rejected rows this one loads."""
    if node.run.reloads is None or node.is_table:  # A replica reads them from its source again.
        return None
    if rejecter := Node.objects.filter(pk=node.run.reloads).first():
        return rejecter
    raise StepError("rejects_gone", "The run that rejected these rows has been deleted.")


def _address(node: Node, work: Work, is_remote: bool, names: Collection[str] = (), **details: Any) -> Order:
    """Return an order with the node's claim, and the endpoints of the named connections."""
    assert node.claim
    access = Access() if isinstance(work, Probe) else find_access(node.tenant_id)
    return Order(
        node=node.pk,
        path=node.path,
        claim=node.claim,
        run_id=node.run_id,
        tenant_id=node.tenant_id,
        tenant=node.run.tenant.slug,
        work=work,
        endpoints=open_endpoints(node, names, is_remote=is_remote, access=access),
        access=hide_site(access) if is_remote else access,
        lease_seconds=settings.TOWPATH_LEASE_SECONDS,
        is_remote=is_remote,
        pool_owner=(node.parent_id if node.iteration else node.pk) if node.is_replicate else None,
        **details,
    )


def _order_step(node: Node, is_remote: bool) -> Order:
    kind = load_step_kinds()["copy" if node.kind == Kind.VERIFY else node.kind]
    origin = rejecter = find_rejecter(node)
    while origin and (earlier := find_rejecter(origin)):
        origin = earlier
    origin = origin or node  # A reload uses the loop item and other values of the node that first read.
    variables, action, item = gather_variables(origin), node.spec.action, None
    assert action is not None
    if not kind.system:
        action = fill_spec(action, variables, in_url=kind.escapes_urls)
    own = action
    if isinstance(action, ReplicateSpec):
        if refusal := (item := variables[ITEM]).get("refusal"):
            raise StepError("table_refused", refusal)
        fail_if_postponed(item)
        own = action.make_copy(item)
    is_ranged = node.run.window and isinstance(own, CopySpec) and own.takes_range
    options = file_wait.find_options(own)
    # Before any lock is asked for, where the step is likely to have to wait.
    looks_first = options and (options.waits or node.waits_for) and not (rejecter or node.doubted_claims)
    work = RunStep(
        kind=node.kind,
        action=action,
        item=item,
        choices=_make_choices(origin, own, variables),
        window=Window(**node.run.window) if is_ranged else None,
        reloads=rejecter.claim if rejecter else None,
        awaited=node.waits_for if looks_first else None,
        reporting=make_reporting_environment(node),
    )
    return _address(
        node,
        work,
        is_remote,
        _list_stored_connections(node, own),
        timeout=node.spec.timeout,
        stream=name_stream(origin),
        parameters=(node.run.parameters if rejecter else {}) | gather_bound_values(origin, variables),
        doubted_claims=tuple(map(UUID, node.doubted_claims)) if node.target_connection else (),
        varying=_list_varying(node.spec.action),
        **_describe_load(node, own),
    )


def _order_items(node: Node, is_remote: bool) -> Order:
    loop, variables = loops.get_loop(node), gather_variables(node)
    assert loop.connection is not None
    path = "" if loop.query else fill({"path": loop.path}, variables)["path"]
    return _address(
        node,
        ListItems(connection=loop.connection, query=loop.query or "", path=path),
        is_remote,
        [loop.connection],
        timeout=node.spec.timeout,
        stream=name_stream(node),
        parameters=gather_bound_values(node, variables, with_own=False),
    )


def _order_replicate(node: Node, is_remote: bool) -> Order:
    """Return the order of a replicate step's listing, or of its log node."""
    assert node.spec.replicate
    variables = gather_variables(node)
    spec = fill_spec(node.spec.replicate, variables)
    follows_log = spec.follows_log and node.run.scope not in DRY_SCOPES
    items = table_lists.read_listing(node) if node.is_log else None
    if items is not None and hash_items(items) != node.context[LISTING]["digest"]:
        items = None  # Another run has listed other tables since, or this one has an earlier version.
    others = _find_other_steps(node, variables) if items is None else {}
    if is_remote:  # The portal's own lists of tables, and the first load's guard, cover the rest.
        others = {name: other for name, other in others.items() if other.connections <= spec.connections}
    listing = ListTables(
        spec=spec, others=others, only_tables=tuple(node.run.only_tables or ()), follows_log=follows_log
    )
    work: Work = listing
    details: dict[str, Any] = {}
    if node.is_log:
        work = ApplyLog(listing=listing, items=items, restarted=tuple(node.context[LISTING]["repair"]))
        details = _describe_load(node, spec) | {"doubted_claims": tuple(map(UUID, node.doubted_claims))}
    order = _address(
        node,
        work,
        is_remote,
        spec.connections,
        timeout=node.spec.timeout,
        stream=name_stream(node),
        parameters=gather_bound_values(node, variables, with_own=node.is_log),
        is_stream=follows_log and node.run.is_poll,
        varying=_list_varying(node.spec.replicate),
        **details,
    )
    for name in {name for other in others.values() for name in other.connections} - spec.connections:
        with suppress(StepError):  # The other step will report it.
            order.endpoints.update(load_endpoints(node.tenant_id, [name], order.access))
    return order


def _find_other_steps(node: Node, variables: Mapping[str, Any]) -> dict[str, ReplicateSpec]:
    """Return the workflow's other replicate steps, whose copies' names may clash with the node's."""
    others = {}
    for name, spec in node.definition.replicates.items():
        # In another loop, a placeholder may mean something else. The first load's guard covers such a step.
        if name != node.step and not (
            node.definition.outline.places[name].items and find_formulas(dump(spec))
        ):
            with suppress(StepError):  # The other step will report it.
                others[name] = fill_spec(spec, variables)
    return others


def _list_stored_connections(node: Node, action: StepSpec) -> set[str]:
    if REQUEST in action.connections:
        assert isinstance(action, CopySpec)
        check_body(node.run, action)
    return set(action.connections) - {REQUEST}


def _describe_load(node: Node, action: StepSpec) -> dict[str, Any]:
    """Return the settings that are the same for all that the node loads."""
    run, undo_runs = (
        node.run,
        0 if node.is_nested else node.run.undo_runs,
    )  # A run does not undo nested loads.
    needs_mask_key = isinstance(action, CopySpec | ReplicateSpec) and action.needs_mask_key
    return {
        "for_date": _find_date(node),
        "keeping": UndoRetention(node.workflow.stream_prefix, undo_runs) if undo_runs else None,
        "is_test_run": run.scope == Scope.TEST,
        # Comparing all rows is how a replica loads its rejected rows again.
        "is_repair": run.scope == Scope.REPAIR or (run.scope == Scope.RELOAD and node.is_replicate),
        "mask_key": load_mask_key(node.tenant_id) if needs_mask_key else b"",
        "may_be_idle": node.definition.compares,
    }


def _find_date(node: Node) -> str:
    return str(node.for_date) if selects_by_date(node.spec) else ""


def _list_varying(written: object) -> dict[str, list[str]]:
    """Return `Order.varying`. `written` is the step's action, with its placeholders."""
    shapes: Mapping[str, object] = written.tables if isinstance(written, ReplicateSpec) else {"": written}
    return {
        key: [
            name for name, value in shape.constants.items() if any(map(_VARIES.search, find_formulas(value)))
        ]
        for key, shape in shapes.items()
        if isinstance(shape, ShapeOptions) and shape.constants
    }


def _make_choices(node: Node, action: StepSpec, variables: Mapping[str, Any]) -> Choices | None:
    """Return the user's keep-or-reset choices for a copy whose source or target has changed."""
    copy = action.copy_ if isinstance(action, WatermarkSpec) else action
    if not isinstance(copy, CopySpec):
        return None
    binding = find_binding(node.version or node.run.version, node.step)
    if not binding or not (binding.turns or binding.altered_at):
        return None
    made = [WatermarkChoice(**choice) for choice in binding.turns]
    if any(choice.is_moved for choice in made) and not _has_watermark(node):
        # A new item of a loop has nothing at the former address, which may be gone for good.
        made = [replace(one, connection=copy.target.connection) if one.is_moved else one for one in made]
    filled = tuple(replace(choice, **fill({"table": choice.table}, variables)) for choice in made)
    return Choices(filled, node.workflow.stream_prefix, binding.altered_at)


def _has_watermark(node: Node) -> bool:
    _, bracket, items = name_stream(node).partition("[")
    return node.workflow.watermarks.filter(stream=node.step + bracket + items).exists()
