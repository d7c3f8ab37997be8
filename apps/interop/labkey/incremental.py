"""Convert an ETL's one incremental filter to the `incremental` of each copy."""

from typing import Any

from apps.interop.labkey.etl_xml import Findings, XmlElement
from apps.interop.labkey.names import Schemas, TableRef, take_table

DEFAULT_COLUMN = "diModified"
RUN_COLUMN = "diTransformRunId"


class IncrementalFilter:
    def __init__(self, etl: XmlElement, schemas: Schemas, findings: Findings) -> None:
        self.column = ""  # without one, every run reads all rows
        self.runs: tuple[TableRef, str] | None = None
        self.deleted: TableRef | None = None
        if not (part := etl.take_child("incrementalFilter")):
            return
        strategy = part.take("className")
        match strategy.rpartition(".")[2].lower().removesuffix("filterstrategy"):
            case "" | "selectall":
                findings.ignore(part, {"timestampColumnName": "this filter takes all rows"})
                return
            case "modifiedsince":
                self.column = part.take("timestampColumnName") or DEFAULT_COLUMN
            case "run":
                ref = take_table(part, schemas, findings, ("runTableSchema", "runTable"))
                listed, column = part.take("pkColumnName"), part.take("fkColumnName")
                if not listed or not column:
                    findings.problems.append("The run filter lacks a column. Fill in what is `unnamed`.")
                if column.lower() == RUN_COLUMN.lower():
                    findings.problems.append(
                        f"Only LabKey's own jobs fill `{column}`. Add it to the `stamps` of the step that "
                        "writes the source, and follow it as a `column`, without `runs`."
                    )
                self.runs, self.column = (ref, listed or "unnamed"), column or "unnamed"
                findings.notes.append("All new runs load together, where LabKey took one at a time.")
            case _:
                findings.problems.append(f"The filter {strategy} is Java code. Write `incremental` for it.")
                return
        findings.notes.append("LabKey's watermark is not carried over, so the first run reads all rows.")
        if deleted := part.take_child("deletedRowsSource"):
            self.deleted = take_table(deleted, schemas, findings)
            self.deleted_at = deleted.take("timestampColumnName") or self.column
            self.deleted_key = deleted.take("deletedSourceKeyColumnName")
            self.target_key = deleted.take("targetKeyColumnName")
            findings.notes.append("Keys are deleted before rows are written, so one that came back stays.")

    def convert(
        self, part: XmlElement, source: TableRef, target: dict[str, Any], findings: Findings
    ) -> dict[str, Any]:
        if not self.column or self.runs:
            findings.ignore(part, {"timestampColumnName": "the filter does not go by time"})
        if not self.column:
            return {}
        column = part.take("timestampColumnName") or self.column
        if target["mode"] == "replace":
            deleting = f", and deleted the keys in {self.deleted.table}" if self.deleted else ""
            findings.problems.append(
                f"LabKey emptied the target, loaded only the rows that were new by `{column}`{deleting}. "
                "This step loads all rows. See that this suits whatever reads the target."
            )
            return {}
        if target["mode"] == "append":
            findings.notes.append(
                "If the target holds LabKey's rows, set the watermark before the first run."
            )
        incremental: dict[str, Any] = {"column": column}
        if self.runs:
            incremental["runs"] = {"table": self.runs[0].table, "column": self.runs[1]}
        if self.deleted and (deletions := self._convert_deletions(self.deleted, target, findings)):
            incremental["deletions"] = deletions
        for ref in (self.runs[0] if self.runs else None, self.deleted):
            if ref and ref.connection.lower() != source.connection.lower():
                findings.problems.append(
                    f"{ref.table} is in `{ref.connection}`, but would be read from the rows' connection, "
                    f"`{source.connection}`. Map both schemas to one connection."
                )
        return incremental

    def _convert_deletions(self, ref: TableRef, target: dict[str, Any], findings: Findings) -> dict[str, Any]:
        key, listed, matched = target.get("key", []), self.deleted_key, self.target_key
        if target["mode"] == "merge" and listed and not self.runs:
            if matched and not key:
                key = target["key"] = [matched]
                findings.problems.append(
                    "LabKey merged by the primary key, which the file does not name, and deleted by "
                    f"`{matched}`. This step does both by `{matched}`. See that it is unique."
                )
            if [name.lower() for name in key] == ([matched.lower()] if matched else []):
                return {"table": ref.table, "column": self.deleted_at, "key": [listed]}
        findings.problems.append(
            f"LabKey deleted the rows whose `{matched or 'key'}` is a `{listed or 'key'}` in {ref.table}, "
            f"by `{self.deleted_at}`. Towpath deletes only by the key of a merge. "
            "Set `mode`, `key` and `deletions` to fit, or add a `sql` step."
        )
        return {}
