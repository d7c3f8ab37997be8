"""Checks how a definition reads the body of a call to its listener."""

import re

from apps.engine.definition.copy import CopySpec
from apps.engine.definition.files import find_format
from apps.engine.definition.schedule import REQUEST
from apps.engine.definition.workflow import Definition

# The formats that each media type may hold. Other types, such as curl's default, say nothing.
FORMATS = {
    "text/csv": {"csv", "tsv", "txt"},
    "text/tab-separated-values": {"csv", "tsv", "txt"},
    "application/json": {"json", "jsonl"},
    "application/jsonl": {"jsonl"},
    "application/x-ndjson": {"jsonl"},
    "application/vnd.apache.parquet": {"parquet"},
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": {"xlsx"},
}


def list_body_formats(definition: Definition) -> set[str]:
    """Return the formats in which steps read the body, if any do."""
    sources = [copy.source for copy in definition.copies.values()]
    return {one.format or find_format(one.path or "") for one in sources if one.connection == REQUEST}


def explain_bad_source(copy: CopySpec) -> str:
    if not re.fullmatch(r"\w[\w. -]{0,99}", copy.source.path or "", re.ASCII):
        return f"The body is read as one file. Give `{REQUEST}` a plain name as its `path`, such as body.csv."
    if copy.incremental and copy.incremental.files:
        return "Every call brings a new body, so `files` has nothing to remember. Remove `incremental`."
    return ""
