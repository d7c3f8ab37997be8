"""Convert LabKey's XML files to YAML files, each with a report."""

import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import yaml
from pydantic import ValidationError

from apps.core.errors import Invalid
from apps.engine.definition.document import DefinitionError
from apps.engine.definition.parser import load_definition
from apps.engine.definition.programs import MARKER_TASK
from apps.engine.definition.schedule import ScheduleSpec
from apps.interop.labkey.dependencies import Step, link_tables, order_queues
from apps.interop.labkey.etl_xml import Findings, XmlElement, read_etl
from apps.interop.labkey.names import Schemas, UniqueNames, make_name
from apps.interop.labkey.steps import FILE_TOKENS, Transforms

MAX_FILES = 500
STATUSES = {"ready": "Ready", "needs_person": "Needs a person", "unreadable": "Unreadable"}
SCHEMA_LOCATION = "{http://www.w3.org/2001/XMLSchema-instance}schemaLocation"


@dataclass
class Conversion(Findings):
    file: str = ""
    name: str = ""
    yaml: str = ""  # empty if the file is unreadable
    connections: list[str] = field(default_factory=list)

    @property
    def status(self) -> str:
        return "unreadable" if not self.yaml else "needs_person" if self.problems else "ready"

    @property
    def status_label(self) -> str:
        return STATUSES[self.status]

    @property
    def report(self) -> str:
        lines = [f"{self.file}: {self.status_label}"]
        lists = {"To fix": self.problems, "Connections": self.connections, "Notes": self.notes}
        for title, items in lists.items():
            lines += ["", f"{title}:", *(f"- {item}" for item in items)] if items else []
        return "".join(f"{_make_printable(line)}\n" for line in lines)

    @property
    def outputs(self) -> dict[str, str]:
        """Return the text of each file to write, by file name."""
        written = {f"{self.name}.yaml": self.yaml, f"{self.name}.report.txt": self.report}
        return {name: text for name, text in written.items() if text}


def count_statuses(results: Sequence[Conversion]) -> dict[str, int]:
    return {status: sum(one.status == status for one in results) for status in STATUSES}


def convert_files(files: Sequence[tuple[str, bytes]], schemas: Schemas) -> list[Conversion]:
    """Convert (path, content) pairs. An unreadable file does not stop the others."""
    if len(files) > MAX_FILES:
        raise Invalid(f"Import up to {MAX_FILES} files at a time.")
    names = UniqueNames(_stem(path) for path, _ in files)
    results = [Conversion(file=path, name=names.allocate(_stem(path))) for path, _ in files]
    etls: dict[str, _Etl] = {}
    for result, (_, data) in zip(results, files, strict=True):
        if result.name != _stem(result.file):
            result.notes.append(
                f"It is named `{result.name}`, since its file's name is taken or not allowed."
            )
        try:
            etls[result.name] = _convert(read_etl(data), result, schemas, results)
        except Invalid as error:
            result.problems.append(str(error))
    workflows = {name: etl.steps for name, etl in etls.items()}
    order_queues(workflows)
    link_tables(workflows)
    for result in results:
        if result.name in etls:
            _write(etls[result.name], result)
    return results


@dataclass
class _Etl:
    head: dict[str, Any]  # the definition's keys other than `steps`
    steps: list[Step]
    findings: Findings  # about the whole file
    ids: UniqueNames


def _convert(etl: XmlElement, result: Conversion, schemas: Schemas, batch: list[Conversion]) -> _Etl:
    whole, ids, steps = Findings(), UniqueNames(), []
    whole.ignore(etl, {SCHEMA_LOCATION: "it only helps XML editors"})
    description = ": ".join(dict.fromkeys(filter(None, map(etl.take_child_text, ("name", "description")))))
    schedule = _take_schedule(etl, whole)
    transforms = Transforms(etl, schemas, whole, partial(_find_workflow, result, batch))
    for transform in etl.take_list("transforms", "transform"):
        findings, name = Findings(), ids.allocate(transform.take("id") or "step")
        about = transform.take_child_text("description")
        work = transforms.convert(transform, findings)
        findings.add_rest(transform)
        if _has_placeholder(work):
            findings.problems.append("A name or constant holds {{ or $(, which Towpath fills in. Change it.")
        steps.append(Step(name, about, work, findings))
    whole.add_rest(etl)
    if not steps:
        whole.problems.append("It has no transforms. Add a step.")
    return _Etl({"name": result.name, **_describe(description), **schedule}, steps, whole, ids)


