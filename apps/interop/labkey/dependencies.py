"""Adjust converted steps for what other steps do, in their own file or in another of the same import."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from apps.interop.labkey.etl_xml import Findings
from apps.interop.labkey.incremental import DEFAULT_COLUMN

# LabKey fills these in each row that an ETL writes. It takes `modified` from the source, if that has one.
STAMPED = {DEFAULT_COLUMN.lower(), "modified"}


@dataclass
class Step:
    id: str
    description: str
    work: dict[str, Any]  # its kind and that kind's keys; empty if nothing could be converted
    findings: Findings

    @property
    def callee(self) -> str:
        return str(self.work.get("workflow", {}).get("name", ""))


Workflows = Mapping[str, list[Step]]  # by name


def order_queues(workflows: Workflows) -> None:
    """LabKey runs queued jobs one at a time, after the job that queued them. Nesting keeps that order."""
    callees = {name: [step.callee for step in steps if step.callee] for name, steps in workflows.items()}
    cyclic = _find_cyclic(callees)
    for name, steps in workflows.items():
        queue: dict[str, Step] = {}
        for step in steps:
            if step.callee and (first := queue.setdefault(step.callee, step)) is not step:
                first.findings.notes.append(f"{step.id} queues it again, which LabKey ignored. It runs once.")
                first.findings.problems += step.findings.problems
        steps[:] = [*(step for step in steps if not step.callee), *queue.values()]
        for callee, step in queue.items():
            step.work["workflow"]["wait"] = callee not in cyclic
            if callee == name and not _can_be_idle(steps):
                step.findings.problems.append(
                    "It queues itself, and would always find work. Give this step an `if` that ends the loop."
                )
            elif callees.get(callee) and step is not steps[-1]:
                step.findings.problems.append(
                    f"{callee} queues {', '.join(callees[callee])}, which LabKey ran after all the jobs that "
                    "this file queues. Here that comes first. Put the steps in the order that the data needs."
                )
            elif callee not in cyclic:
                step.findings.notes.append(f"{callee} runs inside this run. If it fails, later steps do not.")


def _find_cyclic(callees: Mapping[str, list[str]]) -> set[str]:
    """Return the workflows that lead to a cycle of queued jobs, and so cannot be nested."""
    sorter, cyclic = TopologicalSorter(callees), set(callees)
    with suppress(CycleError):  # The sorter still returns every workflow that no cycle blocks.
        sorter.prepare()
    while ready := sorter.get_ready():
        cyclic.difference_update(ready)
        sorter.done(*ready)
    return cyclic


def _can_be_idle(steps: list[Step]) -> bool:
    copies = [step.work["copy"] for step in steps if "copy" in step.work]
    nests = any(step.work["workflow"]["wait"] for step in steps[:-1] if step.callee)
    return bool(copies) and all("incremental" in copy for copy in copies) and not nests


def link_tables(workflows: Workflows) -> None:
    """Adjust the copies into and out of a table that other steps fill or empty."""
    steps = [step for steps in workflows.values() for step in steps]
    sql = [step.work["sql"] for step in steps if "sql" in step.work]
    emptied = {_table_key(one["connection"], table) for one in sql for table in one.get("writes", ())}
    writers = defaultdict(list)
    for _, copy in _list_copies(steps):
        writers[_table_key(copy["to"]["connection"], copy["to"].get("table", ""))].append(copy)
    for step, copy in _list_copies(steps):
        if not (incremental := copy.get("incremental")):
            continue
        if _table_key(copy["to"]["connection"], copy["to"]["table"]) in emptied:
            incremental["drained"] = True
        feeding = writers[source := _table_key(copy["from"]["connection"], copy["from"]["table"])]
        for writer in feeding:
            _stamp(writer, incremental["column"])
        if "deletions" in incremental and source not in emptied and any(map(_only_adds, feeding)):
            step.findings.problems.append(
                f"Deleted rows stay in {copy['from']['table']}, since the step that fills it deletes none. "
                "LabKey deleted them after writing, but here they would come back. Read from a `query` that "
                f"leaves out the rows with a later deletion in {incremental['deletions']['table']}."
            )


def _list_copies(steps: list[Step]) -> Iterator[tuple[Step, dict[str, Any]]]:
    return ((step, step.work["copy"]) for step in steps if "copy" in step.work)


def _table_key(connection: str, table: str) -> tuple[str, str]:
    return connection.lower(), table.lower()


def _only_adds(copy: dict[str, Any]) -> bool:
    return copy["to"]["mode"] != "replace" and "deletions" not in copy.get("incremental", {})


def _stamp(copy: dict[str, Any], cursor: str) -> None:
    """Stamp a column that LabKey filled automatically, since another step uses it as its cursor."""
    made = [*copy.get("rename", {}).values(), *copy.get("compute", ()), *copy.get("constants", ())]
    given = {name.lower() for name in (*made, *copy.get("stamps", ()))}
    if cursor.lower() == "modified":
        given.update(name.lower() for name in copy.get("columns", [cursor]))
    if cursor.lower() in STAMPED - given:
        copy.setdefault("stamps", {})[cursor] = "load_time"
