"""Convert one of LabKey's transforms to one step."""

import re
from collections.abc import Callable
from typing import Any

from apps.interop.labkey.etl_xml import Findings, XmlElement
from apps.interop.labkey.incremental import IncrementalFilter
from apps.interop.labkey.names import Schemas, TableRef, take_table
from apps.interop.labkey.transform import take_columns, take_constants, take_renames, take_where

COPIES = ("", "transformtask", "simplequerytransformstep", "remotequerytransformstep")
MODES = {"": "append", "append": "append", "merge": "merge", "truncate": "replace"}
ATOMIC = "a load is one transaction"
TUNING = {
    "bulkLoad": "Towpath fires none of LabKey's trigger scripts or audit",
    **dict.fromkeys(["batchSize", "batchColumn", "useTransaction"], ATOMIC),
}
FILE_TOKENS = {"${TransformRunId}": "{{ run.id }}", "${Timestamp}": "{{ run.date }}_{{ run.id }}"}
FILES_CONNECTION = "files"
WorkflowFinder = Callable[[str, Findings], str]


class Transforms:
    """Converts one ETL's transforms. `find_workflow` resolves a transformId such as {Module}/file."""

    def __init__(
        self, etl: XmlElement, schemas: Schemas, findings: Findings, find_workflow: WorkflowFinder
    ) -> None:
        self.schemas, self.find_workflow = schemas, find_workflow
        self.incremental = IncrementalFilter(etl, schemas, findings)
        self.constants = take_constants(etl, findings)

    def convert(self, transform: XmlElement, findings: Findings) -> dict[str, Any]:
        """Return the step's kind and settings, or {} if nothing can be converted. `findings` says why."""
        kind = transform.take("type")
        short = kind.rpartition(".")[2].lower()
        if short in COPIES and (destination := transform.take_child("destination")):
            findings.ignore(destination, TUNING)
            if source := transform.take_child("source"):
                return self._copy(source, destination, findings)
            return self._empty(destination, findings)
        if short == "storedprocedure" and (procedure := transform.take_child("procedure")):
            return self._call(procedure, findings)
        if short == "taskreftransformstep" and (task := transform.take_child("taskref")):
            return self._queue(task, findings)
        findings.problems.append(
            f"This transform, of type `{kind}`, is unknown or incomplete. Write its step."
        )
        return {}

    def _copy(self, source: XmlElement, destination: XmlElement, findings: Findings) -> dict[str, Any]:
        findings.ignore(source, {"useTransaction": "a source is read in one snapshot"})
        origin = take_table(source, self.schemas, findings)
        is_file = destination.take("type").lower() == "file"
        target = (
            self._take_file(destination, findings) if is_file else self._take_target(destination, findings)
        )
        if TableRef(target["connection"], target.get("table", "")) == origin:
            findings.problems.append("Its source and target are one table. Map their schemas apart.")
        constants = (self.constants | take_constants(destination, findings)).values()
        copy: dict[str, Any] = {
            "from": {"connection": origin.connection, "table": origin.table},
            "to": target,
            "columns": take_columns(source, findings),
            "where": take_where(source, findings),
            **take_renames(destination, findings),
            "constants": {name: value for name, value, _ in constants},
            "cast": {name: kind for name, _, kind in constants if kind != "text"},
            "incremental": self.incremental.convert(source, origin, target, findings),
            "allow_empty": target["mode"] == "replace",  # LabKey empties the target whatever the source has.
        }
        return {"copy": {key: value for key, value in copy.items() if value}}

    def _take_target(self, destination: XmlElement, findings: Findings) -> dict[str, Any]:
        ref, option = take_table(destination, self.schemas, findings), destination.take("targetOption")
        if option.lower() not in MODES:
            findings.problems.append(f"The targetOption `{option}` is unknown. Choose the `mode`.")
        mode = MODES.get(option.lower(), "append")
        target: dict[str, Any] = {"connection": ref.connection, "table": ref.table, "mode": mode}
        key = [column.take("name") for column in destination.take_list("alternateKeys", "column")]
        if key and mode == "merge":
            target["key"] = key
        elif key:
            findings.notes.append(f"The alternate keys ({', '.join(key)}) are ignored: this is no merge.")
        return target

    def _take_file(self, destination: XmlElement, findings: Findings) -> dict[str, Any]:
        folder, stem = destination.take("dir"), destination.take("fileBaseName") or "unnamed"
        path = "/".join(
            filter(None, [folder, f"{stem}.{destination.take('fileExtension').lstrip('.') or 'tsv'}"])
        )
        for token, placeholder in FILE_TOKENS.items():
            path = path.replace(token, placeholder)
        if "${" in path:
            findings.problems.append(f"The file name `{path}` has an unknown token. Use a placeholder.")
        findings.notes.append(f"The file goes to a folder connection named `{FILES_CONNECTION}`.")
        separator = destination.take_exactly("columnDelimiter")
        layout = (
            {"format": "tsv"}
            if separator in (None, "\t", r"\t")
            else {"format": "csv", "separator": separator}
        )
        return {"connection": FILES_CONNECTION, "path": path, "mode": "replace", **layout}

    def _empty(self, destination: XmlElement, findings: Findings) -> dict[str, Any]:
        ref = take_table(destination, self.schemas, findings)
        if destination.take("targetOption").lower() != "truncate" or not ref.is_plain:
            findings.problems.append(f"It has no source, and its work on `{ref.table}` needs a `sql` step.")
            return {}
        sql = {"connection": ref.connection, "run": f"DELETE FROM {ref.table}", "writes": [ref.table]}
        return {"sql": sql}

    def _call(self, procedure: XmlElement, findings: Findings) -> dict[str, Any]:
        ref = take_table(procedure, self.schemas, findings, ("schemaName", "procedureName"))
        findings.ignore(procedure, {"useTransaction": "set `transaction: false` if the procedure commits"})
        if not ref.is_plain:
            findings.problems.append(f"The procedure `{ref.table}` needs quotes. Call it in a `sql` step.")
            return {}
        if self.incremental.column:
            findings.problems.append("LabKey offered the procedure the filter's range. Pass what it needs.")
        findings.notes.append(
            "The procedure is called with CALL and no arguments. List its tables in `writes`."
        )
        return {"sql": {"connection": ref.connection, "run": f"CALL {ref.table}()"}}

    def _queue(self, task: XmlElement, findings: Findings) -> dict[str, Any]:
        code = task.take("ref")
        settings = [(one.take("name"), one.take("value")) for one in task.take_list("settings", "setting")]
        shown = ", ".join(f"{name}={value}" for name, value in settings) or "none"
        if not re.fullmatch(r"(org\.labkey\.di\.\w+\.)?QueueJobTask", code):
            findings.problems.append(
                f"It runs the Java class {code} (settings: {shown}). Write a step for it."
            )
            return {}
        if [name for name, _ in settings] not in ([], ["transformId"]):
            findings.problems.append(f"Of its settings ({shown}), only one transformId was converted.")
        name = self.find_workflow(dict(settings).get("transformId", ""), findings)
        return {"workflow": {"name": name}}
