"""The values that a node's conditions, placeholders and SQL can see."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from django.db.models import Q

from apps.engine.definition.formulas import DateText
from apps.engine.definition.placeholders import fill
from apps.nodes.models import Node
from apps.workflows.streams import name_in_ledger


class EarlierSteps(Mapping[str, Any]):
    """The results of earlier steps. A step's node is read only when a formula asks for it."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __getitem__(self, step: str) -> dict[str, Any]:
        node = self.node
        beside = Q(parent__in=node.ancestors) | Q(parent=None)
        nodes = Node.objects.filter(beside, run=node.run_id, step=step, is_current=True, iteration=None)
        found: Node | None = nodes.filter(version__workflow=node.workflow).order_by("-id").first()
        if found is None:
            raise KeyError(step)
        about = {"rows": found.loaded, "error": found.error, "status": found.status}
        return {**asdict(found.counts), **about, **found.outputs}

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def find_parameters(node: Node) -> dict[str, Any]:
    """Return the parameters of the workflow that the node's step belongs to, which may be nested."""
    parameters: dict[str, Any] = node.context.get("parameters", node.run.parameters)
    return parameters


def gather_variables(node: Node) -> dict[str, Any]:
    run, declared = node.run, node.definition.parameters
    dated = {name for name, parameter in declared.items() if parameter.type in ("date", "timestamp")}
    parameters = {
        name: DateText(value) if value and name in dated else value
        for name, value in find_parameters(node).items()
    }
    about = {
        "id": run.pk,
        "date": DateText(node.for_date),
        "workflow": run.workflow.name,
        "tenant": run.tenant.slug,
    }
    return {
        **parameters,
        **node.context.get("items", {}),
        "params": parameters,
        "steps": EarlierSteps(node),
        "run": about,
        "error": node.context.get("error", {}),
    }


def gather_bound_values(node: Node, variables: Mapping[str, Any], *, with_own: bool = True) -> dict[str, Any]:
    """Return the values to bind in SQL. A row's field is joined with an underscore, as in `:item_id`."""
    given = {**variables["params"], **node.context.get("items", {})}
    if with_own:
        given |= fill({"values": node.spec.values}, variables)["values"]
    rows = {"run": variables["run"], "error": variables["error"]} | given
    parts = {
        f"{name}_{key}": part
        for name, row in rows.items()
        if isinstance(row, dict)
        for key, part in row.items()
    }
    return {name: _adapt(value) for name, value in (parts | given).items()}


def _adapt(value: Any) -> Any:
    if isinstance(value, DateText):
        return value.parse()
    return json.dumps(value) if isinstance(value, list | dict) else value


def name_stream(node: Node) -> str:
    """Return the node's stream name. Each loop item and `own_watermark` value gets its own stream."""
    values = find_parameters(node)
    declared = node.definition.parameters
    own = [
        f"{name}={json.dumps(values.get(name))}" for name in sorted(declared) if declared[name].own_watermark
    ]
    parts = [*own, *map(json.dumps, node.context.get("keys", []))]
    name = name_in_ledger(node.version or node.run.version, node.step)
    return node.workflow.stream_prefix + name + (f"[{', '.join(parts)}]" if parts else "")