def _write(etl: _Etl, result: Conversion) -> None:
    head, whole, ids, steps = etl.head, etl.findings, etl.ids, []
    for step in etl.steps:
        name, about, findings = step.id, _describe(step.description), step.findings
        if not step.work:
            steps.append(_make_marker(name, findings.problems) | about)
        else:
            if findings.problems:
                steps.append(_make_marker(ids.allocate(f"mend_{name}"), findings.problems))
            steps.append({"id": name, **about, **step.work})
        result.problems += (f"Step {name}: {text}" for text in findings.problems)
        result.notes += (f"Step {name}: {text}" for text in findings.notes)
    try:
        result.connections = (
            sorted(load_definition(_dump(head | {"steps": steps})).connections) if steps else []
        )
    except DefinitionError as error:
        whole.problems += (f"The result is not valid: {one.message}" for one in error.problems)
    if whole.problems:
        steps.insert(0, _make_marker(ids.allocate("mend_workflow"), whole.problems))
    result.problems[:0], result.notes[:0] = whole.problems, whole.notes
    comment = f"Converted from LabKey's {_make_printable(PurePosixPath(result.file).name)}."
    if result.problems:
        comment += f" It cannot be saved until each `{MARKER_TASK}` step is dealt with and removed."
    result.yaml = "".join(f"# {line}\n" for line in textwrap.wrap(comment, 100)) + _dump(
        head | {"steps": steps}
    )


def _take_schedule(etl: XmlElement, findings: Findings) -> dict[str, Any]:
    is_dependent = etl.take("standalone").lower() in ("false", "0")
    if is_dependent:
        findings.notes.append("Only another ETL could start it. Here, so can whoever may run its type.")
    if not (part := etl.take_child("schedule")):
        return {}
    if poll := part.take_child("poll"):
        interval = poll.take("interval").lower()
        rule = {"every": f"{interval}m" if interval.isdigit() else interval}
    elif cron := part.take_child("cron"):
        rule = {"cron": cron.take("expression")}  # With six or seven fields, it is read as Quartz reads it.
    else:
        return {}
    [text] = rule.values()
    try:
        ScheduleSpec.model_validate(rule)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        findings.problems.append(f"The schedule `{text}` was not converted. {cause}")
        return {}
    if "cron" in rule and len(text.split()) < 6:
        findings.problems.append(f"The schedule `{text}` has fewer fields than Quartz's six. Write it again.")
    elif is_dependent:
        findings.notes.append(f"The schedule `{text}` is ignored: it was not to start by itself.")
    else:
        findings.notes.append("The schedule starts switched off, and follows the tenant's time zone.")
        return {"schedule": rule}
    return {}


def _find_workflow(caller: Conversion, batch: list[Conversion], reference: str, findings: Findings) -> str:
    if not reference:
        return caller.name
    module, _, stem = reference.rpartition("/")
    found = [one for one in batch if _stem(one.file).lower() == stem.lower()]
    if len(found) > 1:
        folder = module.strip("{}").lower()
        found = [one for one in found if folder in PurePosixPath(one.file.lower()).parts] or found
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        findings.problems.append(f"It queues {reference}, which could be any of {names}. Choose one.")
    elif not found:
        findings.notes.append(f"It queues {reference}, which is not among these files. Import that too.")
    return found[0].name if found else make_name(stem)


def _has_placeholder(work: dict[str, Any]) -> bool:
    """Return whether a copy has text that reads as a placeholder or variable. `where` has no placeholders."""
    copy = dict(work.get("copy", {}))
    where, text = copy.pop("where", ""), json.dumps(copy)
    for placeholder in reversed(FILE_TOKENS.values()):
        text = text.replace(placeholder, "", int("path" in copy.get("to", {})))
    return "{{" in text or "$(" in text + where


def _make_marker(name: str, problems: list[str]) -> dict[str, Any]:
    return {"id": name, "task": {"name": MARKER_TASK, "arguments": {"to_mend": [*map(_escape, problems)]}}}


def _describe(text: str) -> dict[str, str]:
    return {"description": _escape(text)} if text else {}


def _escape(prose: str) -> str:
    """Break up `{{`, `${` and `$(` in prose, so that it is not read as a placeholder or a variable."""
    return re.sub(r"(?<=\{)(?=\{)|(?<=\$)(?=[({])", " ", " ".join(prose.split()))


def _make_printable(text: str) -> str:
    return "".join(one if one.isprintable() else " " for one in text)


def _stem(path: str) -> str:
    return PurePosixPath(path).stem


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    """Double-quote text with unprintable characters, since no other style keeps every kind of line break."""
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')


_Dumper.add_representer(str, _represent_text)


def _dump(definition: dict[str, Any]) -> str:
    return yaml.dump(definition, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
